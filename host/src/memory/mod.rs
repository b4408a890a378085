//! Buffers, and the tracking that makes `&buffer` a read and `&mut buffer` a write on any stream.
//!
//! A [`span::Span`] is untyped memory with a tracker and an owner; everything public here is a typed
//! way to hold or borrow one. All work reaches the driver through [`submit`], which adds the waits
//! that are missing and notes the use. The borrow rules do the rest: while one thread submits a
//! write, no other can be submitting anything on the same buffer.

mod access;
mod alloc;
mod buffer;
mod element;
mod foreign;
mod host_accessible;
mod parts;
mod pinned;
mod pinned_vec;
mod shared;
mod span;
mod tracker;
mod view;

pub use access::{Operand, Operands, Readable, Region, Writable, submit};
pub use alloc::AllocOptions;
pub use buffer::{Buffer, Memory, OnDevice};
pub use foreign::RawScope;
pub use host_accessible::{HostAccessible, HostAccessibleAllocator, HostAccessibleBuffer};
pub use pinned::{Pinned, PinnedBuffer};
pub use pinned_vec::PinnedVec;
pub use shared::SharedSlice;
pub use view::{View, ViewMut};
