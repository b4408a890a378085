//! tidegate's allocator behind a C interface, which `include/tidegate.h` declares.
//!
//! There are two sets of entries over one allocator. Those that return a [`Status`] are for any
//! caller. The others have the signatures of PyTorch's hooks, which leave no room for a status, so
//! they throw a C++ exception. No Rust panic leaves either.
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

// Imports run one way: each module uses only those above it.

mod failure;
mod table;
mod throw;

mod devices;

mod blocks;

mod checked;
mod hooks;
#[cfg(target_os = "linux")]
mod torch;

pub use checked::{
    Stats, TIDEGATE_NO_LIMIT, tidegate_alloc_checked, tidegate_free_checked, tidegate_get_stats, tidegate_is_simulated,
    tidegate_last_error, tidegate_record_stream_checked, tidegate_reset_peaks, tidegate_set_headroom,
    tidegate_set_memory_limit, tidegate_set_memory_limit_all, tidegate_trim, tidegate_vouch_for_stream,
    tidegate_withdraw_stream,
};
pub use failure::Status;
pub use hooks::{
    tidegate_alloc, tidegate_empty_cache, tidegate_free, tidegate_record_stream, tidegate_set_memory_fraction,
};
