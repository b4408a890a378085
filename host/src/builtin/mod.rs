//! tidegate's own kernels, and the calls that launch them.

mod csr;
mod delay;
mod fill;
mod gather;
mod sequence;
pub mod table;

pub use csr::{CsrGraph, DeviceGraph};
pub use delay::Stall;
pub use sequence::{Mismatches, Scalar, Verification};
pub use table::Builtins;
