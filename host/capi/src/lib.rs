//! tidegate's allocator behind a C interface, and the PyTorch plug-in.
//!
//! ```
//! use std::ptr::null_mut;
//! use tidegate_capi::{Status, tidegate_alloc_checked, tidegate_free_checked};
//!
//! let mut block = null_mut();
//! // SAFETY: `block` is writable, and null is the default stream, which always lives.
//! assert_eq!(unsafe { tidegate_alloc_checked(&mut block, 4096, 0, null_mut()) }, Status::Ok);
//! assert_eq!(tidegate_free_checked(block, 4096), Status::Ok);
//! assert_eq!(tidegate_free_checked(block, 4096), Status::UnknownPointer);
//! ```
//!
//! The functions that return a [`Status`] are for any caller. The others are the same operations with the signatures of
//! PyTorch's hooks, which leave no room for a status, so they throw a C++ exception. No Rust panic leaves either kind.
//! `include/tidegate.h` is generated from them and their comments, by `cargo run -p tidegate-headers`.
//!
//! The private module `torch` serves the Python package's adapter. All three kinds of caller share one cache, and the one
//! table of live blocks in `blocks`.

// Imports run one way: each module uses only those above it.

mod failure;
mod table;
mod tensor;

mod devices;

mod blocks;

mod checked;
mod hooks;
#[cfg(target_os = "linux")]
mod torch;

pub use checked::*;
pub use failure::{Status, tidegate_last_error};
pub use hooks::*;
