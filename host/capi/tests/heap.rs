//! Counts heap allocations, which needs a global allocator and so a test program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::ptr::null_mut;

use tidegate_capi::{tidegate_alloc, tidegate_free};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator, unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

/// The heap allocations in a thousand rounds, after a few that warm up.
fn allocations_in(mut round: impl FnMut()) -> usize {
    (0..10).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| round());
    ALLOCATIONS.get() - before
}

#[test]
fn a_warm_loop_makes_no_heap_allocation() {
    const SIZES: [usize; 4] = [300, 4096, 1 << 20, 5 << 20];
    assert_eq!(allocations_in(|| drop(black_box(Box::new(0)))), 1000);

    let of_blocks = allocations_in(|| {
        // SAFETY: null is the default stream.
        let blocks = SIZES.map(|size| unsafe { tidegate_alloc(size, 0, null_mut()) });
        for (block, size) in blocks.into_iter().zip(SIZES) {
            assert!(!block.is_null());
            tidegate_free(block, size, 0, null_mut());
        }
    });
    assert_eq!(of_blocks, 0);
}
