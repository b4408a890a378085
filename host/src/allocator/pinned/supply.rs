//! Making room in pinned memory.

use std::ops::Range;
use std::sync::Arc;

use super::spares::Eviction;
use super::{PinnedPool, Shared};
use crate::allocator::ledger::{Held, Ledger};
use crate::allocator::pressure::{Supply, obtain};
use crate::allocator::{HostAccessibleBackend, HostAccessibleHeap};
use crate::driver::TrimScope;
use crate::error::{Error, Result};
use crate::size::MIB;
use crate::timeline::{Breadth, Context, Points, Sweep};
use crate::wait::Deadline;

/// With less than this free on the device, a refusal to pin may be for want of page tables there.
const ROOM_FOR_TABLES: usize = 64 * MIB;

impl PinnedPool {
    /// Repeats `attempt` until it gives pinned memory or nothing more can be done.
    pub(crate) fn obtain<T>(
        &self,
        bytes: usize,
        deadline: Deadline,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        obtain(&*self.0, bytes, deadline, attempt)
    }

    /// Calls `pin` for `bytes`, if the limit has room. If they cannot be had, this evicts pieces for a later attempt.
    pub(crate) fn hold<T>(&self, bytes: usize, pin: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        let found = self.hold_as_it_is(bytes, pin)?;
        if found.is_none() {
            self.0.make_room(bytes);
        }
        Ok(found)
    }

    /// As `hold`, but it evicts nothing.
    pub(super) fn hold_as_it_is<T>(
        &self,
        bytes: usize,
        mut pin: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<(T, Held)>> {
        let Shared { context, ledger, .. } = &*self.0;
        ledger.hold(bytes, || match pin()? {
            None if context.driver().free_memory()? < ROOM_FOR_TABLES
                && context.events().oom_retry.trim_for_driver(ROOM_FOR_TABLES, TrimScope::AllIdle) =>
            {
                pin()
            }
            found => Ok(found),
        })
    }

    pub(crate) fn out_of_memory(&self, bytes: usize) -> Error {
        self.0.refusal(bytes)
    }
}

impl Shared {
    /// What the limit leaves beside the live buffers, if there is a limit.
    pub(super) fn room(&self) -> Option<usize> {
        self.ledger.limit().map(|limit| limit.saturating_sub(self.live()))
    }

    pub(super) fn make_room(&self, bytes: usize) {
        if !self.cannot_fit(bytes) {
            let wanted = Some(self.ledger.shortfall(bytes)).filter(|&short| short > 0).unwrap_or(bytes);
            self.evict(|spares| spares.evict_oldest(wanted.saturating_sub(self.ledger.leaving())));
        }
    }

    /// Finds the spares whose work is over.
    pub(super) fn collect(&self, breadth: Breadth, may_ask: bool) {
        Sweep::run(breadth, |_| may_ask, |sweep| self.spares.lock().harvest(sweep));
    }

    /// Has the janitor unpin what `choose` evicts.
    pub(super) fn evict(&self, choose: impl FnOnce(&mut super::Spares) -> Vec<Eviction>) {
        let evictions = choose(&mut self.spares.lock());
        for Eviction(spare, after) in evictions {
            let (driver, spares, mut pinning) = (self.context.driver().clone(), self.spares.clone(), None);
            self.context.janitor().block_after(after, move || {
                pinning = pinning.take().or_else(|| spares.lock().remove(spare));
                // SAFETY: the piece has left the pool, has no buffer, and the janitor has waited for its work.
                pinning.as_ref().map_or(Ok(()), |pinning| unsafe { driver.free_host(pinning.mapping.host) })
            });
        }
    }

    fn slabs(&self) -> Option<Arc<HostAccessibleHeap>> {
        self.host_accessible.with_backend(HostAccessibleBackend::MappedPinned)
    }
}

impl Supply for Shared {
    fn context(&self) -> &Context {
        &self.context
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn budget(&self) -> usize {
        self.ledger.limit().unwrap_or(usize::MAX)
    }

    fn live(&self) -> usize {
        self.ledger.live_elsewhere()
    }

    fn pending(&self) -> usize {
        self.collect(Breadth::ALL, false);
        let spares = self.spares.lock();
        spares.kept_bytes - spares.idle_bytes + self.chunks.bytes() + self.ledger.leaving()
    }

    /// With no limit it is the driver that has refused, and giving it less than it lacks would be no help.
    fn cannot_fit(&self, bytes: usize) -> bool {
        bytes > self.room().unwrap_or_else(|| self.ledger.held().saturating_sub(self.live()))
    }

    fn unfinished(&self) -> Points {
        let mut work = self.spares.lock().unfinished();
        work.merge(&self.slabs().map(|slabs| slabs.unfinished()).unwrap_or_default());
        work
    }

    fn chunks_in_hand(&self) -> Range<u64> {
        self.chunks.numbers()
    }

    fn trim_caches(&self) -> Result<usize> {
        Ok(self.slabs().map_or(0, |slabs| slabs.release_idle_slabs()))
    }

    fn refusal(&self, requested_bytes: usize) -> Error {
        Error::OutOfPinnedMemory { requested_bytes, pinned_bytes: self.ledger.held(), limit_bytes: self.ledger.limit() }
    }
}
