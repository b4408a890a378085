//! A graph's edges: which nodes must follow which, from the bytes that each reads and writes. It is plain arithmetic.
//! `Capture::build` then gives them to the driver.
//!
//! Nodes are assigned to at most [`WIDTH`] branches, each a sequence like a stream. A *chain* is a run of nodes that
//! truly depend on one another, and several chains may share a branch. What a node follows is then a vector clock, so
//! a node costs the same however many it follows, and an edge that others imply is left out.

#![forbid(unsafe_code)]

mod clock;
mod conflicts;

use std::cmp::Reverse;

use smallvec::SmallVec;

pub use self::clock::{Branch, Clock};
pub use self::conflicts::Cells;
use self::conflicts::Conflicts;
use super::node::{Node, NodeId, Visibility};
use crate::driver::{Access, Extent};

/// The most chains that the driver is given side by side, which is the most queues that a card has. The host pays for
/// each at every replay. Any more are queued behind earlier ones.
pub const WIDTH: usize = 32;

/// What a node that has not been added yet is to follow.
#[derive(Default)]
pub struct Ancestry {
    /// None of them follows another.
    pub parents: SmallVec<[NodeId; 4]>,
    /// The parents, and all that they follow.
    pub past: Clock,
    pub branch: Branch,
    /// The node whose chain it continues, unless it begins one.
    continued: Option<NodeId>,
}

struct Added {
    branch: Branch,
    /// Including itself.
    past: Clock,
    /// What has ended before it begins. Unless it overlaps its parents, that is all that it follows.
    ended: Clock,
    is_continued: bool,
}

pub struct Edges {
    conflicts: Conflicts,
    added: Vec<Added>,
    /// The latest node of each branch.
    tails: Clock,
    /// The past of the latest opaque node.
    floor: Clock,
    chains: usize,
}

impl Edges {
    /// `nodes` are then to be added one by one.
    pub fn for_nodes(nodes: &[Node]) -> Self {
        let (added, tails, floor, chains) = Default::default();
        Self { conflicts: Conflicts::for_nodes(nodes), added, tails, floor, chains }
    }

    /// What the next node follows, whichever it is.
    pub fn floor(&self) -> &Clock {
        &self.floor
    }

    /// All that a node with these accesses would have to follow, of the nodes so far.
    pub fn past_for<'a>(&self, accesses: impl Iterator<Item = &'a (Extent, Access)>) -> Clock {
        self.following(&self.conflicts_of(accesses)).past
    }

    /// Chooses the next node's parents: the earlier nodes that it conflicts with and those in `also`, less any that the rest
    /// imply. If it begins a chain when all the branches are in use, it also follows the last node of one.
    pub fn ancestry(&self, node: &Node, also: &Clock) -> Ancestry {
        let mut needed = match node.visibility {
            Visibility::Clear => self.conflicts_of(node.accesses.iter()),
            Visibility::Opaque => self.tails.clone(),
        };
        needed.merge(also);
        let ancestry = self.following(&needed);
        let is_tail = |&node: &NodeId| !self.tails.contains(self.added[node].branch, node + 1);
        let parents = || ancestry.parents.iter().copied();
        let tail = parents().chain(ancestry.past.latest().map(|(_, node)| node)).find(is_tail);
        if let Some(tail) = tail {
            return Ancestry { branch: self.added[tail].branch, continued: Some(tail), ..ancestry };
        }
        // A chain keeps to its branch, even if another has been queued there since.
        let continued = parents().find(|&parent| !self.added[parent].is_continued);
        let branch = continued.map_or(self.chains % WIDTH, |parent| self.added[parent].branch);
        self.tails.latest().filter(|&(its, _)| its == branch).for_each(|(_, tail)| needed.insert(branch, tail));
        Ancestry { branch, continued, ..self.following(&needed) }
    }

    /// Records the node. Returns whether it may start before its parents end, by programmatic dependent launch. It may if what
    /// it reads early was written before any of them began.
    pub fn add(&mut self, node: &Node, Ancestry { parents, mut past, branch, continued }: Ancestry) -> bool {
        let (id, mut ended) = (self.added.len(), Clock::default());
        let overlaps = node.early_reads.is_some_and(|count| {
            parents.iter().for_each(|&parent| ended.merge(&self.added[parent].ended));
            !parents.is_empty() && ended.covers(&self.conflicts_of(node.accesses.iter().rev().take(count)))
        });
        if !overlaps {
            ended = past.clone();
        }
        match continued {
            Some(earlier) => self.added[earlier].is_continued = true,
            None => self.chains += 1,
        }
        past.insert(branch, id);
        self.tails.insert(branch, id);
        match node.visibility {
            Visibility::Clear => {
                node.accesses.iter().for_each(|&(extent, access)| self.conflicts.add(extent, access, branch, id));
            }
            Visibility::Opaque => self.floor = past.clone(),
        }
        self.added.push(Added { branch, past, ended, is_continued: false });
        overlaps
    }

    fn conflicts_of<'a>(&self, accesses: impl Iterator<Item = &'a (Extent, Access)>) -> Clock {
        let mut found = self.floor.clone();
        accesses.for_each(|&(extent, access)| self.conflicts.find(extent, access, &mut found));
        found
    }

    /// An ancestry that has no branch yet.
    fn following(&self, needed: &Clock) -> Ancestry {
        let (mut ancestry, mut nodes) = (Ancestry::default(), SmallVec::<[_; WIDTH]>::from_iter(needed.latest()));
        nodes.sort_unstable_by_key(|&(_, node)| Reverse(node));
        for (branch, node) in nodes {
            if !ancestry.past.contains(branch, node) {
                ancestry.past.merge(&self.added[node].past);
                ancestry.parents.push(node);
            }
        }
        ancestry
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::panic::Location;

    use super::super::graphviz::true_parents;
    use super::*;
    use crate::id::DeviceAddress;

    fn random_nodes(seed: u64, count: usize, addresses: u64) -> Vec<Node> {
        let mut random = fastrand::Rng::with_seed(seed);
        let node = |_| {
            let access = |_| {
                let extent = Extent { start: DeviceAddress::new(random.u64(..addresses)), bytes: random.usize(1..5) };
                (extent, if random.u8(..3) == 0 { Access::Write } else { Access::Read })
            };
            let accesses = (0..seed % 3 + 1).map(access).collect();
            let visibility = if random.usize(..count) == 0 { Visibility::Opaque } else { Visibility::Clear };
            Node { name: String::new(), caller: Location::caller(), accesses, early_reads: None, visibility }
        };
        (0..count).map(node).collect()
    }

    fn parents(nodes: &[Node]) -> Vec<BTreeSet<NodeId>> {
        let mut edges = Edges::for_nodes(nodes);
        let add = |node| {
            let ancestry = edges.ancestry(node, &Clock::default());
            let parents = ancestry.parents.iter().copied().collect();
            edges.add(node, ancestry);
            parents
        };
        nodes.iter().map(add).collect()
    }

    fn conflicts(nodes: &[Node], id: NodeId) -> BTreeSet<NodeId> {
        let clash = |ours: &(Extent, Access), theirs: &(Extent, Access)| {
            ours.0.overlap(theirs.0).is_some() && [ours.1, theirs.1].contains(&Access::Write)
        };
        let conflicts = |earlier: &Node| {
            [earlier.visibility, nodes[id].visibility].contains(&Visibility::Opaque)
                || earlier.accesses.iter().any(|theirs| nodes[id].accesses.iter().any(|ours| clash(ours, theirs)))
        };
        (0..id).filter(|&earlier| conflicts(&nodes[earlier])).collect()
    }

    #[test]
    fn a_wide_graph_keeps_every_dependency_and_is_given_a_bounded_width() {
        for seed in 0..20 {
            let (nodes, mut pasts) = (random_nodes(seed, 400, 600), Vec::<BTreeSet<_>>::new());
            for (id, parents) in parents(&nodes).into_iter().enumerate() {
                pasts.push(parents.into_iter().flat_map(|it| pasts[it].iter().copied().chain([it])).collect());
                assert!(conflicts(&nodes, id).is_subset(&pasts[id]), "seed {seed}");
            }
            assert!(pasts.iter().filter(|past| past.is_empty()).count() <= WIDTH, "seed {seed}");
        }
    }

    #[test]
    fn the_edges_are_exactly_those_that_conflicts_need_and_no_others_imply() {
        for seed in 0..600 {
            let nodes = random_nodes(seed, if seed % 2 == 0 { WIDTH } else { 100 }, 30);
            let (given, shown, mut pasts) = (parents(&nodes), true_parents(&nodes), Vec::<BTreeSet<_>>::new());
            for id in 0..nodes.len() {
                let needed = conflicts(&nodes, id);
                let implied: BTreeSet<_> = needed.iter().flat_map(|&it| pasts[it].clone()).collect();
                assert_eq!(shown[id], Vec::from_iter(&needed - &implied), "seed {seed}");
                assert!(nodes.len() > WIDTH || given[id] == &needed - &implied, "seed {seed}");
                pasts.push(&needed | &implied);
            }
        }
    }
}
