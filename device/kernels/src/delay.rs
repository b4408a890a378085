//! Kernels that only take time. Each has a bound, so that none can hang the card.

use tidegate_device::atomic::SystemScope;
use tidegate_device::misc::{clock, global_timer};
use tidegate_device::prelude::*;

/// How long a spinning thread rests between two looks.
const REST_NANOS: u32 = 256;

/// Runs for `cycles` of the multiprocessor's clock.
#[kernel]
pub fn sleep_cycles(cycles: u64) {
    let start = clock();
    while clock().wrapping_sub(start) < cycles {}
}

/// Runs for `nanos` nanoseconds.
#[kernel]
pub fn sleep_nanos(nanos: u64) {
    spin_until(nanos, || false);
}

/// Runs until the host sets `released`, or for `bound_nanos` at most.
#[kernel]
pub fn stall(released: &Atomic<u32, SystemScope>, bound_nanos: u64) {
    // Relaxed: the word hands nothing over.
    spin_until(bound_nanos, || released.load(Ordering::Relaxed) != 0);
}

#[inline(always)]
pub(crate) fn spin_until(bound_nanos: u64, done: impl Fn() -> bool) {
    let start = global_timer();
    while global_timer().wrapping_sub(start) < bound_nanos && !done() {
        thread::nanosleep(REST_NANOS);
    }
}
