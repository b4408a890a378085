//! Vector clocks over a graph's branches.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

use crate::graph::node::NodeId;

/// A sequence of nodes, each of which follows the one before, as on a stream.
pub type Branch = usize;

/// The latest of some nodes on each branch. It stands for the earlier nodes of those branches too.
#[derive(Clone, Default)]
pub struct Clock(
    /// By branch, one more than the node, so that zero is none.
    SmallVec<[u32; 4]>,
);

impl Clock {
    pub fn insert(&mut self, branch: Branch, node: NodeId) {
        self.widen(branch + 1);
        self.0[branch] = self.0[branch].max(u32::try_from(node + 1).expect("a graph has fewer than 2³² nodes"));
    }

    pub fn merge(&mut self, other: &Self) {
        self.widen(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }

    pub fn contains(&self, branch: Branch, node: NodeId) -> bool {
        self.0.get(branch).is_some_and(|&after| node < after as usize)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.latest().all(|(branch, node)| self.contains(branch, node))
    }

    pub fn latest(&self) -> impl Iterator<Item = (Branch, NodeId)> {
        self.0.iter().enumerate().filter_map(|(branch, after)| Some((branch, after.checked_sub(1)? as usize)))
    }

    fn widen(&mut self, branches: usize) {
        if self.0.len() < branches {
            self.0.resize(branches, 0);
        }
    }
}
