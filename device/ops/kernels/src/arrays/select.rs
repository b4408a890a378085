//! Selecting by a range, and by flags.

use bytemuck::{Pod, Zeroable};
use tidegate_device::Order;
use tidegate_device::prelude::*;
use tidegate_ops_device::arrays::shares::THREADS;
use tidegate_ops_device::arrays::sort::Bits;
use tidegate_ops_device::arrays::{self, Predicate};

use super::Of;

/// Keeps the items whose keys in `order` are from `first` to `last`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the summary says")]
pub struct Within {
    pub order: Order,
    pub first: u64,
    pub last: u64,
}

impl<T: Bits> Predicate for Of<Within, T> {
    type Item = T;

    #[inline(always)]
    fn holds(self, item: T) -> bool {
        let [first, key, last] = [self.0.first, self.0.order.key(item), self.0.last].map(T::truncate);
        (first <= key) & (key <= last)
    }
}

tidegate_ops_device::select_kernel!(Of<Within, u8>, Of<Within, u16>, Of<Within, u32>, Of<Within, u64>);

/// Keeps the items whose flags are not zero.
#[kernel(
    max_threads = THREADS,
    min_blocks = arrays::shares::min_blocks(size_of::<T>()),
    unroll,
    instances(<u8>, <u16>, <u32>, <u64>)
)]
pub fn select_flagged<T: Pod>(
    flags: &[u8],
    items: &[T],
    tree: &[Atomic<u64>],
    kept: &[Cell<T>],
    rest: &[Cell<T>],
    count: &Cell<u64>,
) {
    arrays::select::select_flagged(flags, items, tree, kept, rest, count);
}
