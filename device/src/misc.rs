//! Clocks, and signals to debuggers and profilers.
//!
//! In a simulated launch, time starts at zero, and passes only while every thread that can run is spinning. After a
//! million steps with no progress it passes ever faster, so a kernel that waits for a while ends quickly, and the same way each time.

use crate::backend;

/// This multiprocessor's cycle counter. On the host, a cycle is a nanosecond.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn clock() -> u64 {
    backend::clock()
}

/// Nanoseconds on a clock that the whole device shares.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn global_timer() -> u64 {
    backend::global_timer()
}

/// Stops in a GPU debugger. The simulated device goes on.
#[inline(always)]
pub fn breakpoint() {
    backend::breakpoint();
}

/// Raises one of the profiler's eight event counters.
#[inline(always)]
#[track_caller]
pub fn profiler_counter(counter: u32) {
    assert!(counter < 8, "the profiler's counters are 0 to 7");
    backend::profiler_event(counter);
}
