//! What a block's threads do together, and what is reported when some never arrive.
//!
//! Each kind has the same shape. A thread arrives, and says in `waits` what it waits for. The last to arrive computes the results,
//! and its caller wakes them all. If a block runs out of threads that are ready, the kind that is stuck makes the report.

mod barrier;
mod group;
mod operation;
mod waits;
mod warp;

pub use barrier::Barrier;
pub use group::{Group, GroupCall};
pub use operation::{Call, Lane, Matrices, Operation};
pub use waits::{Wait, Waits};
pub use warp::Warps;
