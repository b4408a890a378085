//! Streams, the order of their work, and the threads and libraries that share them.

#[path = "../support/mod.rs"]
pub mod support;

mod cpu_gpu_event;
mod interop;
mod progress;
mod tracking;
mod waiting;
