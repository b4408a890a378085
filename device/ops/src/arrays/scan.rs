//! A scan in one pass, with a block for each tile. Each thread scans its items, learns what is before them, and joins that to each.

use core::array::from_fn;

use bytemuck::{bytes_of, bytes_of_mut};
use tidegate_device::prelude::*;

use super::Fold;
use super::look_back::Tree;
use super::reduce::{larger, load_totals};
use super::shares::{THREADS, from_tile, with_items_per_thread};

/// What the threads of a scan by segments pass on: the total since a segment last began, and whether one did. That takes a whole second
/// `T`, since a generic struct could have padding.
pub type SegmentTotal<T> = [T; 2];

/// What decides how long a tile is: the registers of an item's total, or its shared memory. Tiles of one size have that in common.
pub const fn item_bytes<F: Fold>(has_segments: bool) -> usize {
    let (item, output) = (size_of::<F::Item>(), size_of::<F::Output>());
    let of_output = if output == item && 16usize.is_multiple_of(item) { 0 } else { output };
    let of_segment = if has_segments && item != 4 && output != 4 { 4 } else { 0 };
    larger(size_of::<F::Total>(), item + of_output + of_segment)
}

/// With `HAS_SEGMENTS`, it begins again at each item whose number in `segments` differs from the one before.
#[inline(always)]
pub fn scan<F: Fold, const HAS_SEGMENTS: bool>(
    fold: F,
    is_inclusive: bool,
    segments: &[u32],
    items: &[F::Item],
    tree: &[Atomic<u64>],
    out: &[Cell<F::Output>],
) {
    let (segments, tree) = (HAS_SEGMENTS.then_some(segments), Tree::of_grid(tree));
    with_items_per_thread!(item_bytes::<F>(HAS_SEGMENTS), N => scan_tile::<F, N>(fold, is_inclusive, segments, items, tree, out));
}

#[inline(always)]
fn scan_tile<F: Fold, const N: usize>(
    fold: F,
    is_inclusive: bool,
    segments: Option<&[u32]>,
    items: &[F::Item],
    tree: Tree<'_>,
    out: &[Cell<F::Output>],
) {
    let (block, tile, join) = (Block::along_x(), tree.nth, |earlier, later| fold.join(earlier, later));
    let starts = segments.map_or(0, |segments| starts::<N>(block, segments, tile));
    let totals = load_totals::<F, N>(block, fold, from_tile::<_, N>(items, tile));
    let begins = |nth: usize| starts >> nth & 1 == 1;

    let mut in_thread = totals;
    for nth in 1..N {
        in_thread[nth] = if begins(nth) { totals[nth] } else { join(in_thread[nth - 1], totals[nth]) };
    }
    let mine = in_thread[N - 1];
    let before_thread = if segments.is_some() {
        let join = |earlier: SegmentTotal<_>, later: SegmentTotal<_>| {
            if is_set(later[1]) { later } else { [join(earlier[0], later[0]), earlier[1]] }
        };
        tree.exclusive_scan(block, [mine, flag(starts != 0)], [fold.empty(), flag(false)], join)[0]
    } else {
        tree.exclusive_scan(block, mine, fold.empty(), join)
    };

    let mut total = before_thread;
    let outputs: [_; N] = from_fn(|nth| {
        let (before, has_begun_here) =
            (if begins(nth) { fold.empty() } else { total }, starts.trailing_zeros() <= nth as u32);
        total = if has_begun_here { in_thread[nth] } else { join(before_thread, in_thread[nth]) };
        fold.output(if is_inclusive { total } else { before })
    });
    block.store(outputs, from_tile::<_, N>(out, tile));
}

/// A bit for each of this thread's items that begins a segment.
#[inline(always)]
fn starts<const N: usize>(block: Block<THREADS>, segments: &[u32], tile: usize) -> u64 {
    let mine: [u32; N] = block.load(from_tile::<_, N>(segments, tile), 0);
    let first = (tile * THREADS + block.thread()) * N;
    let (mut previous, mut starts) = (*segments.get(first.wrapping_sub(1)).unwrap_or(&0), 0);
    for nth in 0..N {
        starts |= u64::from(mine[nth] != previous) << nth;
        previous = mine[nth];
    }
    starts
}

#[inline(always)]
fn flag<T: Pod>(is_set: bool) -> T {
    const { assert!(size_of::<T>() > 0, "a total needs at least one byte") };
    let mut flag = T::zeroed();
    bytes_of_mut(&mut flag)[0] = is_set.into();
    flag
}

#[inline(always)]
fn is_set<T: Pod>(flag: T) -> bool {
    bytes_of(&flag)[0] != 0
}
