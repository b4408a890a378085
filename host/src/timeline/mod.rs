//! What is known about the progress of each stream: the one mechanism under everything else.
//!
//! Each stream counts the work queued on it, and a [`Point`] is a place in that count. Buffers, free
//! pieces and layers remember points. To order something after a point, compare it with what is
//! already known; only if that falls short, record an event (a [`Mark`]) and wait on it. So one
//! stream on its own makes no driver call but its work.
//!
//! Threads share streams without a lock around the driver, by three rules:
//!
//! 1. A tick is taken **after** its work is queued.
//! 2. The count is read **before** an event is recorded, so the event covers every tick up to it.
//! 3. That a stream follows a point is published **after** its wait is queued and ticked.
//!
//! Lock order: a timeline's tenant, its state, the event pool. Only the first is held across a
//! driver call, and then shared.

mod backlog;
mod context;
mod events;
mod gate;
pub mod janitor;
mod line;
mod mark;
mod mirror;
mod point;
mod points;
mod queue;
mod streams;

pub use backlog::{Backlog, Breadth, Sweep};
pub use context::Context;
pub use events::EventPool;
pub use line::{Handle, Tenure, Timeline, TimelineIndex};
pub use mark::Mark;
pub use mirror::{Mirror, WHOLE_TICK};
pub use point::Point;
pub use points::Points;
pub use queue::Queue;
pub use streams::{Streams, Submission};
