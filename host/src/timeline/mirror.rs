//! Copies of a timeline's progress that other processes read.
//!
//! A copy rises **before** the timeline does. So whatever a thread has seen finish, the other process sees too, even if this
//! one is killed in the next instant.

// These are the standard library's even under loom, whose models have no other process.
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use crate::wait::reactor::Rank;

/// The part of a tick that is all of it.
pub const WHOLE_TICK: usize = usize::MAX;

pub trait Mirror: Send + Sync {
    /// The timeline has got this far. It must neither block nor call the driver.
    fn raise(&self, reached: Rank);
}

#[derive(Default)]
pub struct Mirrors {
    /// Spares the lock when there is none, which is nearly always.
    has_any: AtomicBool,
    /// Each with the last tick that it is to be told of.
    all: Mutex<Vec<(Weak<dyn Mirror>, u64)>>,
}

impl Mirrors {
    pub fn raise(&self, reached: Rank) {
        if self.has_any.load(SeqCst) {
            let mut all = self.lock();
            all.retain(|(mirror, last)| {
                mirror.upgrade().inspect(|mirror| mirror.raise(reached)).is_some() && reached < (*last, WHOLE_TICK)
            });
            self.has_any.store(!all.is_empty(), SeqCst);
        }
    }

    pub fn add(&self, mirror: Weak<dyn Mirror>, last: u64) {
        let mut all = self.lock();
        all.retain(|(known, _)| known.strong_count() > 0);
        match all.iter_mut().find(|(known, _)| known.ptr_eq(&mirror)) {
            Some((_, known_last)) => *known_last = last.max(*known_last),
            None => all.push((mirror, last)),
        }
        self.has_any.store(true, SeqCst);
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Weak<dyn Mirror>, u64)>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
