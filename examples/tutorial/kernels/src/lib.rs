//! The kernels of the tutorial, in a file for each chapter that adds some.

mod first_kernel;
mod gpu;
mod shared_memory;

pub use first_kernel::*;
pub use gpu::*;
pub use shared_memory::*;
