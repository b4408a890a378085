//! PyTorch's whole allocator interface: statistics, private pools, history, sharing and sleep.
//!
//! The C++ adapter in `python/tidegate` only translates: it turns each of PyTorch's virtual calls into one of `entries`.
//! Those are not part of the API, and any release may change them.
//!
//! The library's cache decides where an ordinary block lies and when it is used again, by PyTorch's rule. The crate's one
//! table has the live blocks. What this adds is statistics, history and pools, in one `State` for each device. The library
//! reports each page that it maps or unmaps, so segments, the history and a peer GPU's access all follow from that report.
//!
//! Lock order: the library's page tables, a device's state, then the history or a shard of the table. The library holds the
//! first while it reports pages, so nothing under a state's lock maps, trims or asks the driver about work. It may take an
//! arena's lock.

// Imports run one way: each module uses only those above it.

mod types;

mod capture_reuse;

mod groups;
mod history;
mod settings;
mod stats;

mod pool;
mod routes;
mod segments;

mod state;

mod checkpoint;
mod snapshot;

mod allocator;

mod release;
mod sharing;

mod restoring;
mod sleep;

mod tensors;

mod entries;

#[cfg(test)]
mod tests;
