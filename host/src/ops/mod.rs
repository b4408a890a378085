//! Work that streams do: copies, users' kernels, and tidegate's own kernels.

mod builtins;
mod copy;
mod csr;
mod delay;
mod download;
mod download_async;
mod fill;
mod gather;
mod kernel;
mod past_cache;
mod sequence;
mod staging;

pub use builtins::Builtins;
pub use csr::{CsrGraph, DeviceGraph};
pub use delay::Stall;
pub use kernel::{
    Argument, Arguments, Bool, In, InPages, InPtr, Kernel, Kernels, Module, Out, OutPages, OutPtr, Pages, PagesPtr,
    Parameter, ReadPages, Signature,
};
pub use sequence::{Mismatches, Scalar, Verification};
