//! Runs the streams' queued operations, one at a time, picking among the ready streams by the seed.

mod queues;
mod ready;
mod schedule;
mod work;

pub use queues::{Executor, Operation};
pub use ready::Record;
pub use work::{Fault, Request, Work};
