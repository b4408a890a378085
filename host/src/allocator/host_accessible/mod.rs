//! Memory that kernels and the CPU both address, cut from large slabs of device memory or of pinned memory.
//!
//! The heap's one lock is never held across a driver call, so a look-up cannot be caught behind one. Only the race checker's
//! locks are taken under it, and those never wait for the device.

mod heap;
mod pieces;
mod slab;

pub use heap::{HeapSlot, HostAccessibleHeap, HostAccessiblePiece};
pub use pieces::Holder;
pub use slab::{Backend, HostAccessibleBackend, HostView};
