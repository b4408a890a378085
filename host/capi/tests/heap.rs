//! Counts heap allocations, which needs a global allocator and so a test program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::Mutex;

use tidegate_capi::{Status, tidegate_alloc, tidegate_free};

const SIZES: [usize; 4] = [300, 4096, 1 << 20, 5 << 20];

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
    // Threads that contend would move to new arenas, which allocates.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    (0..10).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| round());
    ALLOCATIONS.get() - before
}

#[test]
fn a_warm_loop_makes_no_heap_allocation() {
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

#[test]
#[cfg(target_os = "linux")]
fn a_warm_loop_of_tensors_makes_no_heap_allocation() {
    // As in `adapter.h`.
    #[repr(C)]
    struct Stream(*mut c_void, c_int, bool);
    #[repr(C)]
    struct Object(usize, usize);
    type Usage = [usize; 5];
    unsafe extern "C" {
        fn tidegate_torch_allocate(_: usize, _: Stream, _: Object, _: extern "C" fn(), _: &mut Usage) -> Status;
        fn tidegate_torch_free(_: usize, _: Object, _: &mut Usage) -> Status;
    }
    extern "C" fn reclaim() {}

    // SAFETY: the signatures are those of the library, null is the default stream, and zeros are no object.
    let of_tensors = allocations_in(|| unsafe {
        let mut usage = Usage::default();
        let blocks = SIZES.map(|size| {
            let stream = Stream(null_mut(), 0, true);
            assert_eq!(tidegate_torch_allocate(size, stream, Object(0, 0), reclaim, &mut usage), Status::Ok);
            usage[0]
        });
        for block in blocks {
            assert_eq!(tidegate_torch_free(block, Object(0, 0), &mut usage), Status::Ok);
        }
    });
    assert_eq!(of_tensors, 0);
}
