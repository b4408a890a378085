//! A reduction in one launch. Each block folds its share, and the last to finish folds their totals, in their order.

use bytemuck::Zeroable;
use tidegate_device::block::Get;
use tidegate_device::prelude::*;

use super::Fold;
use super::shares::{Shares, THREADS, with_items_per_thread};

/// The size that decides how long a tile is, here and in a scan.
pub const fn item_bytes<F: Fold>() -> usize {
    let [item, total, output] = [size_of::<F::Item>(), size_of::<F::Total>(), size_of::<F::Output>()];
    let most = if item > total { item } else { total };
    if most > output { most } else { output }
}

/// `totals` has room for each block's. `arrivals` is zero before and after.
#[inline(always)]
pub fn reduce<F: Fold>(
    fold: F,
    shares: Shares,
    items: &[F::Item],
    totals: &[Cell<F::Total>],
    arrivals: &Atomic<u32>,
    out: &Cell<F::Output>,
) {
    let (block, share) = (Block::along_x(), shares.mine());
    let total = fold_all(block, fold, &items[share.items], |item| fold.of(item));

    let is_last = block.thread() == 0 && {
        totals[share.nth].set(total);
        arrivals.fetch_add(1, Ordering::AcqRel) as usize == shares.per_row - 1
    };
    if thread::sync_threads_or(is_last.into()) == 1 {
        let total = fold_all(block, fold, totals, |total| total);
        if is_last {
            out.set(fold.output(total));
            arrivals.store(0, Ordering::Relaxed);
        }
    }
}

#[inline(always)]
fn fold_all<F: Fold, T: Pod>(
    block: Block<THREADS>,
    fold: F,
    mut items: &[impl Get<T>],
    of: impl Fn(T) -> F::Total,
) -> F::Total {
    let (mut total, join) = (fold.empty(), |earlier, later| fold.join(earlier, later));
    with_items_per_thread!(item_bytes::<F>(), N => while !items.is_empty() {
        let totals = load_totals::<F, T, N>(block, fold, items, &of);
        let mine = (1..N).fold(totals[0], |mine, nth| join(mine, totals[nth]));
        total = join(total, block.reduce(mine, join));
        items = items.get(THREADS * N..).unwrap_or_default();
    });
    total
}

/// The total of each item of the first tile. Past the end, it is the empty one.
#[inline(always)]
pub(super) fn load_totals<F: Fold, T: Pod, const N: usize>(
    block: Block<THREADS>,
    fold: F,
    items: &[impl Get<T>],
    of: impl Fn(T) -> F::Total,
) -> [F::Total; N] {
    let loaded: [T; N] = block.load(items, Zeroable::zeroed());
    let count = block.count::<N>(items.len());
    core::array::from_fn(|nth| if (nth as u32) < count { of(loaded[nth]) } else { fold.empty() })
}
