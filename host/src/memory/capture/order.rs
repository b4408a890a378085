//! Which nodes must follow which, from the bytes that each reads and writes. It is plain arithmetic.
//!
//! Nodes are dealt into chains, in each of which every node follows the one before. What a node follows is then the
//! latest node of each chain, so asking is one look-up, and an edge that others imply is left out.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use rangemap::RangeMap;

use crate::driver::{Access, Extent};
use crate::id::DeviceAddress;

/// The most chains that the driver is given side by side, which is the most queues that a card has. The host pays for each at
/// every replay.
const WIDTH: usize = 32;

/// A node's place in the order of capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Chain(usize);

/// Whether some work's operands say all that it depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Clear,
    /// It follows every node before it, and every node after it follows it.
    Opaque,
}

/// Some nodes, and all that they follow.
#[derive(Clone, Default)]
struct Past {
    head: Option<(Chain, NodeId)>,
    /// The latest on other chains. The nodes of a chain share it until one has a second parent.
    rest: Rc<BTreeMap<Chain, NodeId>>,
}

impl Past {
    fn latest(&self) -> impl Iterator<Item = (Chain, NodeId)> {
        self.head.into_iter().chain(self.rest.iter().map(|(&chain, &node)| (chain, node)))
    }

    fn absorb(&mut self, latest: impl Iterator<Item = (Chain, NodeId)>) {
        let rest = Rc::make_mut(&mut self.rest);
        latest.for_each(|(chain, node)| _ = rest.entry(chain).and_modify(|it| *it = node.max(*it)).or_insert(node));
    }
}

/// What a node that has not been added yet is to follow.
#[derive(Default)]
pub struct Ancestry {
    /// None of them follows another.
    pub parents: Vec<NodeId>,
    past: Past,
}

/// The nodes that a new access to some bytes could conflict with.
#[derive(Clone, Default, PartialEq, Eq)]
struct Uses {
    write: Option<NodeId>,
    reads: Vec<NodeId>,
}

impl Uses {
    fn before(&self, access: Access) -> impl Iterator<Item = NodeId> {
        self.reads.iter().copied().filter(move |_| access == Access::Write).chain(self.write)
    }
}

/// It forgets all that came before the latest opaque node.
#[derive(Default)]
pub struct Order {
    opaque: Option<NodeId>,
    /// Of each node since, including itself.
    pasts: Vec<Past>,
    /// By chain.
    tails: Vec<NodeId>,
    /// The latest node of all the chains that are the same modulo [`WIDTH`].
    folds: Vec<NodeId>,
    uses: RangeMap<DeviceAddress, Uses>,
}

impl Order {
    pub fn ancestry(&self, accesses: &[(Extent, Access)], visibility: Visibility) -> Ancestry {
        let conflicts = |&(extent, access): &(Extent, Access)| {
            self.uses.overlapping(extent.addresses()).flat_map(move |(_, uses)| uses.before(access))
        };
        let mut nodes = match visibility {
            Visibility::Clear => accesses.iter().flat_map(conflicts).collect(),
            Visibility::Opaque => self.tails.clone(),
        };
        nodes.sort_unstable();
        let mut ancestry = Ancestry::default();
        for node in nodes.into_iter().rev() {
            if ancestry.parents.is_empty() {
                ancestry.past = self.past_of(node).clone();
            } else if self.is_in(&ancestry.past, node) {
                continue;
            } else {
                ancestry.past.absorb(self.past_of(node).latest());
            }
            ancestry.parents.push(node);
        }
        if ancestry.parents.is_empty() {
            ancestry.parents.extend(self.opaque);
        }
        ancestry
    }

    /// The parents that the driver is given. Beyond [`WIDTH`] chains, each is put in line with an earlier one.
    pub fn folded(&self, ancestry: &Ancestry, visibility: Visibility) -> Vec<NodeId> {
        let own = (visibility == Visibility::Clear).then(|| self.chain_after(&ancestry.past));
        if self.tails.len() <= WIDTH && own.is_none_or(|own| own.0 < WIDTH) {
            return ancestry.parents.clone();
        }
        let parents = ancestry.parents.iter().copied().filter(|&parent| Some(parent) != self.opaque);
        let mut nodes: Vec<_> = parents.chain(own.map(|own| self.folds[own.0 % WIDTH])).collect();
        nodes.sort_unstable_by_key(|&node| (self.chain_of(node).0 % WIDTH, Reverse(node)));
        nodes.dedup_by_key(|node| self.chain_of(*node).0 % WIDTH);
        nodes
    }

    /// The parts of `extent` that a node with this ancestry could not write without another edge.
    pub fn busy<'a>(&'a self, extent: Extent, ancestry: &'a Ancestry) -> impl Iterator<Item = Extent> + 'a {
        let is_busy = |uses: &Uses| uses.before(Access::Write).any(|node| !self.is_in(&ancestry.past, node));
        let runs = self.uses.overlapping(extent.addresses()).filter(move |(_, uses)| is_busy(uses));
        runs.map(|(run, _)| Extent::between(run.start, run.end))
    }

    /// Adds the next node. None of its accesses may be empty.
    pub fn add(&mut self, ancestry: Ancestry, accesses: &[(Extent, Access)], visibility: Visibility) {
        let (node, mut past) = (NodeId(self.first() + self.pasts.len()), ancestry.past);
        if visibility == Visibility::Opaque {
            return *self = Self { opaque: Some(node), ..Self::default() };
        }
        let chain = self.chain_after(&past);
        for (latest, place) in [(&mut self.tails, chain.0), (&mut self.folds, chain.0 % WIDTH)] {
            latest.resize(latest.len().max(place + 1), node);
            latest[place] = node;
        }
        if let Some(head) = past.head.replace((chain, node)).filter(|&(earlier, _)| earlier != chain) {
            past.absorb([head].into_iter());
        }
        self.pasts.push(past);
        accesses.iter().for_each(|&(extent, access)| self.note(node, extent, access));
    }

    fn note(&mut self, node: NodeId, extent: Extent, access: Access) {
        if access == Access::Write {
            return self.uses.insert(extent.addresses(), Uses { write: Some(node), reads: Vec::new() });
        }
        let range = extent.addresses();
        let known = self.uses.overlapping(&range).map(|(run, uses)| (run.clone(), uses.clone()));
        let runs: Vec<_> = known.chain(self.uses.gaps(&range).map(|gap| (gap, Uses::default()))).collect();
        for (run, mut uses) in runs {
            // Looking at them all would be slow for a buffer that thousands of nodes read side by side.
            uses.reads.pop_if(|&mut read| self.is_in(self.past_of(node), read));
            uses.reads.push(node);
            self.uses.insert(run.start.max(range.start)..run.end.min(range.end), uses);
        }
    }

    fn first(&self) -> usize {
        self.opaque.map_or(0, |node| node.0 + 1)
    }

    fn past_of(&self, node: NodeId) -> &Past {
        &self.pasts[node.0 - self.first()]
    }

    fn chain_of(&self, node: NodeId) -> Chain {
        self.past_of(node).head.expect("a node is in its own past").0
    }

    /// The chain that a node with this past continues, or a new one.
    fn chain_after(&self, past: &Past) -> Chain {
        let continued = past.latest().find(|&(chain, latest)| self.tails[chain.0] == latest);
        continued.map_or(Chain(self.tails.len()), |(chain, _)| chain)
    }

    fn is_in(&self, past: &Past, node: NodeId) -> bool {
        let chain = self.chain_of(node);
        let latest = past.head.filter(|&(head, _)| head == chain).map(|(_, latest)| latest);
        latest.max(past.rest.get(&chain).copied()) >= Some(node)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn folding_keeps_every_dependency_and_bounds_the_width() {
        for seed in 0..20 {
            let (mut random, mut order) = (fastrand::Rng::with_seed(seed), Order::default());
            let mut followed: Vec<BTreeSet<usize>> = Vec::new();
            for node in 0..400 {
                let mut at = || Extent { start: DeviceAddress::new(random.u64(..300)), bytes: 1 };
                let accesses = [(at(), Access::Read), (at(), Access::Write)];
                let visibility = if node == 250 { Visibility::Opaque } else { Visibility::Clear };
                let ancestry = order.ancestry(&accesses, visibility);
                let folded = order.folded(&ancestry, visibility);
                followed.push(folded.iter().flat_map(|it| followed[it.0].iter().copied().chain([it.0])).collect());
                assert!(ancestry.parents.iter().all(|parent| followed[node].contains(&parent.0)), "seed {seed}");
                order.add(ancestry, &accesses, visibility);
            }
            assert!(followed.iter().filter(|followed| followed.is_empty()).count() <= WIDTH, "seed {seed}");
        }
    }

    #[test]
    fn the_edges_are_exactly_those_that_conflicts_need_and_no_others_imply() {
        for seed in 0..300 {
            let (mut random, mut order) = (fastrand::Rng::with_seed(seed), Order::default());
            // Each node's accesses, its visibility and all that it must follow.
            let mut nodes: Vec<(Vec<_>, Visibility, BTreeSet<usize>)> = Vec::new();
            for _ in 0..60 {
                let access = |_| {
                    let extent = Extent { start: DeviceAddress::new(random.u64(..40)), bytes: random.usize(1..5) };
                    (extent, if random.u8(..3) == 0 { Access::Write } else { Access::Read })
                };
                let ours: Vec<_> = (0..seed % 3 + 1).map(access).collect();
                let visibility = if random.u8(..30) == 0 { Visibility::Opaque } else { Visibility::Clear };
                let clashes = |theirs: &(Extent, Access)| {
                    ours.iter()
                        .any(|our| our.0.overlap(theirs.0).is_some() && [our.1, theirs.1].contains(&Access::Write))
                };
                let needed: BTreeSet<_> = (0..nodes.len())
                    .filter(|&it| {
                        [visibility, nodes[it].1].contains(&Visibility::Opaque) || nodes[it].0.iter().any(clashes)
                    })
                    .collect();
                let implied: BTreeSet<_> = needed.iter().flat_map(|&it| nodes[it].2.clone()).collect();

                let ancestry = order.ancestry(&ours, visibility);
                let parents: Vec<_> = ancestry.parents.iter().rev().map(|node| node.0).collect();
                assert_eq!(parents, Vec::from_iter(&needed - &implied), "seed {seed}");
                order.add(ancestry, &ours, visibility);
                nodes.push((ours, visibility, &needed | &implied));
            }
        }
    }
}
