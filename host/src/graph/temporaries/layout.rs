//! Which temporaries share memory. It is plain arithmetic, on a graph whose nodes are all known.
//!
//! Any two may share if the last use of one was captured before the first use of the other. The edges that this calls for
//! are worked out afterwards, so a poor choice here costs only memory or parallelism.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::ops::Range;

use rangemap::RangeSet;

use super::bins::{Bins, History, Layout, Occupant};
use crate::allocator::{ALIGNMENT, FreeRuns};
use crate::driver::Extent;
use crate::graph::edges::{Clock, Edges};
use crate::graph::node::{Node, NodeId};
use crate::id::DeviceAddress;

/// How many of a later node's operands are looked at, to learn which chain a temporary is for.
const OPERANDS: usize = 32;

/// Real memory, and the nodes for which it is taken.
pub struct Occupied {
    pub extent: Extent,
    pub nodes: Range<NodeId>,
}

/// Which nodes use which temporaries.
pub struct Lifetimes<'a> {
    nodes: &'a [Node],
    temporaries: Vec<Lifetime>,
    /// The temporaries that each node uses.
    used: Vec<Vec<usize>>,
}

struct Lifetime {
    bytes: usize,
    users: Vec<NodeId>,
    /// Whether the first node to use it uses all of it. Its other users are then sure to follow that one.
    begins_whole: bool,
}

impl Lifetime {
    fn begins_at(&self, node: NodeId) -> bool {
        self.users.first() == Some(&node)
    }

    fn ends_at(&self, node: NodeId) -> bool {
        self.users.last() == Some(&node)
    }

    fn as_occupant(&self) -> Occupant {
        Occupant { bytes: self.bytes, last_use: self.users[self.users.len() - 1] }
    }
}

impl<'a> Lifetimes<'a> {
    /// `temporaries` are provisional extents, in rising order.
    pub fn of(temporaries: &[Extent], nodes: &'a [Node]) -> Self {
        let bytes_of = |extent: &Extent| extent.aligned_out(ALIGNMENT).bytes;
        let lifetime = |extent| Lifetime { bytes: bytes_of(extent), users: Vec::new(), begins_whole: false };
        let (mut lifetimes, mut used): (Vec<_>, _) = (temporaries.iter().map(lifetime).collect(), Vec::new());
        for (id, node) in nodes.iter().enumerate() {
            let used: &mut Vec<_> = used.push_mut(Vec::new());
            for (extent, _) in &node.accesses {
                let number = temporaries.partition_point(|temporary| temporary.end() <= extent.start);
                let Some(lifetime) = lifetimes.get_mut(number).filter(|_| temporaries[number].start <= extent.start)
                else {
                    continue;
                };
                if !lifetime.ends_at(id) {
                    lifetime.users.push(id);
                    used.push(number);
                }
                lifetime.begins_whole |= lifetime.begins_at(id) && *extent == temporaries[number];
            }
        }
        Self { nodes, temporaries: lifetimes, used }
    }

    /// Puts no edge between independent chains, until the bins have `budget` bytes.
    ///
    /// A temporary prefers memory whose earlier users its first node follows anyway, since that needs no new edge. There may be
    /// none for a chain whose buffers are zeroed first, written in parts or also read by other work: nothing stops all of those
    /// from being in use at once. So a temporary may also take the memory of an earlier buffer of its own chain, with a new edge.
    pub fn parallel(&self, budget: usize) -> Layout {
        let (mut edges, mut bins, mut adds_edges) =
            (Edges::for_nodes(self.nodes), Bins::for_temporaries(self.temporaries.len()), false);
        // For each temporary, the uses of its memory before it, and its own.
        let mut earlier = vec![Clock::default(); self.temporaries.len()];
        let mut own = vec![History::default(); earlier.len()];
        // In bytes. `extra` is the growth that was chosen to avoid an edge, and is kept within `peak`.
        let (mut live, mut peak, mut extra, mut in_bins) = (0, 0, 0, 0);
        for (id, node) in self.nodes.iter().enumerate() {
            let (mut ancestry, mut needed) = (edges.ancestry(node, &Clock::default()), Clock::default());
            for (number, lifetime) in self.beginning_at(id) {
                live += lifetime.bytes;
                peak = live.max(peak);
                let past = if lifetime.begins_whole { &ancestry.past } else { edges.floor() };
                let mut choice = bins.choose(lifetime.as_occupant(), |history| past.covers(&history.users));
                if choice.growth > 0 {
                    let operands = |&user: &NodeId| self.nodes[user].accesses.iter().take(OPERANDS);
                    let mut chain = edges.past_for(lifetime.users.iter().flat_map(operands));
                    chain.merge(&ancestry.past);
                    let with_edge = bins.choose(lifetime.as_occupant(), |history| history.is_used_in(&chain));
                    match extra + choice.growth.saturating_sub(with_edge.growth) {
                        total if total <= peak => extra = total,
                        _ => choice = with_edge,
                    }
                }
                if choice.growth > 0 && in_bins + choice.growth > budget {
                    choice = bins.choose(lifetime.as_occupant(), |_| true);
                }
                in_bins += choice.growth;
                earlier[number] = bins.enter(number, lifetime.as_occupant(), choice);
            }
            self.used_by(id).for_each(|(number, _)| needed.merge(&earlier[number]));
            if !ancestry.past.covers(&needed) {
                (ancestry, adds_edges) = (edges.ancestry(node, &needed), true);
            }
            for (number, lifetime) in self.used_by(id) {
                own[number].note_use(ancestry.branch, id);
                if lifetime.ends_at(id) {
                    live -= lifetime.bytes;
                    bins.leave(number, std::mem::take(&mut own[number]));
                }
            }
            edges.add(node, ancestry);
        }
        Layout { adds_edges, ..bins.into_layout() }
    }

    /// Shares whatever it can, however many edges that adds, in bins that are each about the size of a temporary.
    pub fn stacked(&self) -> Layout {
        let mut bins = Bins::for_temporaries(self.temporaries.len());
        for id in 0..self.nodes.len() {
            for (number, lifetime) in self.beginning_at(id) {
                bins.enter(number, lifetime.as_occupant(), bins.choose(lifetime.as_occupant(), |_| true));
            }
            self.ending_at(id).for_each(|(number, _)| bins.leave(number, History::default()));
        }
        bins.into_layout()
    }

    /// Shares whatever it can, by best fit in one bin. There a large temporary can follow many small ones, but holes can be
    /// left that nothing fits.
    pub fn packed(&self) -> Layout {
        let (mut free, mut offsets, mut size) = (FreeRuns::default(), vec![None; self.temporaries.len()], 0);
        let at = |offset: usize, bytes| Extent { start: DeviceAddress::NULL.byte_add(offset), bytes };
        free.insert(at(0, isize::MAX as usize), ());
        for id in 0..self.nodes.len() {
            for (number, lifetime) in self.beginning_at(id) {
                let (run, ()) = free.rising_from(lifetime.bytes).next().expect("the bin has no end");
                let offset = run.start.bytes_from(DeviceAddress::NULL);
                free.remove(at(offset, lifetime.bytes));
                (offsets[number], size) = (Some((0, offset)), size.max(offset + lifetime.bytes));
            }
            for (number, lifetime) in self.ending_at(id) {
                offsets[number].into_iter().for_each(|(_, offset)| free.insert(at(offset, lifetime.bytes), ()));
            }
        }
        Layout { bins: Vec::from_iter((size > 0).then_some(size)), offsets, adds_edges: true }
    }

    /// Finds each temporary a place in the `runs` of real memory that nothing `occupied` has during its life, if there is one.
    /// The nodes must then run one by one.
    pub fn between(&self, runs: &[Extent], mut occupied: Vec<Occupied>) -> Vec<Option<Extent>> {
        let (mut places, mut current) = (vec![None; self.temporaries.len()], Vec::new());
        occupied.sort_unstable_by_key(|it| Reverse(it.nodes.start));
        for id in 0..self.nodes.len() {
            for (number, lifetime) in self.beginning_at(id) {
                let Occupant { bytes, last_use } = lifetime.as_occupant();
                current.extend(std::iter::from_fn(|| occupied.pop_if(|it| it.nodes.start <= last_use)));
                current.retain(|it| it.nodes.end > id);
                let clashing = current.iter().filter(|it| it.nodes.start <= last_use);
                let taken: RangeSet<_> = clashing.map(|it| it.extent.addresses()).collect();
                let gaps = runs.iter().flat_map(|run| Vec::from_iter(taken.gaps(&run.addresses())));
                let fitting = gaps.map(|gap| Extent::between(gap.start, gap.end)).filter(|gap| gap.bytes >= bytes);
                places[number] = fitting.min_by_key(|gap| gap.bytes).map(|gap| Extent { bytes, ..gap });
                current.extend(places[number].map(|extent| Occupied { extent, nodes: id..last_use + 1 }));
            }
        }
        places
    }

    fn beginning_at(&self, node: NodeId) -> impl Iterator<Item = (usize, &Lifetime)> {
        self.used_by(node).filter(move |(_, lifetime)| lifetime.begins_at(node))
    }

    fn ending_at(&self, node: NodeId) -> impl Iterator<Item = (usize, &Lifetime)> {
        self.used_by(node).filter(move |(_, lifetime)| lifetime.ends_at(node))
    }

    fn used_by(&self, node: NodeId) -> impl Iterator<Item = (usize, &Lifetime)> {
        self.used[node].iter().map(|&number| (number, &self.temporaries[number]))
    }
}
