//! The memory of the buffers that a capture allocates.
//!
//! These *temporaries* get their memory when the capture ends, since only then is it known how long each lives. Until then
//! their addresses are *provisional*, with no memory behind them, which is why every operand's is read through `Region::of`.
//!
//! - Most are dropped during the capture. Those whose lifetimes do not overlap share a *bin*, and each bin is then put in a slab.
//! - A *survivor* outlives the capture. It gets an allocation of its own, so that no other node can write it.
//! - One whose address is given out cannot wait for the end. It is *fixed* in a slab at once.
//!
//! | Job | Modules |
//! |---|---|
//! | noting each allocation, use and drop during the capture | `records` |
//! | giving them memory at its end | `placement`, for which `layout` and `bins` work out which share |
//! | the graph's real memory | `slabs`, and `pool` for those that graphs share |

mod bins;
mod layout;
mod placement;
mod pool;
mod records;
mod slabs;

pub use placement::Placement;
pub use pool::GraphPool;
pub use records::Temporaries;
