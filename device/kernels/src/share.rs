//! Shares items out among the threads of a launch along x, of which there are under 2³². Neighbouring threads take neighbouring items, so that a warp's accesses
//! coalesce.

use tidegate_device::prelude::*;

/// Visits this thread's share of `count` items.
#[inline(always)]
pub fn for_share_of(count: usize, mut visit: impl FnMut(usize)) {
    let (mut item, stride) = (thread::index_1d() as usize, (thread::grid_dim_x() * thread::block_dim_x()) as usize);
    while item < count {
        visit(item);
        item += stride;
    }
}

/// Visits this thread's share of the elements that `split_wide` leaves at the two ends, with their indices.
#[inline(always)]
pub fn for_share_of_ends<T>(all: &[T], head: &[T], tail: &[T], mut visit: impl FnMut(usize, &T)) {
    for_share_of(head.len(), |index| visit(index, &head[index]));
    for_share_of(tail.len(), |index| visit(all.len() - tail.len() + index, &tail[index]));
}

/// As `Lanes::present`, which asks about y and z, and so would give a kernel a second copy for the driver to compile.
#[inline(always)]
pub fn my_warp() -> Lanes {
    Lanes::from_mask(u32::MAX >> 32u32.saturating_sub(thread::block_dim_x() - thread::thread_idx_x() / 32 * 32))
}
