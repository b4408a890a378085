//! How an array is cut into tiles, and shared out among blocks.
//!
//! None of it depends on the card. So a float's sum is grouped alike everywhere, and has the same bits.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use tidegate_device::prelude::*;

/// The threads of a block, in all but the shortest sorts.
pub const THREADS: usize = 256;

/// About as many blocks as a large card holds at once, or twice that.
pub(super) const MOST_BLOCKS: usize = 1024;

/// So that a block can count its items in 32 bits.
const LONGEST_SHARE: usize = 1 << 31;

/// How many items each thread has of a tile, if each takes so many bytes. A block mostly waits, for its loads and then for earlier
/// blocks, so the speed follows how much the blocks hold at once.
pub const fn items_per_thread(item_bytes: usize) -> usize {
    match item_bytes {
        ..=4 => 36,
        5..=8 => 18,
        9..=16 => 9,
        17..=32 => 5,
        _ => 1,
    }
}

/// How many blocks with such tiles the registers must leave room for on a multiprocessor.
pub const fn min_blocks(item_bytes: usize) -> usize {
    if item_bytes <= 16 { 4 } else { 1 }
}

/// The items of this size that a tile has.
#[inline(always)]
pub const fn tile_len(item_bytes: usize) -> usize {
    THREADS * items_per_thread(item_bytes)
}

/// Evaluates `$work` with [`items_per_thread`] as the constant `$n`, which Rust cannot compute from a generic type.
macro_rules! with_items_per_thread {
    ($item_bytes:expr, $n:ident => $work:expr) => {
        with_items_per_thread!(@ $item_bytes, $n => $work, 36 18 9 5 1)
    };
    (@ $item_bytes:expr, $n:ident => $work:expr, $($count:literal)*) => {
        $(if const { $crate::arrays::shares::items_per_thread($item_bytes) == $count } {
            const $n: usize = $count;
            $work
        } else)* {
            unreachable!()
        }
    };
}
pub(super) use with_items_per_thread;

/// The items from the start of tile `number` to the end.
#[inline(always)]
pub(super) fn from_tile<T, const N: usize>(items: &[T], number: usize) -> &[T] {
    &items[number * THREADS * N..]
}

/// A bit for each of this thread's items of a tile that is among the first `len` and that it `chooses`.
#[inline(always)]
pub(super) fn choose<const N: usize>(block: Block<THREADS>, len: usize, chooses: impl Fn(usize) -> bool) -> u64 {
    let mut bits = 0;
    for_first::<N>(block.count::<N>(len), |nth| bits |= u64::from(chooses(nth)) << nth);
    bits
}

/// Calls `take` with the numbers of the first `count` of a thread's items. The loops have a fixed length, so that those stay in registers.
#[inline(always)]
pub(super) fn for_first<const N: usize>(count: u32, mut take: impl FnMut(usize)) {
    // A whole tile is spared a branch for each.
    if count as usize == N {
        for nth in 0..N {
            take(nth);
        }
    } else {
        for nth in 0..N {
            if (nth as u32) < count {
                take(nth);
            }
        }
    }
}

/// Rows of equal length, each of which is cut into shares, one for each block. An empty row has one share.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Shares {
    pub row_len: usize,
    pub(super) share_len: usize,
    pub per_row: usize,
}

/// One block's.
pub(super) struct Share {
    pub row: usize,
    /// Its number within the row.
    pub nth: usize,
    /// Among the items of all the rows.
    pub items: Range<usize>,
}

impl Shares {
    /// Each is one tile.
    pub fn of_one_tile(row_len: usize, tile_len: usize) -> Self {
        Self { row_len, share_len: tile_len, per_row: row_len.div_ceil(tile_len).max(1) }
    }

    /// Each is as many tiles as make for no more than `per_row`, which suits work that has a cost at the end of each block.
    pub(super) fn of_many_tiles(row_len: usize, tile_len: usize, per_row: usize) -> Self {
        let tiles = row_len.div_ceil(tile_len).div_ceil(per_row.max(1));
        Self::of_one_tile(row_len, tile_len * tiles.clamp(1, LONGEST_SHARE / tile_len))
    }

    #[inline(always)]
    pub(super) fn mine(self) -> Share {
        let (block, per_row) = (thread::block_idx_x(), self.per_row as u32);
        let (row, nth) = ((block / per_row) as usize, (block % per_row) as usize);
        let (first, Range { start, end }) = (row * self.row_len, self.in_row(nth));
        Share { row, nth, items: first + start..first + end }
    }

    /// The items of a row's `nth` share.
    #[inline(always)]
    pub(super) fn in_row(self, nth: usize) -> Range<usize> {
        nth * self.share_len..self.row_len.min((nth + 1) * self.share_len)
    }
}
