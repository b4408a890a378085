//! The thread that drives awaited waits, so that a future's `poll` never calls the driver.
//!
//! A wait is a task: a future that takes one step, without blocking, each time it is polled. Tasks that must end in order, such
//! as the waits for one stream, form a sequence, and only the first of a sequence is stepped. So a round costs one step for each
//! stream, and one for each task that is due, however many futures are pending. The thread lives only while something is awaited.

mod expiring;
mod schedule;
mod task;
mod thread;

pub use schedule::{Rank, Sequence};
pub use task::{HEALTH_PERIOD, Pending, stepping};
pub use thread::Reactor;
