//! The back end for the host: it runs a launch's threads, and finds their bugs. It knows nothing of streams.
//!
//! A launch runs on one real thread, in an order that its seed picks, so a failure replays. A simulated thread runs until it
//! ends or yields. It yields where it waits for others, at atomics, fences and sleeps, and when it seems to spin.
//!
//! Each layer imports only from those above it:
//!
//! | Layer | Modules | Job |
//! |---|---|---|
//! | data | `config`, `position`, `report` | What to run, which thread is which, and what is said of a bug |
//! | parts | `shared`, `collective`, `checker`, `pipeline` | Shared memory, barriers and warps, races, and asynchronous units. Each returns what it finds |
//! | scheduler | `scheduler` | Which block and thread go next, and the coroutines that they run on |
//! | state | `run` | All of the above for one launch, and how a thread reaches it |
//! | top | `launch`, `intrinsics` | The loop that runs a launch, and the functions that its threads call, which mirror `gpu/` |
//!
//! `CONTRIBUTING.md` has the steps for adding a warp intrinsic.

mod checker;
mod collective;
mod config;
mod intrinsics;
mod launch;
mod pipeline;
mod position;
mod report;
mod run;
mod scheduler;
mod shared;

pub use intrinsics::*;
pub use position::{block_dim, block_idx, grid_dim, lane, thread_idx};

/// What the macros expand to, and what `tidegate` launches with.
pub mod exports {
    pub use linkme;

    pub use super::config::{Argument, Launch, MAX_SHARED_BYTES, POISON};
    pub use super::report::{
        Finding, KernelBug, KernelReport, KernelThread, SourceLine, ThreadAction, advice, panic_message,
    };
    pub use super::scheduler::blocks_per_multiprocessor;
    pub use super::shared::{PLAIN_STATICS, PlainStatic};
}
