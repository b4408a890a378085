//! Directed graphs, for the sum over in-neighbours that graph networks are built on.
//!
//! The kernels trust a graph's offsets and sources. So a graph can only be made valid, and never lends
//! its memory out for writing.

mod device;
mod host;

pub use device::DeviceGraph;
pub use host::{CsrGraph, checked_size};
