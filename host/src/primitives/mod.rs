//! The locks, atomics, clock and threads that the library's concurrent code is written with. A build
//! with `--cfg loom` swaps in loom's.
//!
//! The locks ignore poisoning, because `Drop` must not panic and no user code runs under them.

#[cfg_attr(loom, path = "under_loom.rs")]
#[cfg_attr(not(loom), path = "real.rs")]
mod chosen;

use std::cell::Cell;
use std::sync::PoisonError;
use std::time::Duration;

pub use base::MutexGuard;
pub use base::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use chosen::sync as base;
pub(crate) use chosen::*;
pub use chosen::{QuickGuard, QuickMutex};

#[derive(Debug, Default)]
pub struct Mutex<T>(base::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(base::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cfg(loom)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
pub struct RwLock<T>(base::RwLock<T>);

impl<T> RwLock<T> {
    pub fn read(&self) -> base::RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> base::RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
pub struct Condvar(base::Condvar);

impl Condvar {
    pub fn wait_timeout<'a, T>(&self, guard: MutexGuard<'a, T>, timeout: Duration) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Keeps a value on cache lines of its own, so that threads using its neighbours do not slow it.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// A small number that is this thread's alone, for spreading threads over shards.
#[inline]
pub fn thread_number() -> usize {
    const NONE: usize = usize::MAX;
    static THREADS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    per_thread! {
        static NUMBER: Cell<usize> = const { Cell::new(NONE) };
    }
    NUMBER.with(|number| {
        if number.get() == NONE {
            number.set(THREADS.fetch_add(1, Ordering::SeqCst));
        }
        number.get()
    })
}
