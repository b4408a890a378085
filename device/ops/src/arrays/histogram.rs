//! Counting items by bins. Each block counts its share in shared memory, and then adds that to the whole.

use tidegate_device::atomic::BlockScope;
use tidegate_device::prelude::*;

use super::select::Tile;
use super::shares::{Shares, THREADS, for_first, with_items_per_thread};

/// More bins than this are counted in device memory.
const SHARED_BINS: usize = 4096;

/// Says which bin an item is counted in. Its value is passed to the kernel, so it can have fields.
///
/// ```
/// use bytemuck::{Pod, Zeroable};
/// use tidegate_ops_device::arrays::Binning;
///
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[repr(C)]
/// pub struct PowersOfTwo;
///
/// impl Binning for PowersOfTwo {
///     type Item = u64;
///
///     fn bin(self, item: u64) -> Option<usize> {
///         Some(item.checked_ilog2()? as usize)
///     }
/// }
///
/// tidegate_ops_device::histogram_kernel!(PowersOfTwo);
/// ```
pub trait Binning: Pod + Send {
    /// What is counted.
    type Item: Pod + Send;

    /// The item's bin. With none, or one past the last, it is not counted.
    fn bin(self, item: Self::Item) -> Option<usize>;
}

/// Adds to `counts`.
#[inline(always)]
pub fn histogram<B: Binning>(binning: B, shares: Shares, items: &[B::Item], counts: &[Atomic<u64>]) {
    let (block, items) = (Block::along_x(), &items[shares.mine().items]);
    let bin_of = |item| binning.bin(item).filter(|&bin| bin < counts.len());
    if let Some(own) = shared![u32; SHARED_BINS].get(..counts.len()) {
        count_in_block(block, items, own, counts, |item, count| bin_of(item).into_iter().for_each(count));
    } else {
        for_each(block, items, |item| _ = bin_of(item).map(|bin| counts[bin].fetch_add(1, Ordering::Relaxed)));
    }
}

/// Adds to `counts`, by way of as many `own` ones. `bins` calls its second argument with each bin that an item is in.
#[inline(always)]
pub(super) fn count_in_block<T: Pod>(
    block: Block<THREADS>,
    items: &[T],
    own: &[Cell<u32>],
    counts: &[Atomic<u64>],
    bins: impl Fn(T, &dyn Fn(usize)),
) {
    let mine = || (block.thread()..own.len()).step_by(THREADS);
    mine().for_each(|bin| own[bin].set(0));
    thread::sync_threads();
    for_each(block, items, |item| {
        bins(item, &|bin| _ = own[bin].atomic().scoped::<BlockScope>().fetch_add(1, Ordering::Relaxed))
    });
    thread::sync_threads();
    for (bin, count) in mine().map(|bin| (bin, own[bin].get())).filter(|&(_, count)| count > 0) {
        counts[bin].fetch_add(count.into(), Ordering::Relaxed);
    }
}

/// Some thread of the block calls `take` with each item. Each has many loads under way at once.
#[inline(always)]
fn for_each<T: Pod>(block: Block<THREADS>, mut items: &[T], take: impl Fn(T)) {
    with_items_per_thread!(size_of::<T>(), N => while !items.is_empty() {
        let tile = Tile::<T, N>::load(block, items);
        for_first::<N>(tile.count, |nth| take(tile.items[nth]));
        items = items.get(THREADS * N..).unwrap_or_default();
    });
}
