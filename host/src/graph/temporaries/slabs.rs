//! The real memory that a graph's temporaries lie in. A slab is one allocation, made by this graph or an earlier one of its pool.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::RangeMap;

use super::pool::GraphPool;
use crate::allocator::{FreeRuns, Group, Source};
use crate::buffer::Span;
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::graph::node::NodeId;
use crate::id::DeviceAddress;
use crate::stream::{Stream, grouping};
use crate::wait::Deadline;

/// How many places are tried for a temporary, so that its cost does not grow with the graph.
const TRIES: usize = 16;

pub struct Slabs {
    pub stream: Stream,
    /// The memory group that the capture began in. Every slab is in it, so the pool's others are passed over.
    pub group: Option<Arc<Group>>,
    pool: GraphPool,
    /// The pool's slabs that have not been looked at yet, largest first.
    in_pool: Box<dyn Iterator<Item = Arc<Span>> + Send>,
    /// By first address.
    all: BTreeMap<DeviceAddress, Slab>,
    /// The memory that nothing is in now. Each run is tagged with its slab's first address, so that no run spans two.
    free: FreeRuns<DeviceAddress>,
    /// The part of `free` that this graph has never used.
    unused: FreeRuns<DeviceAddress>,
    /// The rest of `free`, each range with the node from which it is free.
    vacated: RangeMap<DeviceAddress, NodeId>,
    /// The size of all the slabs, and of those that this graph allocated.
    bytes: usize,
    pub own_bytes: usize,
    /// Held for the temporaries that have no memory yet, and freed just before theirs is allocated.
    reserved: Option<Span>,
}

pub struct Slab {
    pub span: Arc<Span>,
    /// Whether this graph allocated it.
    pub is_own: bool,
    /// Whether later graphs of the pool may use it.
    goes_to_pool: bool,
    /// How many temporaries and bins have been in it.
    pub times_occupied: usize,
}

impl Slabs {
    pub fn new(stream: &Stream, pool: &GraphPool) -> Self {
        let (all, free, unused, vacated, bytes, own_bytes, reserved) = Default::default();
        let (group, pool) = (grouping::current(stream.device().id()), pool.clone());
        let (stream, in_pool) = (stream.clone(), Box::new(pool.slabs(stream.device().id(), group.clone())));
        Self { stream, group, pool, in_pool, all, free, unused, vacated, bytes, own_bytes, reserved }
    }

    /// Holds enough memory for `bytes` of temporaries. So an allocation waits and fails where it would outside a capture.
    pub fn reserve(&mut self, bytes: usize, deadline: Deadline) -> Result<()> {
        while self.bytes < bytes && self.take_largest_from_pool() {}
        if self.bytes + self.reserved.as_ref().map_or(0, |span| span.extent.bytes) < bytes {
            self.reserved = Some(self.allocate((bytes - self.bytes).min(isize::MAX as usize), deadline)?);
        }
        Ok(())
    }

    /// A new allocation, which is not yet a slab. The reserved memory is freed to make room for it.
    pub fn allocate(&mut self, bytes: usize, deadline: Deadline) -> Result<Span> {
        self.reserved = None;
        let span = match self.group.clone() {
            Some(group) => Span::allocate_in(group, &self.stream, bytes, deadline),
            None => Span::allocate(&self.stream, bytes, Source::Caching, deadline),
        }?;
        // A simulation learns of a buffer when its address is first read.
        span.region();
        Ok(span)
    }

    /// Finds free memory that no node uses from `node` on.
    pub fn find(&mut self, bytes: usize, node: NodeId, must_be_own: bool) -> Option<Extent> {
        if !must_be_own {
            self.take_best_from_pool(bytes);
        }
        let suits = |(_, slab): &(Extent, DeviceAddress)| !must_be_own || self.all[slab].is_own;
        let mut runs = self.free.rising_from(bytes).take(TRIES).filter(suits);
        let found = runs.find_map(|(run, _)| self.find_within(run, bytes, node));
        drop(runs);
        found.or_else(|| if must_be_own { None } else { self.find_unused(bytes) })
    }

    /// The first `bytes` of `run` that are all free by `node`.
    fn find_within(&self, run: Extent, bytes: usize, node: NodeId) -> Option<Extent> {
        let (mut place, mut tries) = (Extent { bytes, ..run }, 0);
        for (range, &since) in self.vacated.overlapping(run.addresses()) {
            if range.start >= place.end() {
                break;
            } else if since > node {
                (place.start, tries) = (range.end, Some(tries + 1).filter(|&tries| tries < TRIES)?);
            }
        }
        (place.end() <= run.end()).then_some(place)
    }

    fn find_unused(&mut self, bytes: usize) -> Option<Extent> {
        self.take_best_from_pool(bytes);
        let best = |slabs: &Self| slabs.unused.rising_from(bytes).next().map(|(run, _)| Extent { bytes, ..run });
        // The pool gives its largest first, so if the next is too small, so are the rest.
        best(self).or_else(|| self.take_largest_from_pool().then(|| best(self))?)
    }

    /// A new slab for `bytes`, of which the largest temporary or bin takes `largest`.
    pub fn grow(&mut self, bytes: usize, largest: usize, deadline: Deadline) -> Result<Extent> {
        // Slabs cannot be joined, so sizes that creep upwards would leave a trail of slabs that are just too small.
        let is_creeping = self.free.rising_from(largest / 4 * 3).next().is_some_and(|(run, _)| run.bytes < largest);
        let ample = if is_creeping { if_room(self.allocate(2 * bytes, Deadline::now()))? } else { None };
        let span = ample.map_or_else(|| self.allocate(bytes, deadline), Ok)?;
        let start = span.extent.start;
        self.own_bytes += span.extent.bytes;
        self.add(Arc::new(span), true);
        Ok(Extent { start, bytes })
    }

    /// Takes free memory. If other temporaries have had any of it, returns the node from which it is all free.
    pub fn occupy(&mut self, extent: Extent) -> Option<NodeId> {
        let since = self.vacated.overlapping(extent.addresses()).map(|(_, &since)| since).max();
        self.vacated.remove(extent.addresses());
        self.free.remove(extent);
        self.unused.remove(extent);
        self.slab_of(extent).times_occupied += 1;
        since
    }

    /// The memory that nothing is in now, as runs that are each of one slab.
    pub fn free_runs(&self) -> Vec<Extent> {
        self.free.rising_from(0).map(|(run, _)| run).collect()
    }

    /// Frees memory that no node uses from `node` on.
    pub fn vacate(&mut self, extent: Extent, node: NodeId) {
        let slab = self.slab_of(extent).span.extent.start;
        self.free.insert(extent, slab);
        self.vacated.insert(extent.addresses(), node);
    }

    /// How much of a new slab bins of these sizes would need.
    pub fn shortfall(&mut self, bins: &[usize]) -> usize {
        bins.iter().zip(self.fit(bins)).filter(|(_, place)| place.is_none()).map(|(bytes, _)| bytes).sum()
    }

    /// Occupies memory that the graph has not used for bins of these sizes, and returns where each begins.
    pub fn occupy_bins(&mut self, bins: &[usize], deadline: Deadline) -> Result<Vec<DeviceAddress>> {
        let places = self.fit(bins);
        let left = || bins.iter().zip(&places).filter(|(_, place)| place.is_none()).map(|(&bytes, _)| bytes);
        let new = left().max().map(|largest| self.grow(left().sum(), largest, deadline)).transpose()?;
        let (mut next, mut starts) = (new.map_or(DeviceAddress::NULL, |new| new.start), Vec::new());
        for (&bytes, place) in bins.iter().zip(&places) {
            let start = place.map_or(next, |place| place.start);
            if place.is_none() {
                next = next.byte_add(bytes);
            }
            self.occupy(Extent { start, bytes });
            starts.push(start);
        }
        Ok(starts)
    }

    /// Where each bin would go in the slabs so far, if it fits. It occupies nothing.
    fn fit(&mut self, bins: &[usize]) -> Vec<Option<Extent>> {
        let (mut places, mut largest_first) = (vec![None; bins.len()], Vec::from_iter(0..bins.len()));
        largest_first.sort_by_key(|&bin| Reverse(bins[bin]));
        for bin in largest_first {
            places[bin] = self.find_unused(bins[bin]).inspect(|&place| self.unused.remove(place));
        }
        for &place in places.iter().flatten() {
            let slab = self.slab_of(place).span.extent.start;
            self.unused.insert(place, slab);
        }
        places
    }

    pub fn slab_of(&mut self, extent: Extent) -> &mut Slab {
        self.all.range_mut(..=extent.start).next_back().expect("a temporary lies in a slab").1
    }

    /// Gives the slab around `extent` to one survivor. Nothing more is put in it, by this graph or another.
    pub fn dedicate(&mut self, extent: Extent) -> Arc<Span> {
        let slab = self.slab_of(extent);
        slab.goes_to_pool = false;
        let span = slab.span.clone();
        self.unused.remove(span.extent);
        span
    }

    /// Returns the slabs that the graph uses, and adds its own to the pool.
    pub fn finish(&mut self) -> Vec<Arc<Span>> {
        self.reserved = None;
        self.all.values().filter(|slab| slab.goes_to_pool).for_each(|slab| self.pool.add(&slab.span));
        let all = std::mem::take(&mut self.all).into_values();
        all.filter(|slab| slab.times_occupied > 0).map(|slab| slab.span).collect()
    }

    fn take_largest_from_pool(&mut self) -> bool {
        let next = self.in_pool.find(|span| !self.all.contains_key(&span.extent.start));
        next.map(|span| self.add(span, false)).is_some()
    }

    /// Takes the pool's smallest slab that fits. Otherwise a small temporary would cut into a slab that a large one is going to need.
    fn take_best_from_pool(&mut self, bytes: usize) {
        let mut fitting = self.pool.fitting(self.stream.device().id(), &self.group, bytes, TRIES).into_iter();
        if let Some(span) = fitting.find(|span| !self.all.contains_key(&span.extent.start)) {
            self.add(span, false);
        }
    }

    fn add(&mut self, span: Arc<Span>, is_own: bool) {
        let extent = span.extent;
        self.free.insert(extent, extent.start);
        self.unused.insert(extent, extent.start);
        self.bytes += extent.bytes;
        self.all.insert(extent.start, Slab { span, is_own, goes_to_pool: is_own, times_occupied: 0 });
    }
}

/// None for a lack of memory.
pub fn if_room<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::OutOfMemory { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}
