//! Makes a `#[kernel]` one of candle's custom operations. On a GPU it runs on candle's own stream and memory, with no copy. On the CPU it
//! runs on [`tidegate`]'s simulated device, so `cargo test` finds its races.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use tidegate::{Kernels, LaunchConfig};
//! use tidegate_candle::Operation;
//! use tidegate_device::prelude::*;
//!
//! #[kernel]
//! fn cube(x: &[f32], y: PerThread<f32>) {
//!     y.for_each(|(i, y)| *y = x[i] * x[i] * x[i]);
//! }
//!
//! // For a GPU, pass `tidegate::include_kernels!()`.
//! let cube = Operation::new("cube", Kernels::SIMULATED_ONLY, |module| module.get(cube), |call, kernel| {
//!     let (x, mut y) = (call.input::<f32>(0)?, call.output::<f32>(call.shape(0))?);
//!     call.stream().launch(kernel, LaunchConfig::for_elements(x.len()), (&x, &mut y))
//! });
//!
//! let x = Tensor::new(&[1f32, 2.0, 3.0], &Device::Cpu)?;
//! assert_eq!(x.apply_op1(cube)?.to_vec1::<f32>()?, [1.0, 8.0, 27.0]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The `cuda` feature adds GPUs, here and in candle.

mod call;
#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod operation;

pub use call::Call;
pub use operation::Operation;
