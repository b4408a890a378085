//! The allocators, and what happens when they run out.

#[path = "../support/mod.rs"]
pub mod support;

mod caching_allocator;
mod host_accessible;
mod pinned;
mod pools;
mod pressure;
