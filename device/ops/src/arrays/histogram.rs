//! Counting items by bins. Each block counts its share in shared memory, and then adds that to the whole.

use tidegate_device::atomic::BlockScope;
use tidegate_device::prelude::*;

use super::shares::{MOST_BLOCKS, Shares, THREADS};

/// How many loads a thread has under way at once.
const LOADS: usize = 8;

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

/// One for each block that counts. Even the shortest take a few turns of loads, since each adds all its bins to the whole.
pub fn shares(rows: usize, row_len: usize) -> Shares {
    Shares::of_many_tiles(row_len, 4 * LOADS * THREADS, MOST_BLOCKS / rows.max(1))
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

/// Some thread of the block calls `take` with each item.
#[inline(always)]
fn for_each<T: Pod>(block: Block<THREADS>, mut items: &[T], take: impl Fn(T)) {
    while !items.is_empty() {
        let (mine, count) =
            (block.load_striped::<T, LOADS>(items, T::zeroed()), block.count_striped::<LOADS>(items.len()));
        for nth in 0..LOADS {
            if (nth as u32) < count {
                take(mine[nth]);
            }
        }
        items = items.get(THREADS * LOADS..).unwrap_or_default();
    }
}
