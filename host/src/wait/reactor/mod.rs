//! The thread that drives awaited waits, so that a future's `poll` never calls the driver.
//!
//! A wait is a task: a future that does one step that does not block each time it is polled. Waits that end in order, as on
//! one stream, form a line, of which only the first is stepped. So a round costs one step for each stream, and one for each
//! task that is due, however many futures are pending. The thread lives only while something is awaited.

mod expiring;
mod health;
mod schedule;
mod task;
mod thread;

pub use health::HEALTH_PERIOD;
pub use schedule::{Line, Rank};
pub use task::{Pending, stepping};
pub use thread::Reactor;
