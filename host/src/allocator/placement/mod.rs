//! Which address serves which request: best fit, with coalescing.
//!
//! This is plain arithmetic. It calls no driver, and knows of unfinished work only that each free
//! piece has some, of a type `P` that can be merged.

#![forbid(unsafe_code)]

mod due;
mod free_runs;
mod heap;
mod idle;
mod index;
mod piece;
mod shelf;
#[cfg(test)]
mod tests;
mod window;

pub use free_runs::FreeRuns;
pub use heap::{Heap, Placed};
pub use piece::{FreeList, Pending, PieceId};
pub use shelf::Shelf;
pub use window::{Among, Window};

/// Every piece's address and size are multiples of this.
pub const ALIGNMENT: usize = 256;
