//! Copies between buffers, and to and from ordinary host memory.

mod buffers;
mod download;
mod download_async;
mod methods;
mod non_temporal;
mod staging;
mod upload;
