//! The driver trait, over a simulated machine.
//!
//! It keeps CUDA's awkward behaviour on purpose: stream handles are reused at once, plain frees wait for the whole device and hold
//! up other calls meanwhile, unmapping waits for nothing, pools overshoot their caps, an invalidated capture takes its graph with
//! it, and faults stick.

mod device;
mod graphs;
mod memory;
mod sharing;
mod streams;
mod work;

pub use device::Simulated;
