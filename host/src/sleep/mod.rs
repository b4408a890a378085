//! Memory that can sleep: giving up a group's pages, and taking them back at the same addresses.
//!
//! | Job | Modules |
//! |---|---|
//! | the public handle | `memory_group` |
//! | moving the contents, and the pages with them | `transfer` |
//! | keeping the contents meanwhile | `saved` |
//!
//! The group's addresses and pages are in [`allocator`](crate::allocator), and so is what refuses its uses while it sleeps. A
//! buffer's tracker knows its group, so every use that is tracked passes through that.

mod memory_group;
mod saved;
mod transfer;

pub use memory_group::{Contents, MemoryGroup};
