//! Copies between buffers, and to and from ordinary host memory.
//!
//! The `methods` check lengths and drop the element type, so the other modules deal only in bytes. `buffers` copies between
//! two buffers. `upload`, `download` and `download_async` go through the pinned chunks of `staging`.

mod buffers;
mod download;
mod download_async;
mod methods;
mod non_temporal;
mod staging;
mod upload;
