//! Streams, the order of their work, and the threads and libraries that share them.

#[path = "../support/mod.rs"]
pub mod support;

mod awaiting;
mod capture;
mod cpu_gpu_event;
mod downloads;
mod helpers;
mod interop;
mod peers;
mod progress;
mod tracking;
mod views;
mod waiting;
