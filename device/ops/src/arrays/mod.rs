//! Reductions, scans, selections, histograms and sorts of whole arrays, over [`Block`](tidegate_device::Block).
//!
//! To run one with Rust of your own, implement a trait and make it an instance in your kernel crate:
//!
//! | Implement | Make instances with | Which defines the kernels |
//! |---|---|---|
//! | [`Operation`] or [`Fold`] | [`fold_kernels!`](crate::fold_kernels) | `reduce`, `scan` and `scan_segments` |
//! | [`Predicate`] | [`select_kernel!`](crate::select_kernel) | `select` |
//! | [`Binning`] | [`histogram_kernel!`](crate::histogram_kernel) | `histogram` |
//!
//! ```
//! use bytemuck::{Pod, Zeroable};
//! use tidegate_ops_device::arrays::Operation;
//!
//! #[derive(Clone, Copy, Pod, Zeroable)]
//! #[repr(C)]
//! pub struct Product;
//!
//! impl Operation for Product {
//!     type Item = f32;
//!
//!     fn identity(self) -> f32 {
//!         1.0
//!     }
//!
//!     fn combine(self, earlier: f32, later: f32) -> f32 {
//!         earlier * later
//!     }
//! }
//!
//! tidegate_ops_device::fold_kernels!(Product);
//! ```

#![expect(clippy::needless_range_loop, reason = "an array stays in registers only if its loops are this plain")]

mod fold;
mod instances;
mod published;

// These are for the macros' kernels and for `tidegate-ops`, which pins this crate's exact version.
#[doc(hidden)]
pub mod histogram;
#[doc(hidden)]
pub mod look_back;
#[doc(hidden)]
pub mod reduce;
#[doc(hidden)]
pub mod scan;
#[doc(hidden)]
pub mod select;
#[doc(hidden)]
pub mod shares;
#[doc(hidden)]
pub mod sort;
#[doc(hidden)]
pub mod top_k;

pub use fold::{Fold, Operation};
pub use histogram::Binning;
pub use select::Predicate;
#[doc(hidden)]
pub use tidegate_device as device;
