//! The kernels of the tutorial, in a file for each chapter that adds some.

mod first_kernel;
mod gpu;
mod products;
mod shared_memory;

pub use first_kernel::*;
pub use gpu::*;
pub use products::*;
pub use shared_memory::*;
