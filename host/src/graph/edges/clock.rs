//! Vector clocks over a graph's lanes.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

use crate::graph::node::NodeId;

/// A sequence of nodes, each of which follows the one before, as on a stream.
pub type Lane = usize;

/// The latest of some nodes on each lane. It stands for the earlier nodes of those lanes too.
#[derive(Clone, Default)]
pub struct Clock(
    /// By lane, one more than the node, so that zero is none.
    SmallVec<[u32; 4]>,
);

impl Clock {
    pub fn insert(&mut self, lane: Lane, node: NodeId) {
        self.widen(lane + 1);
        self.0[lane] = self.0[lane].max(u32::try_from(node + 1).expect("a graph has fewer than 2³² nodes"));
    }

    pub fn merge(&mut self, other: &Self) {
        self.widen(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }

    pub fn contains(&self, lane: Lane, node: NodeId) -> bool {
        self.0.get(lane).is_some_and(|&after| node < after as usize)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.latest().all(|(lane, node)| self.contains(lane, node))
    }

    pub fn latest(&self) -> impl Iterator<Item = (Lane, NodeId)> {
        self.0.iter().enumerate().filter_map(|(lane, after)| Some((lane, after.checked_sub(1)? as usize)))
    }

    fn widen(&mut self, lanes: usize) {
        if self.0.len() < lanes {
            self.0.resize(lanes, 0);
        }
    }
}
