//! The caching allocator: best fit in reserved address space, with pages mapped as it grows.
//!
//! The driver's cost is for each page, whatever its size, so a large piece gets a few large pages. The driver cannot split one, so
//! a large page always lies wholly in one piece, and strands nothing. A request that finds no place between such pages has three
//! ways on, none of which copies data, moves a live address or waits:
//!
//! 1. **Splitting.** If a page in the way is idle, it is replaced by smaller ones.
//! 2. **Stitching.** Free pages from anywhere, with or without work, are mapped a second time, in a row.
//! 3. **Growing**, after giving back idle pages if there is no other room. This alone proves that what fits, runs.
//!
//! | File | Job |
//! |---|---|
//! | `grow` | Serves a request that no cached piece fits |
//! | `choosing` | Serves one whose usual place has another stream's work |
//! | `fixed` | Serves one that names its addresses |
//! | `stitching` | Makes and takes stitches |
//! | `shrink` | Gives idle pages back, and splits them |
//! | `arenas` | Picks the arena for a request |
//! | `arena` | Locks a cache, and counts its live bytes |
//! | `reuse` | Keeps freed pieces, and finds one for a request |
//! | `choices` | Has a loop repeat its placements |
//! | `page_table` | Maps and unmaps |
//! | `stitches` | Keeps stitches, and takes their parts from the heap |
//! | `sizing` | How much may be held, and in what pages |
//!
//! Lock order: `remapping`, an arena's pages, its state, a timeline's state. The first two are held
//! across calls that map memory, which never wait for the GPU, and never while work is asked about. A cached
//! allocation and a drop take only an arena's state. Several arenas' states are locked in rising order.

mod arena;
mod arenas;
mod choices;
mod choosing;
mod fixed;
mod grow;
mod page_table;
mod reuse;
mod shrink;
mod sizing;
mod stitches;
mod stitching;

pub use arena::{CachedPiece, Taken};
pub use arenas::Caching;
pub use fixed::Fixed;
