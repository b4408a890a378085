//! The real memory that a graph's temporaries lie in: pieces of its own, and those of its pool.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::RangeMap;

use super::pool::GraphPool;
use crate::allocator::{FreeRuns, Source};
use crate::buffer::Span;
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::graph::node::NodeId;
use crate::id::DeviceAddress;
use crate::stream::Stream;
use crate::wait::Deadline;

/// How many places are tried for a temporary, so that its cost does not grow with the graph.
const TRIES: usize = 16;

pub struct Pieces {
    pub stream: Stream,
    pool: GraphPool,
    /// The pool's pieces, largest first, from the first that has not been looked at.
    offered: Box<dyn Iterator<Item = Arc<Span>> + Send>,
    /// By first address.
    all: BTreeMap<DeviceAddress, Piece>,
    /// Each run is of one piece, which its kind names.
    free: FreeRuns<DeviceAddress>,
    /// The part of `free` that this graph has never used.
    unused: FreeRuns<DeviceAddress>,
    /// The rest of it, with the first node that no longer uses it.
    vacated: RangeMap<DeviceAddress, NodeId>,
    bytes: usize,
    own_bytes: usize,
    /// What the temporaries that have no place yet are going to need.
    reserved: Option<Span>,
}

pub struct Piece {
    pub span: Arc<Span>,
    /// Whether this graph allocated it.
    pub is_own: bool,
    /// Whether later graphs are to be offered it.
    is_offered: bool,
    /// How many temporaries and bins have been in it.
    pub occupants: usize,
}

impl Piece {
    fn of_pool(span: Arc<Span>) -> Self {
        Self { span, is_own: false, is_offered: false, occupants: 0 }
    }
}

impl Pieces {
    pub fn new(stream: &Stream, pool: &GraphPool) -> Self {
        let (all, free, unused, vacated, bytes, own_bytes, reserved) = Default::default();
        let (stream, offered, pool) = (stream.clone(), Box::new(pool.pieces(stream.device().id())), pool.clone());
        Self { stream, pool, offered, all, free, unused, vacated, bytes, own_bytes, reserved }
    }

    pub fn own_bytes(&self) -> usize {
        self.own_bytes
    }

    /// Holds enough memory for `bytes` of temporaries. So an allocation waits and fails where it would outside a capture.
    pub fn reserve(&mut self, bytes: usize, deadline: Deadline) -> Result<()> {
        while self.bytes < bytes && self.take_largest_from_pool() {}
        if self.bytes + self.reserved.as_ref().map_or(0, |span| span.extent.bytes) < bytes {
            self.reserved = Some(self.allocate((bytes - self.bytes).min(isize::MAX as usize), deadline)?);
        }
        Ok(())
    }

    /// Memory that is no piece. What has been reserved is for this.
    pub fn allocate(&mut self, bytes: usize, deadline: Deadline) -> Result<Span> {
        self.reserved = None;
        let span = Span::allocate(&self.stream, bytes, Source::Caching, deadline)?;
        // A simulation learns of a buffer when its address is first read.
        span.region();
        Ok(span)
    }

    /// Free memory that no node uses from `node` on.
    pub fn find(&mut self, bytes: usize, node: NodeId, must_be_own: bool) -> Option<Extent> {
        if !must_be_own {
            self.take_best_from_pool(bytes);
        }
        let suits = |(_, piece): &(Extent, DeviceAddress)| !must_be_own || self.all[piece].is_own;
        let mut runs = self.free.rising_from(bytes).take(TRIES).filter(suits);
        let found = runs.find_map(|(run, _)| self.find_within(run, bytes, node));
        drop(runs);
        found.or_else(|| if must_be_own { None } else { self.find_unused(bytes) })
    }

    fn find_within(&self, run: Extent, bytes: usize, node: NodeId) -> Option<Extent> {
        let (mut place, mut tries) = (Extent { bytes, ..run }, 0);
        for (stretch, &since) in self.vacated.overlapping(run.addresses()) {
            if stretch.start >= place.end() {
                break;
            } else if since > node {
                (place.start, tries) = (stretch.end, Some(tries + 1).filter(|&tries| tries < TRIES)?);
            }
        }
        (place.end() <= run.end()).then_some(place)
    }

    fn find_unused(&mut self, bytes: usize) -> Option<Extent> {
        self.take_best_from_pool(bytes);
        let best = |pieces: &Self| pieces.unused.rising_from(bytes).next().map(|(run, _)| Extent { bytes, ..run });
        // The pool offers its largest first, so if the next is too small, so are the rest.
        best(self).or_else(|| self.take_largest_from_pool().then(|| best(self))?)
    }

    /// A new piece for `bytes`, of which the largest temporary or bin takes `largest`.
    pub fn grow(&mut self, bytes: usize, largest: usize, deadline: Deadline) -> Result<Extent> {
        // Pieces cannot be joined, so sizes that creep upwards would leave a trail of pieces that are just too small.
        let is_creeping = self.free.rising_from(largest / 4 * 3).next().is_some_and(|(run, _)| run.bytes < largest);
        let ample = if is_creeping { if_room(self.allocate(2 * bytes, Deadline::now()))? } else { None };
        let span = ample.map_or_else(|| self.allocate(bytes, deadline), Ok)?;
        let start = span.extent.start;
        self.own_bytes += span.extent.bytes;
        self.add(Piece { span: Arc::new(span), is_own: true, is_offered: true, occupants: 0 });
        Ok(Extent { start, bytes })
    }

    /// Takes free memory. Returns the first node that no earlier occupant's use of it comes after, if it had any.
    pub fn occupy(&mut self, extent: Extent) -> Option<NodeId> {
        let since = self.vacated.overlapping(extent.addresses()).map(|(_, &since)| since).max();
        self.vacated.remove(extent.addresses());
        self.free.remove(extent);
        self.unused.remove(extent);
        self.piece_of(extent).occupants += 1;
        since
    }

    /// The memory that nothing is in now, as runs that are each of one piece.
    pub fn free_runs(&self) -> Vec<Extent> {
        self.free.rising_from(0).map(|(run, _)| run).collect()
    }

    /// Frees memory that no node uses from `node` on.
    pub fn vacate(&mut self, extent: Extent, node: NodeId) {
        let piece = self.piece_of(extent).span.extent.start;
        self.free.insert(extent, piece);
        self.vacated.insert(extent.addresses(), node);
    }

    /// How much of a new piece bins of these sizes would need.
    pub fn shortfall(&mut self, bins: &[usize]) -> usize {
        bins.iter().zip(self.fit(bins)).filter(|(_, place)| place.is_none()).map(|(bytes, _)| bytes).sum()
    }

    /// Occupies memory that the graph has not used for bins of these sizes, and returns where each begins.
    pub fn occupy_bins(&mut self, bins: &[usize], deadline: Deadline) -> Result<Vec<DeviceAddress>> {
        let places = self.fit(bins);
        let left = || bins.iter().zip(&places).filter(|(_, place)| place.is_none()).map(|(&bytes, _)| bytes);
        let new = left().max().map(|largest| self.grow(left().sum(), largest, deadline)).transpose()?;
        let mut next = new.map_or(DeviceAddress::NULL, |new| new.start);
        let occupy = |(&bytes, place): (&usize, &Option<Extent>)| {
            let end = next.byte_add(bytes);
            let place = place.unwrap_or_else(|| Extent::between(std::mem::replace(&mut next, end), end));
            self.occupy(place);
            place.start
        };
        Ok(bins.iter().zip(&places).map(occupy).collect())
    }

    /// Where each bin would go, of the memory so far.
    fn fit(&mut self, bins: &[usize]) -> Vec<Option<Extent>> {
        let (mut places, mut largest_first) = (vec![None; bins.len()], Vec::from_iter(0..bins.len()));
        largest_first.sort_by_key(|&bin| Reverse(bins[bin]));
        for bin in largest_first {
            places[bin] = self.find_unused(bins[bin]).inspect(|&place| self.unused.remove(place));
        }
        for &place in places.iter().flatten() {
            let piece = self.piece_of(place).span.extent.start;
            self.unused.insert(place, piece);
        }
        places
    }

    pub fn piece_of(&mut self, extent: Extent) -> &mut Piece {
        self.all.range_mut(..=extent.start).next_back().expect("a temporary lies in a piece").1
    }

    /// Keeps a piece from any more occupants, of this graph or another.
    pub fn withdraw(&mut self, extent: Extent) -> Arc<Span> {
        let piece = self.piece_of(extent);
        piece.is_offered = false;
        let span = piece.span.clone();
        self.unused.remove(span.extent);
        span
    }

    /// Returns the pieces that the graph uses, and offers its own to the later graphs of the pool.
    pub fn finish(&mut self) -> Vec<Arc<Span>> {
        self.reserved = None;
        self.all.values().filter(|piece| piece.is_offered).for_each(|piece| self.pool.add(&piece.span));
        std::mem::take(&mut self.all)
            .into_values()
            .filter(|piece| piece.occupants > 0)
            .map(|piece| piece.span)
            .collect()
    }

    fn take_largest_from_pool(&mut self) -> bool {
        let next = self.offered.find(|span| !self.all.contains_key(&span.extent.start));
        next.map(|span| self.add(Piece::of_pool(span))).is_some()
    }

    /// Without it, a small temporary would cut into a piece that a large one is going to need.
    fn take_best_from_pool(&mut self, bytes: usize) {
        let mut fitting = self.pool.fitting(self.stream.device().id(), bytes, TRIES).into_iter();
        if let Some(span) = fitting.find(|span| !self.all.contains_key(&span.extent.start)) {
            self.add(Piece::of_pool(span));
        }
    }

    fn add(&mut self, piece: Piece) {
        let extent = piece.span.extent;
        [&mut self.free, &mut self.unused].into_iter().for_each(|runs| runs.insert(extent, extent.start));
        self.bytes += extent.bytes;
        self.all.insert(extent.start, piece);
    }
}

/// None for a lack of memory.
pub fn if_room<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::OutOfMemory { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}
