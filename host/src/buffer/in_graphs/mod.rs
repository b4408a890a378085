//! Tracking for buffers that graphs use. A graph is one more owner, which reads and writes them at every replay.
//!
//! **A replay must not cost more for the graph's many buffers**, nor the use of a buffer for its many graphs. So buffers that
//! the same graphs use in the same way are tracked as one `group`. A group remembers the latest replays that wrote and read it,
//! as a tracker does, and the other work on its buffers. A replay looks only at its graph's groups, which are few, and other
//! work only at its buffer's. The `registry` has all the groups, and a buffer reaches it by its `entry`.
//!
//! **A replay borrows nothing**, so the borrow rules cannot keep it from being queued beside a conflicting use. A `lock` does.
//!
//! Lock order: a buffer's tracker, then the registry. No entry is dropped under the registry's lock.

mod entry;
mod group;
mod lock;
mod lock_queue;
mod registry;
mod runs;

pub use entry::{Entries, GraphUse, ReplayBan, replays_before, with_registry};
pub use group::{GraphId, LayerIndex, Usage};
pub use lock::{ReplayLock, ReplayLocks};
pub use lock_queue::{FIRST_DELAY, LockTime};
pub use registry::{Kept, ReplayPoint, TemporaryId};
pub use runs::EntryRuns;
