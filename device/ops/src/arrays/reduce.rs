//! A reduction in one launch. Each block folds its share, and one more block waits for their totals and folds those, in their order.

use core::array::from_fn;

use bytemuck::Zeroable;
use tidegate_device::overlap;
use tidegate_device::prelude::*;

use super::Fold;
use super::published::{Published, poll, words};
use super::shares::{MOST_BLOCKS, Shares, THREADS, for_first, tile_len, with_items_per_thread};

/// The words that the blocks' totals can take.
pub const TOTALS_LEN: usize = 4096;

const TOTALS_PER_THREAD: usize = MOST_BLOCKS / THREADS;

/// One for each block but the last.
pub fn shares<F: Fold>(len: usize) -> Shares {
    Shares::of_many_tiles(len, tile_len(item_bytes::<F>()), MOST_BLOCKS.min(TOTALS_LEN / words::<F::Total>().max(1)))
}

/// What decides how long a tile is.
pub const fn item_bytes<F: Fold>() -> usize {
    larger(size_of::<F::Item>(), size_of::<F::Total>())
}

pub(super) const fn larger(a: usize, b: usize) -> usize {
    if a > b { a } else { b }
}

/// `totals` are zeros before and after.
#[inline(always)]
pub fn reduce<F: Fold>(fold: F, shares: Shares, items: &[F::Item], totals: &[Atomic<u64>], out: &Cell<F::Output>) {
    let (block, nth, join) =
        (Block::along_x(), thread::block_idx_x() as usize, |earlier, later| fold.join(earlier, later));
    if nth == shares.per_row {
        overlap::let_next_begin();
        let total = block.reduce(take_totals(block, fold, totals, shares), join);
        if block.thread() == 0 {
            out.set(fold.output(total));
        }
        return;
    }

    let (mut items, mut total) = (&items[shares.in_row(nth)], fold.empty());
    with_items_per_thread!(item_bytes::<F>(), N => while !items.is_empty() {
        let totals = load_totals::<F, N>(block, fold, items);
        let mine = (1..N).fold(totals[0], |mine, nth| join(mine, totals[nth]));
        total = join(total, block.reduce(mine, join));
        items = items.get(THREADS * N..).unwrap_or_default();
    });
    if block.thread() == 0 {
        Published::at(totals, nth).write(total);
    }
}

/// Joins and clears this thread's part of the shares' totals. It reads them all at once.
#[inline(always)]
fn take_totals<F: Fold>(block: Block<THREADS>, fold: F, totals: &[Atomic<u64>], shares: Shares) -> F::Total {
    let (count, tiles) = (shares.per_row, shares.share_len / tile_len(item_bytes::<F>()));
    assert!(matches!(count, 1..=MOST_BLOCKS));
    let first = block.thread() * TOTALS_PER_THREAD;
    if first >= count {
        return fold.empty();
    }
    // Under a branch, each load would wait for the one before. So past the end, the last is read again.
    let mine: [_; TOTALS_PER_THREAD] = from_fn(|nth| Published::<F::Total>::at(totals, (first + nth).min(count - 1)));
    let read =
        poll(tiles, || Some(mine.each_ref().map(Published::read)).filter(|read| read.iter().all(Option::is_some)));
    mine.iter().for_each(Published::clear);
    (0..TOTALS_PER_THREAD).fold(fold.empty(), |earlier, nth| match read[nth] {
        Some(later) if first + nth < count => fold.join(earlier, later),
        _ => earlier,
    })
}

/// The total of each item of the first tile. Past the end, it is the empty one.
#[inline(always)]
pub(super) fn load_totals<F: Fold, const N: usize>(block: Block<THREADS>, fold: F, items: &[F::Item]) -> [F::Total; N] {
    let loaded: [F::Item; N] = block.load(items, Zeroable::zeroed());
    let mut totals = [fold.empty(); N];
    for_first::<N>(block.count::<N>(items.len()), |nth| totals[nth] = fold.of(loaded[nth]));
    totals
}
