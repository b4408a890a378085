//! How each block of a launch learns the total of the blocks before it, in one pass and in a fixed grouping.
//!
//! The totals are the leaves of a tree in which each node has 32 children. What comes before a leaf is then the earlier siblings of
//! it and of each of its ancestors. Each warp reads those of one level, all at once, and the last block beneath a node writes that node.
//! So no block waits for more than a write at each level, and the grouping follows from its number alone. CUB's look-back instead stops at
//! whichever earlier block has finished, so its floats differ from run to run.
//!
//! A block waits only for lower ones. As CUB's scan does, that counts on the GPU starting blocks in rising order.

use bytemuck::{bytes_of, bytes_of_mut};
use tidegate_device::prelude::*;

use super::shares::THREADS;

const LEVELS: usize = THREADS / 32;

/// Each word of a node has 4 bytes of its total, and this bit once it is written. So a word needs no fence.
const IS_WRITTEN: u64 = 1 << 32;

/// How long a thread sleeps between polls, and how many take longer than any other block's work can.
const POLL_NANOS: u32 = 100;
const MOST_POLLS: u32 = 1 << 26;

/// The words of the tree of so many blocks' totals.
pub fn tree_len<T>(blocks: usize) -> usize {
    nodes_below(LEVELS, blocks) * words::<T>()
}

const fn words<T>() -> usize {
    size_of::<T>().div_ceil(4)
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
        let (in_block, level) = (block.exclusive_scan(value, identity, &combine), block.warp());
        if block.thread() == 0 {
            write(self.node::<T>(0, self.nth), in_block.total);
        }
        let (of_levels, siblings) = (shared![T; LEVELS], self.earlier_siblings(level, identity, &combine));
        if lane_id() == 0 {
            of_levels[level].set(siblings);
        }
        thread::sync_threads();
        of_levels.iter().fold(in_block.before, |later, of_level| combine(of_level.get(), later))
    }

    /// A warp combines the earlier siblings of this block's ancestor at `level`. It writes their parent, if this block is its last.
    #[inline(always)]
    fn earlier_siblings<T: Pod>(&self, level: usize, identity: T, combine: impl Fn(T, T) -> T) -> T {
        let (ancestor, lane) = (self.nth >> (5 * level), lane_id() as usize);
        let (place, writes_parent) = (ancestor % 32, (self.nth + 1).trailing_zeros() as usize >= 5 * (level + 1));
        if place == 0 {
            return identity;
        }
        let sibling =
            if lane < place || writes_parent { read(self.node::<T>(level, ancestor - place + lane)) } else { identity };
        let up_to_sibling = Lanes::ALL.inclusive_scan(sibling, combine);
        if writes_parent && lane == 31 {
            write(self.node::<T>(level + 1, ancestor / 32), up_to_sibling);
        }
        Lanes::ALL.shuffle(up_to_sibling, place as u32 - 1)
    }

    #[inline(always)]
    fn node<T>(&self, level: usize, nth: usize) -> &[Atomic<u64>] {
        &self.words[(nodes_below(level, self.blocks) + nth) * words::<T>()..][..words::<T>()]
    }
}

#[inline(always)]
fn write<T: Pod>(node: &[Atomic<u64>], total: T) {
    for (nth, piece) in bytes_of(&total).chunks(4).enumerate() {
        let mut word = IS_WRITTEN.to_le_bytes();
        word[..piece.len()].copy_from_slice(piece);
        node[nth].store(u64::from_le_bytes(word), Ordering::Relaxed);
    }
}

#[inline(always)]
fn read<T: Pod>(node: &[Atomic<u64>]) -> T {
    poll(|| {
        let (mut total, mut is_written) = (T::zeroed(), true);
        for (nth, piece) in bytes_of_mut(&mut total).chunks_mut(4).enumerate() {
            let word = node[nth].load(Ordering::Relaxed);
            piece.copy_from_slice(&word.to_le_bytes()[..piece.len()]);
            is_written &= word & IS_WRITTEN != 0;
        }
        is_written.then_some(total)
    })
}

/// Waits for what an earlier block writes. If that never comes, the launch faults instead of hanging.
#[inline(always)]
pub(super) fn poll<T>(look: impl Fn() -> Option<T>) -> T {
    let mut polls = 0;
    loop {
        if let Some(found) = look() {
            return found;
        }
        polls += 1;
        assert!(polls < MOST_POLLS, "an earlier block has not written its total");
        thread::nanosleep(POLL_NANOS);
    }
}
