//! Handing GPU work from one thread to another.
//!
//! A CUDA event that has not been recorded yet counts as finished, so a thread cannot simply wait on
//! one that another thread is going to record. These types wait for the record first.
//!
//! `cpu_gpu_event` hands over one record at a time, and `progress` one for each `layer` of a pass. `remote` is such a
//! record in another process.

mod cpu_gpu_event;
mod layer;
mod methods;
mod progress;
mod remote;

pub use cpu_gpu_event::{CpuGpuEvent, CpuGpuRecorder};
pub use progress::{ContextProgress, ProgressRecorder};
pub use remote::{COUNTER_WORDS, Listener, Promise, Threshold, Words};
