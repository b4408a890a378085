//! Which thread this is, and waiting for the others.
//!
//! A launch is a grid of blocks, and a block is up to 1,024 threads. Both have three dimensions. The names are
//! rust-cuda's, but for [`global_index`], [`global_count`], [`index_in_block`] and [`sync_grid`].

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use glam::{UVec2, UVec3};

use crate::atomic::{Atomic, Scope, fence};
use crate::backend;

macro_rules! registers {
    ($($name:ident: $doc:literal;)*) => {$(
        #[doc = concat!($doc, ".")]
        #[inline(always)]
        pub fn $name() -> UVec3 {
            UVec3::from_array(backend::$name())
        }

        registers!(@axes $name, $doc, x y z);
    )*};
    (@axes $name:ident, $doc:literal, $($axis:ident)*) => {pastey::paste! {$(
        #[doc = concat!($doc, ", along ", stringify!($axis), ".")]
        #[inline(always)]
        pub fn [<$name _ $axis>]() -> u32 {
            $name().$axis
        }
    )*}};
}

registers! {
    thread_idx: "This thread's position in its block";
    block_idx: "This block's position in the grid";
    block_dim: "The threads in a block";
    grid_dim: "The blocks in the grid";
}

/// This thread's number within its block, with x varying fastest. Each 32 in this order are a warp.
#[inline(always)]
pub fn index_in_block() -> usize {
    let (thread, block) = (thread_idx(), block_dim());
    ((thread.z * block.y + thread.y) * block.x + thread.x) as usize
}

/// This thread's number among all those of the launch, in any shape and at any size. The threads are counted as one
/// box, row by row, with x varying fastest.
#[inline(always)]
pub fn global_index() -> usize {
    let along = |axis: usize| block_idx()[axis] as usize * block_dim()[axis] as usize + thread_idx()[axis] as usize;
    (along(2) * threads_along(1) + along(1)) * threads_along(0) + along(0)
}

/// How many threads the launch has. `tidegate` launches fewer than 2⁶³.
#[inline(always)]
pub fn global_count() -> usize {
    threads_along(2) * threads_along(1) * threads_along(0)
}

#[inline(always)]
fn threads_along(axis: usize) -> usize {
    grid_dim()[axis] as usize * block_dim()[axis] as usize
}

/// This thread's number in the launch, counted block by block. It wraps at 2³².
#[inline(always)]
pub fn index() -> u32 {
    let (block, grid) = (block_idx(), grid_dim());
    let number = (block.z * grid.y + block.y).wrapping_mul(grid.x).wrapping_add(block.x);
    number.wrapping_mul(block_dim().element_product()).wrapping_add(index_in_block() as u32)
}

/// This thread's position in the launch along x. It wraps at 2³².
#[inline(always)]
pub fn index_1d() -> u32 {
    index_3d().x
}

/// This thread's position in the launch along x and y.
#[inline(always)]
pub fn index_2d() -> UVec2 {
    index_3d().truncate()
}

/// This thread's position in the launch along x, y and z.
#[inline(always)]
pub fn index_3d() -> UVec3 {
    block_idx().wrapping_mul(block_dim()).wrapping_add(thread_idx())
}

/// Whether this is the first thread of the first block.
#[inline(always)]
pub fn first() -> bool {
    (block_idx() | thread_idx()) == UVec3::ZERO
}

/// How many lanes a warp has: 32.
#[inline(always)]
pub fn warp_size() -> u32 {
    32
}

/// A barrier: waits for every thread of the block, and orders their accesses before it with those after it.
///
/// All must reach this same call. Otherwise a GPU may hang or go on with wrong values, and the simulated device
/// reports it.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads() {
    backend::barrier();
}

/// As [`sync_threads`], and returns how many of the threads gave a `predicate` that is not zero.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_count(predicate: u32) -> u32 {
    backend::counting_barrier(predicate != 0)
}

/// As [`sync_threads`], and returns 1 if no thread's `predicate` is zero, or else 0.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_and(predicate: u32) -> u32 {
    (backend::counting_barrier(predicate == 0) == 0).into()
}

/// As [`sync_threads`], and returns 0 if every thread's `predicate` is zero, or else 1.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_or(predicate: u32) -> u32 {
    (sync_threads_count(predicate) != 0).into()
}

/// A barrier across the grid: waits for every thread of the launch, and orders their accesses before it with those after it.
/// It does not order the copy engine's loads and stores of tiles.
///
/// Every launch of a kernel that has this call must be `LaunchConfig::cooperative`, which makes all its blocks resident at once.
/// Any other is refused. The simulated device may have no PTX to learn that from, and then the call panics.
///
/// All of a block's threads must reach this same call, as for [`sync_threads`], and every block must make as many calls.
/// Otherwise a GPU may hang, and the simulated device reports it.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn reverse(x: &[Cell<u32>]) {
///     let i = thread::global_index();
///     let opposite = x[x.len() - 1 - i].get();
///     thread::sync_grid();
///     x[i].set(opposite);
/// }
/// ```
#[inline(always)]
#[track_caller]
pub fn sync_grid() {
    // The blocks' shares add up to the word's top bit. So the last to arrive flips that, and leaves the other bits as the
    // next barrier needs them. The driver's word outlasts the launch, and CUDA's `grid.sync()` leaves it the same way.
    const TOP_BIT: u32 = 1 << 31;
    let Some(word) = backend::grid_barrier() else {
        // A destructor that runs after a bug must neither wait nor panic.
        #[cfg(not(target_arch = "nvptx64"))]
        if std::thread::panicking() {
            return;
        }
        panic!("`sync_grid` needs every block to be resident; launch the kernel with `LaunchConfig::cooperative`");
    };
    // SAFETY: the word is aligned and writable for the whole launch, and is only ever used atomically.
    let arrivals = unsafe { Atomic::<u32>::from_ptr(word) };
    sync_threads(); // The first thread now speaks for its block.
    if thread_idx() == UVec3::ZERO {
        let share = if block_idx() == UVec3::ZERO { TOP_BIT - (grid_dim().element_product() - 1) } else { 1 };
        fence(Release, Scope::Device);
        let before = arrivals.fetch_add(share, Relaxed);
        while (arrivals.load(Relaxed) ^ before) & TOP_BIT == 0 {}
        fence(Acquire, Scope::Device);
    }
    sync_threads(); // The rest learn what it has.
}

/// A sequentially consistent [`fence`] among the threads of the launch. It waits for none of them.
#[inline(always)]
pub fn grid_fence() {
    device_fence();
}

/// A sequentially consistent [`fence`] among the threads of this GPU.
#[inline(always)]
pub fn device_fence() {
    fence(SeqCst, Scope::Device);
}

/// A sequentially consistent [`fence`] among the threads of every GPU, and the host.
#[inline(always)]
pub fn system_fence() {
    fence(SeqCst, Scope::System);
}

/// Suspends this thread for up to twice `nanos`, and for a millisecond at most.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn nanosleep(nanos: u32) {
    backend::nanosleep(nanos);
}
