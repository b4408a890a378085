//! Gives a capture's temporaries their memory, when it ends.
//!
//! One that outlives the capture gets an allocation of its own, which the nodes are pointed at. The rest share what
//! `layout` says. Only a survivor that was fixed in memory which others use too needs more: while they have that memory,
//! its contents wait elsewhere, and two more nodes take them there and back.

use std::collections::BTreeMap;
use std::panic::Location as Caller;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layout::{Lifetimes, Occupied};
use super::pieces::if_room;
use super::records::{Fixed, Temporaries};
use crate::allocator::Storage;
use crate::buffer::Span;
use crate::buffer::in_graphs::{GraphEntry, GraphUse, LayerIndex, TemporaryId, Usage};
use crate::buffer::temporary::Temporary;
use crate::driver::{Access, Extent, Location, Origin, Place};
use crate::error::{Error, Result};
use crate::graph::node::{Action, Node, NodeId, Visibility};
use crate::id::DeviceAddress;
use crate::size::MIB;
use crate::stream::Stream;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Independent chains may take this many times the memory that the code takes eagerly, or `SMALL` if that is more.
const MULTIPLE: usize = 3;
const SMALL: usize = 32 * MIB;

pub struct Placement<'a> {
    temporaries: &'a mut Temporaries,
    stream: Stream,
    /// Where the nodes find each temporary, unless none uses it.
    starts: Vec<Option<DeviceAddress>>,
    survivors: FxHashMap<usize, Survivor>,
    /// Allocations that are for one survivor.
    private: Vec<Arc<Span>>,
}

/// A buffer that outlives the capture.
struct Survivor {
    temporary: Arc<Temporary>,
    start: DeviceAddress,
    home: Arc<Span>,
    is_copied: bool,
}

/// A copy that the graph needs for a survivor.
struct Transfer {
    before: NodeId,
    from: Extent,
    to: Extent,
    /// Set if its accesses would not order it against all the uses of the memory.
    is_opaque: bool,
}

impl<'a> Placement<'a> {
    /// Places them all, and returns the nodes and their actions as they now are.
    pub fn of(
        temporaries: &'a mut Temporaries,
        stream: Stream,
        mut recorded: Vec<(Node, Action)>,
        caller: &'static Caller<'static>,
    ) -> Result<(Self, Vec<Node>, Vec<Action>)> {
        temporaries.collect();
        temporaries.opaque.range(..recorded.len()).for_each(|&node| recorded[node].0.visibility = Visibility::Opaque);
        let starts = temporaries.all.iter().map(|record| record.fixed.map(|fixed| fixed.extent.start)).collect();
        let mut placement = Self { temporaries, stream, starts, survivors: FxHashMap::default(), private: Vec::new() };

        let mut copies: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for id in 0..placement.starts.len() {
            let transfers = placement.place_survivor(id)?.into_iter().flatten();
            transfers.for_each(|it| copies.entry(it.before).or_default().push(placement.copy(it, caller)));
        }
        // Where each recorded node is, among the copies.
        let (mut all, mut positions) = (Vec::new(), Vec::new());
        for (id, node) in recorded.into_iter().enumerate() {
            all.extend(copies.remove(&id).into_iter().flatten().chain([node]));
            positions.push(all.len() - 1);
        }
        let (mut nodes, actions): (Vec<_>, _) = all.into_iter().chain(copies.into_values().flatten()).unzip();
        match placement.share(&mut nodes) {
            Err(Error::OutOfMemory { .. }) if placement.share_with_fixed(&mut nodes, &positions) => {
                placement.share(&mut nodes)
            }
            outcome => outcome,
        }?;
        Ok((placement, nodes, actions))
    }

    pub fn relocate(&self, address: DeviceAddress) -> DeviceAddress {
        let all = &self.temporaries.all;
        let id = all.partition_point(|record| record.provisional.start <= address).checked_sub(1);
        id.and_then(|id| Some(self.starts[id]?.byte_add(address.bytes_from(all[id].provisional.start))))
            .unwrap_or(address)
    }

    /// Commits the graph, and makes the survivors ordinary buffers. Returns the memory that the graph must keep.
    pub fn settle(mut self, graph: GraphEntry) -> Vec<Arc<Span>> {
        let mut memory = self.temporaries.pieces.finish();
        memory.append(&mut self.private);
        // So it follows the work that the memory came with, and never overlaps the other graphs of its pool.
        memory
            .iter()
            .for_each(|span| span.tracker.add_graph_use(GraphUse::new(graph, Some(Access::Write), LayerIndex::LAST)));
        let effects = self.survivors.iter().map(|(&id, Survivor { home, is_copied, .. })| {
            (id, (Usage::new(is_copied.then_some(Access::Write), LayerIndex::LAST), home.tracker.before(Access::Write)))
        });
        let effects: FxHashMap<_, _> = effects.collect();
        graph.settle(|TemporaryId(id)| effects.get(&id).cloned());
        graph.commit();
        self.survivors.into_values().for_each(|it| it.temporary.settle(it.start, Box::new(Home(it.home))));
        memory
    }

    /// Finds the home of a temporary that is still alive, and returns the copies that it needs.
    fn place_survivor(&mut self, id: usize) -> Result<Option<[Transfer; 2]>> {
        let record = &self.temporaries.all[id];
        let Some(temporary) = record.temporary.upgrade() else { return Ok(None) };
        let (provisional, fixed) = (Extent { bytes: record.bytes(), ..record.provisional }, record.fixed);
        let pieces = &mut self.temporaries.pieces;
        // A buffer keeps a whole piece allocated, so it stays in one that it shares only if its address must not change.
        let staying = fixed.filter(|fixed| {
            let piece = pieces.piece_of(fixed.extent);
            piece.is_own && (fixed.is_final || piece.occupants == 1)
        });
        let (start, home) = match staying {
            Some(Fixed { extent, .. }) => (extent.start, pieces.withdraw(extent)),
            None => self.allocate(provisional.bytes).map(|own| (own.extent.start, own))?,
        };
        let copied = fixed.filter(|fixed| fixed.is_reused || staying.is_none());
        self.starts[id].get_or_insert(start);
        self.survivors.insert(id, Survivor { temporary, start, home: home.clone(), is_copied: copied.is_some() });
        let Some(Fixed { since, is_disclosed, .. }) = copied else { return Ok(None) };

        // One that stays is saved before the first node. One that moves is taken home after the last.
        let (aside, before) = match staying {
            Some(_) => (self.allocate(provisional.bytes)?.extent, 0),
            None => (home.extent, NodeId::MAX),
        };
        // A library may write it, and a simulation would not see that.
        self.stream.device().context().driver().lend_for_writing(aside);
        let is_opaque = is_disclosed || self.temporaries.opaque.contains(&since);
        Ok(Some([
            Transfer { before, from: provisional, to: aside, is_opaque: is_disclosed },
            Transfer { before: since, from: aside, to: provisional, is_opaque },
        ]))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Arc<Span>> {
        let span = self.temporaries.pieces.allocate(bytes, Deadline::Never)?;
        Ok(self.private.push_mut(Arc::new(span)).clone())
    }

    fn copy(&self, transfer: Transfer, caller: &'static Caller<'static>) -> (Node, Action) {
        let Transfer { from, to, is_opaque, .. } = transfer;
        let at = |extent: Extent| Location { place: Place::on(self.stream.device().id()), address: extent.start };
        let action = Action::copy(Origin { caller, ..self.stream.queue().origin() }, at(from), at(to), from.bytes);
        let accesses = vec![(from, Access::Read), (to, Access::Write)];
        let visibility = if is_opaque { Visibility::Opaque } else { Visibility::Clear };
        (
            Node {
                name: "copy a buffer that outlives the capture".into(),
                caller,
                accesses,
                early_reads: None,
                visibility,
            },
            action,
        )
    }

    /// Places the rest.
    fn share(&mut self, nodes: &mut [Node]) -> Result<()> {
        let (ids, extents) = self.unplaced();
        if ids.is_empty() {
            return Ok(());
        }
        let (lifetimes, budget) = (Lifetimes::of(&extents, nodes), self.budget());
        let (mut layout, pieces) = (lifetimes.parallel(budget), &mut self.temporaries.pieces);
        let bins = match if_room(pieces.occupy_bins(&layout.bins, Deadline::now()))? {
            Some(bins) => bins,
            // With no room for more, an edge that is not a true dependency is better than a refusal.
            None => {
                let layouts = [layout, lifetimes.stacked(), lifetimes.packed()];
                layout = layouts.into_iter().min_by_key(|it| pieces.shortfall(&it.bins)).expect("there are three");
                pieces.occupy_bins(&layout.bins, Deadline::Never)?
            }
        };
        for (id, site) in ids.into_iter().zip(layout.sites) {
            self.starts[id] = site.map(|(bin, offset)| bins[bin].byte_add(offset));
        }
        // Those edges then come from the accesses, like all others.
        if layout.adds_edges {
            let accesses = nodes.iter_mut().flat_map(|node| &mut node.accesses);
            accesses.for_each(|(extent, _)| extent.start = self.relocate(extent.start));
        }
        Ok(())
    }

    /// What may be spent on running chains side by side. Work on much more than `SMALL` fills the card by itself.
    fn budget(&self) -> usize {
        let limit = self.stream.device().memory_stats().limit_bytes;
        let small = limit.map_or(SMALL, |limit| SMALL.min(limit / 16));
        small.max(MULTIPLE * self.temporaries.peak_bytes)
    }

    /// The last resort: places what it can in the memory of the fixed temporaries, while they do not have it. Anything may
    /// reach those, so the nodes then run one by one. Returns whether it placed any.
    fn share_with_fixed(&mut self, nodes: &mut [Node], positions: &[NodeId]) -> bool {
        let ((ids, extents), Temporaries { all, pieces, .. }) = (self.unplaced(), &mut *self.temporaries);
        let position = |node: NodeId| positions.get(node).copied().unwrap_or(nodes.len());
        let occupied_by =
            |Fixed { extent, since, until, .. }| Some(Occupied { extent, nodes: position(since)..position(until?) });
        let occupied = all.iter().filter_map(|record| occupied_by(record.fixed?)).collect();
        let places = Lifetimes::of(&extents, nodes).between(&pieces.free_runs(), occupied);
        for (id, place) in ids.into_iter().zip(&places) {
            self.starts[id] = place.inspect(|&place| _ = pieces.occupy(place)).map(|place| place.start);
        }
        nodes.iter_mut().for_each(|node| node.visibility = Visibility::Opaque);
        places.iter().any(Option::is_some)
    }

    /// The temporaries that have no memory yet, and their provisional extents.
    fn unplaced(&self) -> (Vec<usize>, Vec<Extent>) {
        let ids = (0..self.starts.len()).filter(|&id| self.starts[id].is_none());
        ids.map(|id| (id, self.temporaries.all[id].provisional)).unzip()
    }
}

struct Home(Arc<Span>);

impl Storage for Home {
    fn release(self: Box<Self>, after: Points) {
        self.0.tracker.withhold(&after);
    }
}
