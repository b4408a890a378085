//! Which thread this is, and waiting for the others.
//!
//! A launch is a grid of blocks, and a block is up to 1,024 threads. Both have three dimensions. The names are
//! rust-cuda's, but for [`global_index`], [`global_count`] and [`index_in_block`].

use core::sync::atomic::Ordering::SeqCst;

use glam::{UVec2, UVec3};

use crate::atomic::{Scope, fence};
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
