//! Intrinsics for a kernel that has no [`#[kernel]`](crate::kernel): a plain function, with an entry written by
//! hand and a simulated body that passes it to `simulate`.
//!
//! Inside `simulate`, threads run one after another and a warp is one thread wide. A `#[kernel]` has neither limit.

use crate::backend;
pub use crate::misc::{clock, global_timer};
use crate::operations::Shuffle;
pub use crate::shared::dynamic_shared_mem;
pub use crate::thread::{
    block_dim_x, block_dim_y, block_dim_z, block_idx_x, block_idx_y, block_idx_z, grid_dim_x, grid_dim_y, grid_dim_z,
    nanosleep, thread_idx_x, thread_idx_y, thread_idx_z,
};

/// How many threads run in step as one warp: 32 on a GPU, and 1 on the host.
pub const WARP_SIZE: u32 = if cfg!(target_arch = "nvptx64") { 32 } else { 1 };

/// This thread's position among all the threads of a one-dimensional launch.
#[inline(always)]
pub fn index_1d() -> usize {
    block_idx_x() as usize * block_dim_x() as usize + thread_idx_x() as usize
}

/// How many threads a one-dimensional launch has.
#[inline(always)]
pub fn thread_count_1d() -> usize {
    grid_dim_x() as usize * block_dim_x() as usize
}

/// The `value` of the lane whose number is this lane's XOR `mask`.
///
/// # Safety
/// Every thread of the warp must make this call together.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub unsafe fn warp_shuffle_xor(value: u32, mask: u32) -> u32 {
    if mask == 0 { value } else { backend::shuffle(Shuffle::Xor, u32::MAX, value, mask, 32) }
}

/// Waits for every thread of the block, and orders their memory accesses. It panics inside `simulate`.
///
/// # Safety
/// Every thread of the block must reach this same call.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub unsafe fn sync_threads() {
    crate::thread::sync_threads();
}

/// Ends the launch with a device fault. This is what a kernel crate's own panic handler calls.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn trap() -> ! {
    backend::trap()
}

/// Calls `kernel` once for each thread of a launch of `grid` blocks of `block` threads, in order.
///
/// ```
/// use tidegate_device::arch;
///
/// let mut seen = Vec::new();
/// arch::simulate([2, 1, 1], [3, 1, 1], || seen.push(arch::index_1d()));
/// assert_eq!(seen, [0, 1, 2, 3, 4, 5]);
/// ```
#[cfg(not(target_arch = "nvptx64"))]
pub fn simulate(grid: [u32; 3], block: [u32; 3], kernel: impl FnMut()) {
    backend::one_after_another(grid, block, kernel);
}
