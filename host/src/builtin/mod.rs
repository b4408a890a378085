//! tidegate's own kernels, and the calls that launch them.
//!
//! The kernels are in `device/kernels`, an ordinary kernel crate. Their PTX is shipped as `host/kernels.ptx`, so that users
//! need no `rust-src`. `table` binds them when a device is opened, and `methods` has every call that launches one.

mod clock;
mod csr;
mod methods;
mod scalar;
mod selection;
mod stall;
pub mod table;
mod verification;

pub use csr::{CsrGraph, DeviceGraph};
pub use scalar::Scalar;
pub use stall::Stall;
pub use table::Builtins;
pub use verification::{Mismatches, Verification};
