//! Decides which block and which thread run next, and keeps the threads that are suspended.
//!
//! Only a few blocks are resident at once, so the memory that a launch takes follows those, and not its grid.

mod coroutine;
mod grid;
pub mod overflow;
mod progress;
mod schedule;
mod stack;
mod threads;

pub use coroutine::{Coroutine, suspend};
pub use grid::{Grid, Pause, blocks_per_multiprocessor};
pub use progress::{Idling, Progress, SinceProgress};
pub use schedule::Schedule;
pub use stack::Stacks;
pub use threads::Threads;
