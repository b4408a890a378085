//! The one out-of-memory sequence, for every source of device memory.
//!
//! An attempt does all that needs no waiting: it collects finished pieces, moves pages out of holes,
//! and lets a stream wait for pieces that other streams still use. Between attempts, caches are given
//! back. Attempts go on while frees are pending or work beside may end, and then the error has the
//! numbers. It polls, so a free has nobody to wake, and memory freed by other programs is seen too.

use super::Allocators;
use super::beside::Waiter;
use super::ledger::Held;
use crate::error::{Error, Result};
use crate::janitor::Receipt;
use crate::timeline::Points;
use crate::wait::{Deadline, poll_until};

/// How many times a request waits for the frees that are pending. Other threads may go on making
/// more for ever, and taking what they give.
const ROUNDS: u32 = 8;

/// The frees that a request is waiting for.
#[derive(Default)]
struct Frees {
    round: Option<(Points, Option<Receipt>)>,
    rounds: u32,
    /// The attempts that were added because the one before had itself begun a free.
    extra_looks: u32,
}

impl Frees {
    fn is_worth_another_look(&mut self) -> bool {
        self.extra_looks += 1;
        self.extra_looks <= ROUNDS
    }
}

impl Allocators {
    /// Repeats `attempt` until it gives memory or nothing more can be done.
    pub fn obtain<T>(
        &self,
        bytes: usize,
        deadline: Deadline,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        if bytes > self.budget() {
            return Err(self.out_of_memory(bytes));
        }
        let mut found = attempt()?;
        if found.is_none() {
            let (mut frees, mut waiter) = (Frees::default(), Waiter::for_this_thread());
            let outcome = poll_until(deadline, "memory", || {
                let receipt = self.context.janitor().receipt();
                let frees_may_help = self.are_frees_coming(&mut frees, bytes)?;
                let work_may_help = !frees_may_help && waiter.as_mut().is_some_and(Waiter::may_wait);
                self.trim_caches()?;
                found = attempt()?;
                // Segments and slabs go back by way of the janitor, too late for the attempt that sent them.
                if found.is_none() && self.context.janitor().receipt() != receipt && frees.is_worth_another_look() {
                    return Ok(false);
                }
                if let Some(waiter) = waiter.as_ref().filter(|_| work_may_help && found.is_none()) {
                    self.context.driver().check_health()?;
                    waiter.note_stuck();
                }
                let may_wait = frees_may_help || work_may_help;
                if found.is_none() && !may_wait && waiter.take().is_some() {
                    // Work beside may have used up the rounds, and then ended with its frees still pending.
                    frees = Frees::default();
                    return Ok(false);
                }
                Ok(found.is_some() || !may_wait)
            });
            // A request that ran out of time is better told what there was than that it waited.
            outcome.or_else(|error| if matches!(error, Error::Timeout { .. }) { Ok(()) } else { Err(error) })?;
        }
        found.ok_or_else(|| self.out_of_memory(bytes))
    }

    /// Calls `get` for `bytes` from outside the caching allocator, which gives up pages if need be.
    pub fn hold<T>(&self, bytes: usize, mut get: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        if let Some(found) = self.ledger.hold(bytes, &mut get)? {
            return Ok(Some(found));
        }
        let made_room = match self.ledger.shortfall(bytes) {
            // It was the card that had no room, and it does not say by how much.
            0 => self.caching.release_up_to(bytes)? > 0,
            short => self.caching.release_exactly(short)?,
        };
        if made_room { self.ledger.hold(bytes, get) } else { Ok(None) }
    }

    fn budget(&self) -> usize {
        self.ledger.limit().unwrap_or(usize::MAX).min(self.context.info().total_bytes)
    }

    fn are_frees_coming(&self, frees: &mut Frees, bytes: usize) -> Result<bool> {
        if self.stats().live_bytes.saturating_add(bytes) > self.budget() {
            return Ok(false);
        }
        let janitor = self.context.janitor();
        if let Some((points, receipt)) = &frees.round {
            let is_leaving = receipt.is_some_and(|receipt| self.ledger.leaving() > 0 && !janitor.has_finished(receipt));
            self.context.driver().check_health()?;
            points.refresh();
            if is_leaving || points.iter().any(|point| !point.is_over()) {
                return Ok(true);
            }
        }
        // The janitor first: a pool's memory goes from there to the pool's own frees.
        let receipt = (self.ledger.leaving() > 0).then(|| janitor.receipt());
        let mut points = self.caching.unfinished();
        points.merge(&self.unfinished_pool_frees());
        points.merge(&self.unfinished_host_accessible());
        // One more attempt follows the end of a round, and may itself hand segments to the janitor.
        let had_round = frees.round.take().is_some();
        if frees.rounds < ROUNDS && (receipt.is_some() || !points.is_empty()) {
            frees.rounds += 1;
            frees.round = Some((points, receipt));
        }
        Ok(had_round || frees.round.is_some())
    }

    fn out_of_memory(&self, requested_bytes: usize) -> Error {
        let (stats, info) = (self.stats(), self.context.info());
        Error::OutOfMemory {
            device: info.id,
            requested_bytes,
            live_bytes: stats.live_bytes,
            pending_bytes: stats.pending_bytes,
            held_bytes: stats.held_bytes,
            limit_bytes: stats.limit_bytes,
            capacity_bytes: info.total_bytes,
        }
    }
}
