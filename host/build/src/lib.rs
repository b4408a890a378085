//! Compiles a crate of Rust kernels to PTX, from a build script and on stable Rust.
//!
//! ```no_run
//! fn main() -> tidegate_build::Result<()> {
//!     tidegate_build::compile("kernels")
//! }
//! ```
//!
//! The program then loads the result with `device.load_kernels(tidegate::include_kernels!())`. [`Builder`] has the
//! options. Compiling needs the source of Rust's core library: `rustup component add rust-src`.
//!
//! Renamed to `cuda_builder`, this crate also runs build scripts that were written for rust-cuda; see [`CudaBuilder`].

// `builder` decides what to compile, and `job` lists the steps from a crate to its PTX.

mod arch;
mod builder;
mod cargo;
mod code;
mod environment;
mod error;
mod features;
mod ir;
mod job;
mod llvm;
mod old_header;
mod ptx;
mod ptxas;
mod rust_cuda;

pub use arch::NvvmArch;
pub use builder::Builder;
pub use error::{Error, Result};
pub use rust_cuda::{CudaBuilder, CudaBuilderError, DebugInfo, EmitOption};

/// Compiles the kernel crate in `folder`, which is relative to this package's, with the options of [`Builder::new`].
pub fn compile(folder: impl AsRef<std::path::Path>) -> Result<()> {
    Builder::new(folder).compile()
}
