//! What the threads of a block do together: reduce, scan, sort, and load and store a tile. Start at [`Block`].

// Each function that has shared memory waits for the threads that could have read it before it writes there, and for none
// after it has read. So whatever used that memory last, two in a row cannot race.

#![expect(clippy::needless_range_loop, reason = "an array stays in registers only if its loops are this plain")]

mod scan;
mod shared_tile;
mod sort;
mod tile;

pub use scan::Scan;
pub use sort::Sorted;
pub use tile::Get;

use crate::thread;

/// This thread's block, which has `THREADS` threads in whole warps.
///
/// Every thread of the block must make the same calls, as with [`sync_threads`](thread::sync_threads). The methods have their own
/// shared memory and barriers, so any can follow any other. They promise no order among the caller's own accesses.
///
/// A *tile* is `N` items for each thread. Thread 0 has the first `N`, thread 1 the next, and so on, except where a method says that
/// they are [striped](Self::striped).
///
/// ```
/// use tidegate_device::prelude::*;
///
/// /// Sorts each 1,024 numbers, and gives their running sums.
/// #[kernel(max_threads = 256)]
/// pub fn sorted_sums(x: &[u32], sums: &[Cell<u32>]) {
///     let (block, first) = (Block::<256>::get(), thread::block_idx_x() as usize * 1024);
///     let sorted: [u32; 4] = block.sort(block.load(&x[first..], u32::MAX));
///     let mine = sorted.into_iter().fold(0, u32::wrapping_add);
///     let mut sum = block.exclusive_scan(mine, 0, u32::wrapping_add).before;
///     block.store(sorted.map(|x| { sum = sum.wrapping_add(x); sum }), &sums[first..]);
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Block<const THREADS: usize> {
    me: u32,
}

impl<const THREADS: usize> Block<THREADS> {
    const WARPS: usize = THREADS / 32;

    /// The block, in any shape. It panics unless that has `THREADS` threads.
    #[inline(always)]
    #[track_caller]
    pub fn get() -> Self {
        Self::new(thread::block_dim().element_product(), thread::index_in_block() as u32)
    }

    /// As [`get`](Self::get), for a block that lies along x alone. It asks nothing of y and z, which makes for less code.
    #[inline(always)]
    #[track_caller]
    pub fn along_x() -> Self {
        Self::new(thread::block_dim_x(), thread::thread_idx_x())
    }

    #[inline(always)]
    #[track_caller]
    fn new(threads: u32, me: u32) -> Self {
        const { assert!(THREADS.is_multiple_of(32) && matches!(THREADS, 32..=1024), "a `Block` is 1 to 32 whole warps") };
        assert!(threads as usize == THREADS, "the launch's blocks are not of this `Block`'s size");
        Self { me }
    }

    /// This thread's number within it.
    #[inline(always)]
    pub fn thread(self) -> usize {
        self.me() as usize
    }

    /// The number of this thread's warp within it.
    #[inline(always)]
    pub fn warp(self) -> usize {
        (self.me() / 32) as usize
    }

    #[inline(always)]
    fn lane(self) -> usize {
        (self.me() % 32) as usize
    }

    /// What is computed from this stays in 32 bits, which take half the instructions of a `usize`.
    #[inline(always)]
    fn me(self) -> u32 {
        // SAFETY: a thread's number is less than its block's size, which `new` has checked.
        unsafe { core::hint::assert_unchecked(self.me < THREADS as u32) };
        self.me
    }
}

/// Takes `N` steps. LLVM would not unroll a loop of such long ones, and so would move the arrays that they index to the stack.
#[doc(hidden)]
#[inline(always)]
pub fn unrolled<const N: usize>(mut step: impl FnMut(usize)) {
    macro_rules! steps {
        ($($nth:literal)*) => {$(
            if const { $nth < N } {
                step($nth);
            }
        )*};
    }
    steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39);
    (40..N).for_each(step);
}
