//! The race checker. It judges a program by the order that it asked for, never by the order in which the executor ran it, so
//! a lucky run is reported like an unlucky one. Work that it objects to is not queued.
//!
//! It sees only what crosses the driver trait: operations, byte ranges and events. It shares no logic with the library's tracking,
//! not even a vector clock, so one mistake cannot hide in both.
//!
//! Lock order: the machine's, then the checker's. No kernel runs under the checker's.

mod aliases;
mod buffers;
mod history;
mod order;
mod races;

pub use buffers::{Buffer, Contents};
pub use history::Actor;
pub use order::{Clock, SimStreamId};
pub use races::Checker;
