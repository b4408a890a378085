//! The primitives as loom has them, in a build with `--cfg loom`.
//!
//! Time stands still, so no wait times out and a lost wake-up shows as a deadlock.

use std::cell::{Cell, RefCell};
use std::time::Duration;

pub use loom::hint::{spin_loop, spin_loop as pause};
pub use loom::sync;

pub use super::{Mutex as QuickMutex, MutexGuard as QuickGuard};

#[derive(Clone, Copy, Debug)]
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(self) -> Duration {
        Duration::ZERO
    }
}

pub fn sleep(_: Duration) {
    // One background thread may be waiting for another.
    if IS_RUNNING_DEFERRED.get() {
        run_deferred();
    }
    loom::thread::yield_now();
}

// A loom test's threads all run on one real thread, so they share these.
std::thread_local! {
    static DEFERRED: RefCell<Vec<Box<dyn FnOnce() + Send>>> = RefCell::default();
    static IS_RUNNING_DEFERRED: Cell<bool> = const { Cell::new(false) };
}

/// A loom test has room for only a few threads, so this one's work waits for `run_deferred`.
pub fn spawn(_name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    DEFERRED.with_borrow_mut(|deferred| deferred.push(Box::new(work)));
    true
}

pub fn tighten_sleeps() {}

/// The work of a thread that has been started, for a test to give a real one.
pub fn take_deferred() -> Option<Box<dyn FnOnce() + Send>> {
    DEFERRED.with_borrow_mut(Vec::pop)
}

pub fn run_deferred() {
    let was_running = IS_RUNNING_DEFERRED.replace(true);
    while let Some(work) = take_deferred() {
        work();
    }
    IS_RUNNING_DEFERRED.set(was_running);
}

macro_rules! global {
    (static $name:ident: $type:ty) => {
        loom::lazy_static!(static ref $name: $type = <$type>::default(););
    };
}
pub(crate) use global;

macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        loom::thread_local!(static $name: $type = $value);
    };
}
pub(crate) use per_thread;
