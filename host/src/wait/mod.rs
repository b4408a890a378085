//! Waiting, by a thread or by a future.

mod poll;
pub mod reactor;
mod signal;

pub use poll::{Deadline, WaitMode, poll_pausing, poll_until};
pub use signal::{HEALTH_PERIOD, Signal};
