//! Waiting, by a thread or by a future.
//!
//! **Every wait for the GPU polls.** CUDA's blocking waits cannot time out, and wake later than a frequent poll does. A
//! query also reports a fault, so a waiter cannot miss one. A wait for another thread sleeps on a [`Signal`] instead, and
//! wakes now and then to check the device.
//!
//! **A wait is written once**, as an `async fn` that takes a [`Wait`]. Its blocking, timed and awaited forms are then a
//! line each. An awaited wait polls on the [`reactor`]'s thread, so that the executor's thread never calls the driver.

mod deadline;
mod form;
mod poll;
pub mod reactor;
mod signal;

pub use deadline::Deadline;
pub use form::{Wait, block};
pub use poll::{WaitMode, poll_for, poll_pausing, poll_until};
pub use signal::Signal;
