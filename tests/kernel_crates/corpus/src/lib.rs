//! Kernels of the usual kinds. Each is correct as `kernel::<false>`, and has one planted bug as `kernel::<true>`.
//!
//! The twins that spin for ever, or that miss a barrier's or a warp's threads, must never run on a GPU.

pub mod blocks;
pub mod grids;
pub mod others;
pub mod reductions;
pub mod scans;

/// The threads in a block, unless a kernel says otherwise.
pub const THREADS: usize = 128;
