//! The back end for the host: it runs a launch's threads, and finds their bugs. It knows nothing of streams.
//!
//! Everything runs on one real thread, in an order that the seed picks (`habits`). A few blocks are resident at once, so memory follows
//! those and not the grid (`grid`). A block's threads take turns (`turns`), and give way where they wait for one another
//! (`together`), at atomics, fences and sleeps, and when they seem to spin (`progress`). The `checker` sees every access
//! through this crate's types.

mod addresses;
mod checker;
mod entry;
mod grid;
mod habits;
mod launch;
mod memory;
mod overflow;
mod position;
mod progress;
mod report;
mod shared;
mod stack;
mod tensor_cores;
mod together;
mod turns;

pub use memory::*;
pub use position::{block_dim, block_idx, grid_dim, lane, thread_idx};
pub use progress::{clock, global_timer, nanosleep, note_progress};
pub use shared::{dynamic_shared, dynamic_shared_bytes, is_in, static_shared, total_shared_bytes};
pub use together::{active_lanes, ballot, barrier, counting_barrier, match_any, mma, shuffle, sync_warp};

/// What the macros expand to, and what `tidegate` launches with.
pub mod exports {
    pub use linkme;

    pub use super::checker::Argument;
    pub use super::entry::{Description, Entry, Safe, Unsafe, identity};
    pub use super::launch::{Finding, Launch, panic_message};
    pub use super::report::{KernelBug, KernelReport, KernelThread, STACK_ADVICE, SourceLine, ThreadAction};
    pub use super::shared::{MAX_SHARED_BYTES, PLAIN_STATICS, POISON, PlainStatic};
}

pub fn breakpoint() {}

/// Launches run one at a time.
pub fn let_next_begin() {}

pub fn wait_for_earlier() {}

pub fn profiler_event(_counter: u32) {}
