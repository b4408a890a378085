//! The race checker's memory on a long run. The test has a process to itself, whose heap it counts.

pub mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use support::with_deadline;
use tidegate::Device;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Ordering::SeqCst);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Ordering::SeqCst);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn memory_stays_bounded_while_streams_buffers_and_ranges_come_and_go() {
    const ROUNDS: usize = 5000;
    with_deadline(|| {
        let device = Device::simulated()?;
        let main = device.stream()?;
        let (weights, mut log) = (main.upload(&[1u32])?, main.alloc::<u32>(2 * ROUNDS)?);
        let mut heap_after = |rounds: std::ops::Range<usize>| {
            for round in rounds {
                let passing = device.stream()?;
                let copy = passing.alloc_copy(&weights)?;
                main.copy(&copy, &mut log.view_mut(round..=round)?)?;
                main.synchronize()?;
            }
            device.synchronize().map(|()| HEAP_BYTES.load(Ordering::SeqCst))
        };
        let (warm, later) = (heap_after(0..ROUNDS)?, heap_after(ROUNDS..2 * ROUNDS)?);
        // Keeping anything for each round would take more than a word.
        assert!(later < warm + 8 * ROUNDS, "the heap grew from {warm} to {later} bytes");
        Ok(())
    });
}
