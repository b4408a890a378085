//! Where memory comes from, where it goes when a buffer is dropped, and what happens when it runs out.
//!
//! A source hands out an address together with the unfinished work that any use must follow, and takes it back with the
//! unfinished work that is still on it. Tracking the uses in between is `buffer`'s job. A `Device` owns its allocators,
//! so this module lies below the public handles, and works with a `Queue` rather than a `Stream`.
//!
//! Each layer imports only from the rows below it:
//!
//! | Layer | Modules | Job |
//! |---|---|---|
//! | Front | `allocators` | Picks a source for a request, or makes a plain allocation, and applies the limit and the headroom |
//! | Sources | `driver_pool`, `shareable`, `memory_group`, `pinned`, `host_accessible` | The rarer ways to get memory |
//! | | `allocation` | What every source gives |
//! | | `caching` | The default source. **A freed piece is reused in `caching/reuse.rs`** |
//! | Waiting | `out_of_memory` | **What a request does when it does not fit**, for every source |
//! | | `work_beside` | Which other work is worth waiting for |
//! | Placement | `placement` | Which address serves which request, as plain arithmetic |
//! | Accounts | `ledger`, `deferred_free`, `observer`, `source` | The limit, and the bytes that count against it |
//!
//! A warm allocation is `Allocators::take_cached`: one lock, and no driver call. On a miss, `Allocators::allocate` has
//! `out_of_memory::obtain` repeat an attempt on the source until that succeeds or nothing more can be done.
//!
//! A *piece* is a range of memory that an allocator hands out or keeps free. The manual calls it a block, as PyTorch does.

mod allocation;
mod allocators;
mod caching;
mod deferred_free;
mod driver_pool;
mod host_accessible;
mod ledger;
mod memory_group;
mod observer;
mod out_of_memory;
mod pinned;
mod placement;
mod shareable;
mod source;
mod work_beside;

pub use allocation::{Allocation, Owner, Storage};
pub use allocators::Allocators;
pub use caching::CachedPiece;
pub use host_accessible::{Holder, HostAccessibleBackend, HostAccessibleHeap, HostAccessiblePiece, HostView};
pub use ledger::{Held, LiveBytes, MemoryStats};
pub use memory_group::{Frozen, Group, GroupUses, Growable};
pub use observer::{Observer, SizeClass};
pub use out_of_memory::MemorySpace;
pub use pinned::{PAGE as PINNED_PAGE, PinnedPiece, PinnedPool, PinnedStats};
pub use placement::{ALIGNMENT, FreeRuns};
pub use shareable::{Shareable, ShareableId};
pub use source::Source;
pub use work_beside::{Awaitable, Awaited, Role, Waiter, WorkBeside, WorkGuard};
