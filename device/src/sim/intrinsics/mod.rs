//! What a kernel's threads call. Each function here has one of the same name in `gpu/`.
//!
//! They may be called outside a launch too, above all by the destructors of a thread that has failed, and must do no harm there.

mod collective;
mod copies;
mod group;
mod maths;
mod mbarrier;
mod memory;
mod shared;
mod time;

pub use collective::*;
pub use copies::*;
pub use group::*;
pub use maths::*;
pub use mbarrier::*;
pub use memory::*;
pub use shared::*;
pub use time::*;

pub fn breakpoint() {}

/// Launches run one at a time.
pub fn let_next_begin() {}

pub fn wait_for_earlier() {}

pub fn profiler_event(_counter: u32) {}
