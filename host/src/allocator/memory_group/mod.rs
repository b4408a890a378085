//! The memory of a [`MemoryGroup`](crate::MemoryGroup): addresses and pages of its own, so that all of its pages can go and
//! come back. Saving and restoring their contents is `sleep`'s job.
//!
//! | File | Job |
//! |---|---|
//! | `group` | What a group's buffers and graphs share, and the list of a device's groups |
//! | `uses` | Keeps a use of the memory and a sleep apart, and remembers the work that a sleep must follow |
//! | `heap` | Allocates and trims, and holds the pieces still for a sleep or a wake |
//! | `pieces` | The pieces that are live, and the freed ones that are kept for reuse |
//! | `pages` | Maps and unmaps |
//! | `addresses` | Places a new piece |
//! | `growable` | A piece that changes its length, which needs the same pages whether it is in a group or not |
//!
//! **The driver's cost is for each page, whatever its size.** So all the granules that lie wholly inside a piece are one page,
//! which strands nothing while the piece lives. The granule at each end is a page that neighbours share. A page cannot be
//! split, so a freed piece serves only a request of its own size, until its pages are given back.
//!
//! Lock order: a group's deferred frees, its pages, then the caching allocator's locks or the group's pieces. None is held
//! during a wait for the GPU.

mod addresses;
mod group;
mod growable;
mod heap;
mod pages;
mod pieces;
mod uses;

pub use group::{Group, Groups};
pub use growable::Growable;
pub use heap::Frozen;
pub use uses::GroupUses;
