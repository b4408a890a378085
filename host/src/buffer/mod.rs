//! Buffers, and the tracking that makes `&buffer` a read and `&mut buffer` a write on any stream.
//!
//! A [`span::Span`] is untyped memory with a tracker and an owner; everything public here is a typed
//! way to hold or borrow one. All work reaches the driver by a [`Route`], which adds the waits
//! that are missing and notes the use. The borrow rules do the rest: while one thread submits a
//! write, no other can be submitting anything on the same buffer.
//!
//! A graph's replay borrows nothing. So a graph is one more owner of each buffer that it uses (`replays`), and its
//! replays take turns with the other uses (`turns`).

pub mod access;
mod alloc;
mod awaiting;
pub mod element;
mod host_accessible;
mod in_place;
mod lien;
mod overlap;
mod owned;
mod parts;
mod pinned;
mod pinned_vec;
pub mod replays;
pub mod route;
mod shared;
#[cfg(target_os = "linux")]
mod sharing;
pub mod span;
pub mod temporary;
mod ties;
mod tracker;
pub mod turns;
mod view;

pub use access::{Operand, Operands, Readable, Region, Writable};
pub use alloc::AllocOptions;
pub use host_accessible::{HostAccessible, HostAccessibleAllocator, HostAccessibleBuffer};
pub use lien::Lien;
pub use overlap::EarlyReads;
pub use owned::{Buffer, Memory, OnDevice};
pub use pinned::{Pinned, PinnedBuffer};
pub use pinned_vec::PinnedVec;
#[cfg(target_os = "linux")]
pub use replays::ReplayBan;
pub use route::{Route, as_one_operation};
pub use shared::SharedSlice;
pub use view::{View, ViewMut};
