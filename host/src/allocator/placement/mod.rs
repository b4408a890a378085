//! Which address serves which request: best fit, with coalescing.
//!
//! This is plain arithmetic, with no `unsafe` and no driver. Each free piece carries its unfinished work, and a merged piece
//! or a new buffer inherits that. `heap` has the main idea, `large` the rule that large pages add, and `window` the search for
//! when no single piece fits.

#![forbid(unsafe_code)]

mod free_runs;
mod granules;
mod heap;
mod idle;
mod index;
mod large;
mod piece;
mod recent;
#[cfg(test)]
mod tests;
mod window;

pub use free_runs::FreeRuns;
pub use heap::{Heap, Placed};
pub use large::Selection;
pub use piece::{FreeList, PieceId};
pub use recent::RecentFrees;
pub use window::{Among, Window};

/// Every piece's address and size are multiples of this.
pub const ALIGNMENT: usize = 256;
