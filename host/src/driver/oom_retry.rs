//! A driver takes device memory for its own streams, events and code. When it finds none, the caches give way.

use std::sync::Weak;

use once_cell::sync::OnceCell;

use crate::error::{Error, Result};
use crate::size::MIB;

/// The driver does not say how much it lacks, so it is given this much, and then twice as much each time.
const FIRST_TRIM: usize = 32 * MIB;

/// How far a cache may go to find idle memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrimScope {
    /// It may not ask about any work, because the call that failed was part of asking.
    KnownIdle,
    AllIdle,
}

pub trait Trim: Send + Sync {
    /// Gives the driver up to about `bytes`, and returns whether it gave any.
    fn trim_for_driver(&self, bytes: usize, scope: TrimScope) -> bool;
}

/// The way up from a failed driver call to the allocators.
#[derive(Default)]
pub struct OomRetry(OnceCell<Weak<dyn Trim>>);

impl OomRetry {
    pub fn set_caches(&self, caches: Weak<dyn Trim>) {
        _ = self.0.set(caches);
    }

    pub fn trim_for_driver(&self, bytes: usize, scope: TrimScope) -> bool {
        self.0.get().and_then(Weak::upgrade).is_some_and(|caches| caches.trim_for_driver(bytes, scope))
    }

    /// Repeats `call` for as long as it is out of memory and the caches have some to give.
    #[inline(always)]
    pub fn retry<T>(&self, scope: TrimScope, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        match call() {
            Ok(done) => Ok(done),
            Err(error) => self.retry_after(error, scope, call),
        }
    }

    #[cold]
    fn retry_after<T>(&self, error: Error, scope: TrimScope, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let (mut outcome, mut bytes) = (Err(error), FIRST_TRIM);
        while outcome.as_ref().is_err_and(Error::is_driver_out_of_memory) && self.trim_for_driver(bytes, scope) {
            (outcome, bytes) = (call(), bytes.saturating_mul(2));
        }
        outcome
    }
}
