//! Buffers, and the tracking that makes `&buffer` a read and `&mut buffer` a write on any stream.
//!
//! A [`Span`] is untyped memory with a tracker and an owner. Everything public here is a typed way to hold or borrow one.
//! The tracker remembers the buffer's last write, and its last read on each stream. All work reaches the driver through
//! [`submit`], which adds the waits that are missing and notes the use. The borrow rules do the rest: while one thread submits a
//! write, no other can be submitting anything on the same buffer.
//!
//! | Job | Modules |
//! |---|---|
//! | the methods of `Stream` and `Device` | `methods` |
//! | holding memory | `owned`, `parts`, `shared`, `growable`; on the host, `pinned`, `pinned_vec`, `host_accessible` and `in_place` |
//! | borrowing it | `view` and `matrix`, over `region` |
//! | tracking | `span`, `tracker`, `submit`; `in_graphs`, `foreign_uses`, `temporary`, `pending_read` and `sending` for users that borrow nothing |

mod element;
mod foreign_uses;
mod growable;
mod host_accessible;
pub mod in_graphs;
mod in_place;
mod matrix;
mod methods;
mod owned;
mod parts;
mod pending_read;
mod pinned;
mod pinned_vec;
mod region;
#[cfg(target_os = "linux")]
mod sending;
mod shared;
mod span;
mod submit;
pub mod temporary;
mod tracker;
mod view;

pub(crate) use element::bytes_of;
pub use foreign_uses::{Ownership, lend_to_foreign_graph};
pub use growable::GrowableBuffer;
pub use host_accessible::{HostAccessible, HostAccessibleAllocator, HostAccessibleBuffer};
#[cfg(target_os = "linux")]
pub use in_graphs::ReplayBan;
pub(crate) use matrix::Layout as MatrixLayout;
pub use matrix::{Matrix, MatrixMut};
pub use methods::AllocOptions;
pub use owned::{Buffer, Memory, OnDevice};
pub use pending_read::PendingRead;
pub use pinned::{Pinned, PinnedBuffer};
pub use pinned_vec::PinnedVec;
pub use region::{Operand, Operands, Region};
pub use shared::SharedSlice;
pub use span::Span;
pub use submit::{EarlyReads, as_one_operation, overlap_if_safe, submit, submit_uncaptured};
pub use view::{Readable, View, ViewMut, Writable};
