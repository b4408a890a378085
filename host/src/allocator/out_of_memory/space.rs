//! What a request needs to know of the memory that it asks for.

use std::ops::Range;
use std::sync::Arc;

use super::waitlist::Waitlist;
use crate::allocator::ledger::{Held, Ledger};
use crate::error::{Error, Result};
use crate::timeline::{Context, Points};

/// The memory under one limit, with all its sources: a device's own memory, or the host memory that is pinned for it.
pub trait MemorySpace {
    fn context(&self) -> &Arc<Context>;

    fn ledger(&self) -> &Arc<Ledger>;

    fn waitlist(&self) -> &Waitlist;

    /// Calls `get` for `bytes` from the driver, if the limit allows them. The space's main cache gives up memory for them
    /// if need be, which may help only a later attempt.
    fn hold<T>(&self, bytes: usize, get: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>>;

    /// Gives back the other caches, which an attempt does not reach, and returns their bytes.
    fn trim_caches(&self) -> Result<usize>;

    /// The most that could ever be held.
    fn budget(&self) -> usize;

    /// The bytes that live buffers asked for, at one moment.
    fn live(&self) -> usize;

    /// The bytes that no buffer has, and that work or a copy may still use, or that are on their way back to the driver.
    fn pending(&self) -> usize;

    /// Whether a count at one moment shows that `bytes` would not fit even after the pending frees.
    fn cannot_fit(&self, bytes: usize) -> bool;

    /// The work that keeps cached memory from being given back.
    fn unfinished(&self) -> Points;

    /// The numbers of the staging chunks that blocking copies have, from the oldest up to the next to be taken.
    fn chunks_in_copies(&self) -> Range<u64> {
        0..0
    }

    /// The error for a request of `bytes`, with the present figures.
    fn refusal(&self, bytes: usize) -> Error;
}
