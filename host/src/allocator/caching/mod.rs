//! The caching allocator: best fit in reserved address space, with pages mapped as it grows.
//!
//! | File | Job |
//! |---|---|
//! | `grow` | Serves a request that no cached piece fits |
//! | `shrink` | Gives idle pages back |
//! | `arenas` | Picks the arena for a request |
//! | `arena` | Locks a cache, and counts its live bytes |
//! | `reuse` | Keeps freed pieces, and finds one for a request |
//! | `page_moves` | Decides when pages move although there is room to grow |
//! | `page_table` | Maps and unmaps |
//!
//! Moving a page is releasing one and mapping another. A hole holds no data, so nothing is copied and no live address changes.
//! Growing, trimming and moving are then the same two operations.
//!
//! There is one page size, because the driver cannot split a page, and a small piece that survives would keep all of a large
//! one. The price is that mapping a lot of memory is slow.
//!
//! Lock order: `remapping`, an arena's pages, its state, a timeline's state. The first two are held
//! across calls that map memory, which never wait for the GPU, and never while work is asked about. A cached
//! allocation and a drop take only an arena's state. Several arenas' states are locked in rising order.

mod arena;
mod arenas;
mod grow;
mod page_moves;
mod page_table;
mod reuse;
mod shrink;

pub use arena::{CachedPiece, Taken};
pub use arenas::Caching;
