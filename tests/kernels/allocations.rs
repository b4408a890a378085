//! Counts each thread's heap allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tidegate::Result;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: the system's allocator does all the work, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(start, layout) }
    }
}

/// How many this thread makes in 100 rounds, after one to warm up.
pub fn in_warm_rounds(mut round: impl FnMut() -> Result<()>) -> Result<usize> {
    round()?;
    let before = ALLOCATIONS.get();
    assert!(before > 0, "allocations are not being counted");
    (0..100).try_for_each(|_| round()).map(|()| ALLOCATIONS.get() - before)
}
