//! How each block of a launch learns the total of the blocks before it, in one pass and in a fixed grouping.
//!
//! The totals are the leaves of a tree in which each node has 32 children. What comes before a leaf is then the earlier siblings of
//! it and of each of its ancestors. Each warp reads those of one level, all at once, and the last block beneath a node writes that node.
//! So no block waits for more than a write at each level, and the grouping follows from its number alone. CUB's look-back instead stops at
//! whichever earlier block has finished, so its floats differ from run to run.

use tidegate_device::prelude::*;

use super::published::{Published, poll, words};
use super::shares::THREADS;

const LEVELS: usize = THREADS / 32;

/// From this block on the memory is busy, and the block just before will be slow to write. Polls until then would slow it further.
const FIRST_TO_DELAY: usize = 512;
const DELAY_NANOS: u32 = 600;

/// The words of the tree of so many blocks' totals.
pub fn tree_len<T>(blocks: usize) -> usize {
    nodes_below(LEVELS, blocks) * words::<T>()
}

/// A level has only the nodes that have all their children.
#[inline(always)]
fn nodes_below(level: usize, blocks: usize) -> usize {
    (0..LEVELS).map(|lower| if lower < level { blocks >> (5 * lower) } else { 0 }).sum()
}

/// One block's view of a tree that starts as zeros. A launch can scan through it once.
pub(super) struct Tree<'a> {
    pub words: &'a [Atomic<u64>],
    pub blocks: usize,
    /// This block's number among those.
    pub nth: usize,
}

impl<'a> Tree<'a> {
    /// For all the launch's blocks.
    #[inline(always)]
    pub fn of_grid(words: &'a [Atomic<u64>]) -> Self {
        Self { words, blocks: thread::grid_dim_x() as usize, nth: thread::block_idx_x() as usize }
    }

    /// Combines the values of all the threads before this one, in this block and in the earlier ones.
    #[inline(always)]
    pub fn exclusive_scan<T: Pod>(
        self,
        block: Block<THREADS>,
        value: T,
        identity: T,
        combine: impl Fn(T, T) -> T,
    ) -> T {
        let in_block = block.exclusive_scan(value, identity, &combine);
        self.publish(block, in_block.total);
        combine(self.before(block, identity, &combine), in_block.before)
    }

    /// Gives later blocks this one's `total`.
    #[inline(always)]
    pub fn publish<T: Pod>(&self, block: Block<THREADS>, total: T) {
        if block.thread() == 0 {
            self.node(0, self.nth).write(total);
        }
    }

    /// Combines the totals of the earlier blocks. Every block must call it, once it has published its own.
    #[inline(always)]
    pub fn before<T: Pod>(self, block: Block<THREADS>, identity: T, combine: impl Fn(T, T) -> T) -> T {
        let (of_levels, siblings) = (shared![T; LEVELS], self.earlier_siblings(block.warp(), identity, &combine));
        if lane_id() == 0 {
            of_levels[block.warp()].set(siblings);
        }
        thread::sync_threads();
        (1..LEVELS).fold(of_levels[0].get(), |later, level| combine(of_levels[level].get(), later))
    }

    /// A warp combines the earlier siblings of this block's ancestor at `level`. It writes their parent, if this block is its last.
    #[inline(always)]
    fn earlier_siblings<T: Pod>(&self, level: usize, identity: T, combine: impl Fn(T, T) -> T) -> T {
        let (ancestor, lane) = (self.nth >> (5 * level), lane_id() as usize);
        let (place, writes_parent) = (ancestor % 32, (self.nth + 1).trailing_zeros() as usize >= 5 * (level + 1));
        if place == 0 {
            return identity;
        }
        if self.nth >= FIRST_TO_DELAY && !writes_parent {
            thread::nanosleep(DELAY_NANOS);
        }
        let mut sibling = identity;
        if lane < place || writes_parent {
            let node = self.node(level, ancestor - place + lane);
            sibling = poll(1, || node.read());
        }
        let up_to_sibling = Lanes::ALL.inclusive_scan(sibling, combine);
        if writes_parent && lane == 31 {
            self.node(level + 1, ancestor / 32).write(up_to_sibling);
        }
        Lanes::ALL.shuffle(up_to_sibling, place as u32 - 1)
    }

    #[inline(always)]
    fn node<T: Pod>(&self, level: usize, nth: usize) -> Published<'a, T> {
        Published::at(self.words, nodes_below(level, self.blocks) + nth)
    }
}
