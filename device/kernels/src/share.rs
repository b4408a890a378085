//! Shares items out among a launch's threads. Neighbouring threads take neighbouring items, so that a warp's accesses
//! coalesce.

use tidegate_device::prelude::*;

/// Visits this thread's share of `count` items.
#[inline(always)]
pub fn for_share_of(count: usize, mut visit: impl FnMut(usize)) {
    let (mut item, stride) = (thread::global_index(), thread::global_count());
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
