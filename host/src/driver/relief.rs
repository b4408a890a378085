//! A driver takes device memory for its own streams, events and code. When it finds none, the caches give way.

use std::sync::Weak;

use once_cell::sync::OnceCell;

use crate::error::{Error, Result};
use crate::size::MIB;

/// The driver does not say how much it lacks, so it is given this much, and then twice as much each time.
const FIRST_GIFT: usize = 32 * MIB;

/// How far a cache may go to find idle memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urge {
    /// It may not ask about any work, because the call that failed was part of asking.
    WhatIsKnown,
    AllThatIsIdle,
}

pub trait GivesWay: Send + Sync {
    /// Gives the driver up to about `bytes`, and returns whether it gave any.
    fn give_way(&self, bytes: usize, urge: Urge) -> bool;
}

/// The way up from a failed driver call to the allocators.
#[derive(Default)]
pub struct Relief(OnceCell<Weak<dyn GivesWay>>);

impl Relief {
    pub fn appoint(&self, caches: Weak<dyn GivesWay>) {
        _ = self.0.set(caches);
    }

    pub fn give_way(&self, bytes: usize, urge: Urge) -> bool {
        self.0.get().and_then(Weak::upgrade).is_some_and(|caches| caches.give_way(bytes, urge))
    }

    /// Repeats `call` for as long as it is out of memory and the caches have some to give.
    #[inline(always)]
    pub fn retry<T>(&self, urge: Urge, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        match call() {
            Ok(done) => Ok(done),
            Err(error) => self.retry_after(error, urge, call),
        }
    }

    #[cold]
    fn retry_after<T>(&self, error: Error, urge: Urge, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let (mut outcome, mut gift) = (Err(error), FIRST_GIFT);
        while outcome.as_ref().is_err_and(Error::is_driver_out_of_memory) && self.give_way(gift, urge) {
            (outcome, gift) = (call(), gift.saturating_mul(2));
        }
        outcome
    }
}
