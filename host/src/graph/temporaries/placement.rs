//! Gives a capture's temporaries their memory, when it ends.
//!
//! A survivor gets an allocation of its own, and the nodes are pointed at that. The rest share bins, as `layout` says.
//!
//! A survivor that is fixed in memory which other temporaries use too is a special case. They would overwrite it in each replay,
//! so two more nodes copy its contents aside and back.

use std::collections::BTreeMap;
use std::panic::Location as Caller;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layout::{Lifetimes, Occupied};
use super::records::{Fixed, Temporaries};
use super::slabs::if_room;
use crate::allocator::Storage;
use crate::buffer::Span;
use crate::buffer::in_graphs::{GraphId, GraphUse, LayerIndex, TemporaryId, Usage, with_registry};
use crate::buffer::temporary::Temporary;
use crate::driver::{Access, Extent, Location, Origin, Place};
use crate::error::{Error, Result};
use crate::graph::node::{Action, Node, NodeId, Visibility};
use crate::id::DeviceAddress;
use crate::size::MIB;
use crate::timeline::Points;
use crate::wait::Deadline;

/// So that independent chains can run side by side, the bins may take this many times the memory that the code takes
/// eagerly, or `SMALL` if that is more.
const MULTIPLE: usize = 3;
const SMALL: usize = 32 * MIB;

pub struct Placement<'a> {
    temporaries: &'a mut Temporaries,
    /// Where the nodes find each temporary, unless none uses it.
    starts: Vec<Option<DeviceAddress>>,
    survivors: FxHashMap<usize, Survivor>,
    /// The allocations that were made for survivors, which other graphs never get.
    private: Vec<Arc<Span>>,
}

/// A buffer that outlives the capture.
struct Survivor {
    temporary: Arc<Temporary>,
    start: DeviceAddress,
    memory: Arc<Span>,
    /// Whether the graph copies its contents aside and back, and so writes it in every replay.
    is_copied: bool,
}

/// A copy that the graph needs for a survivor.
struct ExtraCopy {
    /// The recorded node that it goes in front of.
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
        mut recorded: Vec<(Node, Action)>,
        caller: &'static Caller<'static>,
    ) -> Result<(Self, Vec<Node>, Vec<Action>)> {
        temporaries.collect();
        temporaries.opaque.range(..recorded.len()).for_each(|&node| recorded[node].0.visibility = Visibility::Opaque);
        let starts = temporaries.all.iter().map(|record| record.fixed.map(|fixed| fixed.extent.start)).collect();
        let mut placement = Self { temporaries, starts, survivors: FxHashMap::default(), private: Vec::new() };

        let mut copies: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for id in 0..placement.starts.len() {
            let extra = placement.place_survivor(id)?.into_iter().flatten();
            extra.for_each(|it| copies.entry(it.before).or_default().push(placement.copy(it, caller)));
        }
        // Where each recorded node is, among the copies.
        let (mut all, mut positions) = (Vec::new(), Vec::new());
        for (id, node) in recorded.into_iter().enumerate() {
            all.extend(copies.remove(&id).into_iter().flatten().chain([node]));
            positions.push(all.len() - 1);
        }
        let (mut nodes, actions): (Vec<_>, _) = all.into_iter().chain(copies.into_values().flatten()).unzip();
        match placement.place_in_bins(&mut nodes) {
            Err(Error::OutOfMemory { .. }) if placement.place_between_fixed(&mut nodes, &positions) => {
                placement.place_in_bins(&mut nodes)
            }
            outcome => outcome,
        }?;
        Ok((placement, nodes, actions))
    }

    /// The real address for a provisional one, and any other as it is.
    pub fn relocate(&self, address: DeviceAddress) -> DeviceAddress {
        let all = &self.temporaries.all;
        let id = all.partition_point(|record| record.provisional.start <= address).checked_sub(1);
        id.and_then(|id| Some(self.starts[id]?.byte_add(address.bytes_from(all[id].provisional.start))))
            .unwrap_or(address)
    }

    /// Commits the graph, and makes the survivors ordinary buffers. Returns the memory that the graph must keep.
    pub fn settle(mut self, graph: GraphId) -> Vec<Arc<Span>> {
        let mut memory = self.temporaries.slabs.finish();
        memory.append(&mut self.private);
        // As their writer, the graph follows the work that the slabs came with, and never overlaps the others of its pool.
        let write = GraphUse { graph, usage: Usage::new(Some(Access::Write), LayerIndex::LAST), temporary: None };
        memory.iter().for_each(|span| span.tracker.add_graph_use(write));
        // These are read first, since a tracker's lock comes before the registry's.
        let effects = self.survivors.iter().map(|(&id, Survivor { memory, is_copied, .. })| {
            let usage = Usage::new(is_copied.then_some(Access::Write), LayerIndex::LAST);
            (id, (usage, memory.tracker.before(Access::Write)))
        });
        let effects: FxHashMap<_, _> = effects.collect();
        with_registry(|registry| {
            registry.settle(graph, |TemporaryId(id)| effects.get(&id).cloned());
            registry.commit(graph);
        });
        self.survivors.into_values().for_each(|it| it.temporary.settle(it.start, Box::new(SurvivorStorage(it.memory))));
        memory
    }

    /// If the temporary is still alive, gives it its memory, and returns the copies that it needs.
    fn place_survivor(&mut self, id: usize) -> Result<Option<[ExtraCopy; 2]>> {
        let record = &self.temporaries.all[id];
        let Some(temporary) = record.temporary.upgrade() else { return Ok(None) };
        let (provisional, fixed) = (Extent { bytes: record.bytes(), ..record.provisional }, record.fixed);
        let slabs = &mut self.temporaries.slabs;
        // A survivor keeps its whole slab allocated, so it stays in a shared one only if its address must not change.
        let staying = fixed.filter(|fixed| {
            let slab = slabs.slab_of(fixed.extent);
            slab.is_own && (fixed.keeps_address || slab.times_occupied == 1)
        });
        let (start, memory) = match staying {
            Some(Fixed { extent, .. }) => (extent.start, slabs.dedicate(extent)),
            None => self.allocate(provisional.bytes).map(|own| (own.extent.start, own))?,
        };
        let copied = fixed.filter(|fixed| fixed.is_reused || staying.is_none());
        self.starts[id].get_or_insert(start);
        self.survivors.insert(id, Survivor { temporary, start, memory: memory.clone(), is_copied: copied.is_some() });
        let Some(Fixed { since, has_public_address, .. }) = copied else { return Ok(None) };

        // One that stays is saved before the first node. One that moves is copied to its own memory after the last.
        let (aside, before) = match staying {
            Some(_) => (self.allocate(provisional.bytes)?.extent, 0),
            None => (memory.extent, NodeId::MAX),
        };
        // A library may write it, and a simulation would not see that.
        self.temporaries.slabs.stream.device().context().driver().lend_for_writing(aside);
        let is_opaque = has_public_address || self.temporaries.opaque.contains(&since);
        Ok(Some([
            ExtraCopy { before, from: provisional, to: aside, is_opaque: has_public_address },
            ExtraCopy { before: since, from: aside, to: provisional, is_opaque },
        ]))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Arc<Span>> {
        let span = self.temporaries.slabs.allocate(bytes, Deadline::Never)?;
        Ok(self.private.push_mut(Arc::new(span)).clone())
    }

    fn copy(&self, copy: ExtraCopy, caller: &'static Caller<'static>) -> (Node, Action) {
        let ExtraCopy { from, to, is_opaque, .. } = copy;
        let stream = &self.temporaries.slabs.stream;
        let at = |extent: Extent| Location { place: Place::on(stream.device().id()), address: extent.start };
        let origin = Origin { caller, ..stream.queue().origin() };
        let action = Action::Copy { origin, from: at(from), to: at(to), bytes: from.bytes };
        let accesses = vec![(from, Access::Read), (to, Access::Write)];
        let visibility = if is_opaque { Visibility::Opaque } else { Visibility::Clear };
        let name = "copy a buffer that outlives the capture".into();
        (Node { name, caller, accesses, early_reads: None, visibility }, action)
    }

    /// Places the temporaries that have no memory yet.
    fn place_in_bins(&mut self, nodes: &mut [Node]) -> Result<()> {
        let (ids, extents) = self.unplaced();
        if ids.is_empty() {
            return Ok(());
        }
        let (lifetimes, budget) = (Lifetimes::of(&extents, nodes), self.budget());
        let (mut layout, slabs) = (lifetimes.parallel(budget), &mut self.temporaries.slabs);
        let bins = match if_room(slabs.occupy_bins(&layout.bins, Deadline::now()))? {
            Some(bins) => bins,
            // With no room for more, an edge that is not a true dependency is better than a refusal.
            None => {
                let layouts = [layout, lifetimes.stacked(), lifetimes.packed()];
                layout = layouts.into_iter().min_by_key(|it| slabs.shortfall(&it.bins)).expect("there are three");
                slabs.occupy_bins(&layout.bins, Deadline::Never)?
            }
        };
        for (id, place) in ids.into_iter().zip(layout.offsets) {
            self.starts[id] = place.map(|(bin, offset)| bins[bin].byte_add(offset));
        }
        // With real addresses, the nodes that share memory conflict, and so get their edges like any others.
        if layout.adds_edges {
            let accesses = nodes.iter_mut().flat_map(|node| &mut node.accesses);
            accesses.for_each(|(extent, _)| extent.start = self.relocate(extent.start));
        }
        Ok(())
    }

    /// The bytes that the bins may take. Chains of much more than `SMALL` gain little side by side, since each fills the card.
    fn budget(&self) -> usize {
        let limit = self.temporaries.slabs.stream.device().memory_stats().limit_bytes;
        let small = limit.map_or(SMALL, |limit| SMALL.min(limit / 16));
        small.max(MULTIPLE * self.temporaries.peak_bytes)
    }

    /// The last resort: places what it can in the memory of the fixed temporaries, while they do not have it. Anything may
    /// reach those, so the nodes then run one by one. Returns whether it placed any.
    fn place_between_fixed(&mut self, nodes: &mut [Node], positions: &[NodeId]) -> bool {
        let ((ids, extents), Temporaries { all, slabs, .. }) = (self.unplaced(), &mut *self.temporaries);
        let position = |node: NodeId| positions.get(node).copied().unwrap_or(nodes.len());
        let occupied_by =
            |Fixed { extent, since, until, .. }| Some(Occupied { extent, nodes: position(since)..position(until?) });
        let occupied = all.iter().filter_map(|record| occupied_by(record.fixed?)).collect();
        let places = Lifetimes::of(&extents, nodes).between(&slabs.free_runs(), occupied);
        for (id, place) in ids.into_iter().zip(&places) {
            self.starts[id] = place.inspect(|&place| _ = slabs.occupy(place)).map(|place| place.start);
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

/// Keeps a survivor's allocation, which is freed with the last of it and the graph.
struct SurvivorStorage(Arc<Span>);

impl Storage for SurvivorStorage {
    fn release(self: Box<Self>, after: Points) {
        self.0.tracker.withhold(&after);
    }
}
