//! The memory of the buffers that a capture allocates.
//!
//! They are placed when the capture ends, since only then is it known which outlive it, and how long the rest live. Until then
//! their addresses are provisional, which is why every operand's is read through `Region::of`.
//!
//! | Step | Modules |
//! |---|---|
//! | during the capture | `records` |
//! | at its end | `placement`, for which `layout` and `bins` work out who shares memory |
//! | the memory itself | `pieces`, and `pool` for what graphs share |

mod bins;
mod layout;
mod pieces;
mod placement;
mod pool;
mod records;

pub use placement::Placement;
pub use pool::GraphPool;
pub use records::Temporaries;
