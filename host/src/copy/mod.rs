//! Copies between buffers, and to and from ordinary host memory.

mod download;
mod download_async;
mod past_cache;
mod queued;
mod staging;
