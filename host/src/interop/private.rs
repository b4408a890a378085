//! What `tidegate-capi` shares with this crate, whose exact version it pins. It is not part of the API, and any
//! release may change it.

pub use crate::allocator::{FreeRuns, Observer, SizeClass};
pub use crate::driver::{Extent, GRANULE, Process};
pub use crate::error::panic_message;
pub use crate::interop::{BarePiece, Reuse};
pub use crate::interop::{Hush, Insides};
pub use crate::interop::{QueuedWork, Streams};
#[cfg(target_os = "linux")]
pub use crate::link::{ImportedPages, PageServer, PagesHandle};
#[cfg(not(loom))]
pub use crate::primitives::{QuickGuard, QuickMutex};
