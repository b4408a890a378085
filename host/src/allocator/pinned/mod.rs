//! The pool of pinned host memory. Pinning takes milliseconds, and unpinning waits for the whole device, so dropped pieces
//! are kept.
//!
//! | File | Job |
//! |---|---|
//! | `staging` | Finds a chunk for a copy to or from ordinary memory, within the bound or from the reserves |
//! | `pool` | The public handle, and taking and giving back a piece |
//! | `space` | What the handles share, and the limit: what is pending, and what to evict when a request does not fit |
//! | `cache` | The kept pieces: which can serve, and which must go |
//! | `in_flight` | Counts the chunks that copies have |
//! | `class` | Which pieces can stand in for one another |

mod cache;
mod class;
mod in_flight;
mod pool;
mod space;
mod staging;

pub use class::PAGE;
pub use pool::{PinnedPiece, PinnedPool, PinnedStats};
