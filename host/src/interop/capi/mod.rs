//! What `tidegate-capi` and `tidegate-python` need beyond the API, as `tidegate::__private`. They pin this one's exact version, and
//! any release may change all of it.

mod allocation;
mod device;
mod group;
mod python;
mod work;

pub use self::allocation::{RawAllocation, Reuse, adopt_addresses, buffer_at, reservation_of};
pub use self::device::*;
pub use self::group::{GroupAllocation, record_stream_for_group};
pub use self::python::{check_health, keep_if_captured, stream_by_handle};
pub use self::work::{QueuedWork, StreamSet};
pub use crate::allocator::{FreeRuns, Observer, SizeClass};
pub use crate::driver::{Extent, GRANULE, Process};
pub use crate::error::panic_message;
pub use crate::kernel::{DynamicArgument, DynamicKernel, Strided};
#[cfg(target_os = "linux")]
pub use crate::link::{ImportedPages, PageServer, PagesHandle};
#[cfg(not(loom))]
pub use crate::primitives::{QuickGuard, QuickMutex};
pub use crate::timeline::ForeignCapture;
