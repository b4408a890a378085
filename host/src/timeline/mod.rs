//! What is known about the progress of each stream: the one mechanism under everything else.
//!
//! Each stream counts the work queued on it, and a [`Point`] is a place in that count. Buffers, free memory and layers
//! remember points. To order something after a point, compare it with what is already known; only if that falls short,
//! record an event (a [`Mark`]) and wait on it. So one stream on its own makes no driver call but its work.
//!
//! **Timelines are recycled, never freed.** When a stream has gone and its work has finished, a later stream takes its
//! timeline and counts on from there. So a point is a plain value with no reference count, and a point of the earlier stream
//! reads as finished. A stream's identity is never its raw handle, which the driver reuses at once.
//!
//! Threads share streams without a lock around the driver, by three rules:
//!
//! 1. A tick is taken **after** its work is queued.
//! 2. The count is read **before** an event is recorded, so the event covers every tick up to it.
//! 3. That a stream follows a point is published **after** its wait is queued and ticked.
//!
//! Lock order: a timeline's stream, its state, the event pool. Only the first is held across a
//! driver call, and then shared.
//!
//! | Job | Modules |
//! |---|---|
//! | counting | `point`, `points`; `mirror` copies a count for other processes |
//! | events | `events`, `mark`, `recording`; `gate` keeps them out of the driver's captures |
//! | learning what has finished | `query`, and `backlog` for many waiters at once |
//! | a stream, and a device | `queue`; `context`, with all its `streams` and its `reclaimer` |
//! | the end of another library's graph | `foreign_graph` |

mod backlog;
mod context;
mod events;
mod foreign_graph;
mod gate;
mod mark;
mod mirror;
mod point;
mod points;
mod query;
mod queue;
pub mod reclaimer;
mod recording;
mod streams;

pub use backlog::{Backlog, Breadth, Sweep};
pub use context::{Context, ForeignCapture};
pub use events::EventPool;
pub use foreign_graph::ForeignGraph;
pub use mark::Mark;
pub use mirror::{Mirror, WHOLE_TICK};
pub use point::{Point, TimelineIndex};
pub use points::Points;
pub use queue::Queue;
pub use streams::{Streams, Submission};
