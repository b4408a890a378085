//! What a block's threads do together, and what is reported when some never arrive.
//!
//! Each kind has the same shape. A thread arrives, and says in `waits` what it waits for. The last to arrive computes the results,
//! and its caller wakes them all. If a block runs out of threads that are ready, the kind that is stuck makes the report.
//! The exception is `grid`, whose barrier spans blocks and is made of the others.

mod barrier;
mod grid;
mod group;
mod operation;
mod waits;
mod warp;

pub use barrier::Barrier;
pub use grid::{Calls, GridBarrier};
pub use group::{Group, GroupCall};
pub use operation::{Call, Lane, Matrices, Operation};
pub use waits::{Wait, Waits};
pub use warp::Warps;
