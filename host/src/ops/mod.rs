//! Work that streams do: copies, users' kernels, and tidegate's own kernels.

mod builtins;
mod copy;
mod delay;
mod fill;
mod graph;
mod kernel;
mod past_cache;
mod sequence;

pub use builtins::Builtins;
pub use delay::Stall;
pub use graph::{CsrGraph, DeviceGraph};
pub use kernel::{
    Argument, Arguments, Bool, In, InPtr, Kernel, Kernels, Module, Out, OutPages, OutPtr, Pages, Parameter, Signature,
};
pub use sequence::{Mismatches, Scalar, Verification};
