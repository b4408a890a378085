//! Buffers, and the tracking that makes `&buffer` a read and `&mut buffer` a write on any stream.
//!
//! A [`span::Span`] is untyped memory with a tracker and an owner; everything public here is a typed
//! way to hold or borrow one. All work reaches the driver by a [`Route`], which adds the waits
//! that are missing and notes the use. The borrow rules do the rest: while one thread submits a
//! write, no other can be submitting anything on the same buffer.
//!
//! A graph's replay borrows nothing. So a graph is one more owner of each buffer that it uses (`replays`), and its
//! replays take turns with the other uses (`turns`).

mod access;
mod alloc;
mod awaiting;
mod bare;
mod buffer;
mod capture;
mod element;
mod foreign;
mod host_accessible;
mod in_place;
mod lien;
mod overlap;
mod page_set;
mod parts;
mod pinned;
mod pinned_vec;
mod raw_body;
mod raw_scope;
mod replays;
mod route;
mod shared;
#[cfg(target_os = "linux")]
mod sharing;
mod span;
mod temporary;
mod ties;
mod tracker;
mod turns;
mod view;

pub use access::{Operand, Operands, Readable, Region, Writable};
pub use alloc::AllocOptions;
pub use bare::{BarePiece, Reuse};
pub use buffer::{Buffer, Memory, OnDevice};
pub use capture::{CapturedGraph, Deferred, GraphPool, Visibility, capture_layer};
pub use host_accessible::{HostAccessible, HostAccessibleAllocator, HostAccessibleBuffer};
pub use lien::Lien;
pub use overlap::EarlyReads;
pub use page_set::{PageSet, SetTable, check_distinct};
pub use pinned::{Pinned, PinnedBuffer};
pub use pinned_vec::PinnedVec;
pub use raw_body::SimulatedMemory;
pub use raw_scope::RawScope;
#[cfg(target_os = "linux")]
pub use replays::Embargo;
pub use route::{Route, as_one_operation};
pub use shared::SharedSlice;
pub use view::{View, ViewMut};
