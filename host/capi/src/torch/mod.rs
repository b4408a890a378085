//! PyTorch's whole allocator interface: statistics, private pools, history and sharing.
//!
//! The C++ adapter in `python/tidegate` turns each of PyTorch's virtual calls into one of `entries`, which `adapter.h`
//! declares. They are not part of the API, and any release may change them.
//!
//! Ordinary blocks are pieces of the cache, so the library decides where they lie and when they are used again, by
//! PyTorch's rule. What this adds is bookkeeping, under one lock for each device.
//!
//! Lock order: the library's page tables, a device's books, the history. The library reports pages to the books, so
//! nothing under that lock maps, trims or asks about work. It may take an arena's lock.

// Imports run one way: each module uses only those above it.

mod types;

mod nodes;

mod history;
mod settings;
mod stats;

mod pool;
mod routes;
mod segments;

mod books;

mod checkpoint;
mod snapshot;

mod allocator;

mod release;
mod sharing;

mod allocate;
mod free;

mod entries;
