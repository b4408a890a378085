//! The allocators, and what happens when they run out.

#[path = "../support/mod.rs"]
pub mod support;

mod caching_allocator;
mod fitting;
mod footprint;
mod frees;
mod growable;
mod helpers;
mod histories;
mod host_accessible;
mod large_pages;
mod pinned;
mod pinned_bounds;
mod pools;
mod sleep;
mod staging;
mod stalls;
mod waiters;
mod waiting_work;
mod work_beside;
