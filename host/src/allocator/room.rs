//! Making room in device memory: for one source at the cost of the others, and for the driver itself.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::{Held, Ledger};
use super::pressure::Supply;
use super::{Allocators, HostAccessibleBackend, HostAccessibleHeap};
use crate::driver::{GRANULE, Trim, TrimScope};
use crate::error::{Error, Result};
use crate::timeline::{Breadth, Context, Points};
use crate::wait::{Deadline, poll_until};

/// How long a driver call that is out of memory waits for a cache that may be idle. Work that ended long ago is known
/// to have only when an event recorded now has been reached.
const RELIEF_WAIT: Duration = Duration::from_millis(200);

impl Allocators {
    /// Calls `get` for `bytes` from outside the caching allocator, which gives up pages if need be.
    pub fn hold<T>(&self, bytes: usize, mut get: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        // With headroom, the driver's free memory must be read and used in one step.
        if (bytes == 0 || self.ledger.headroom() == 0)
            && let Some(found) = self.ledger.hold(bytes, &mut get)?
        {
            return Ok(Some(found));
        }
        for breadth in [Breadth::to_save(bytes), Breadth::ALL] {
            self.caching.collect(breadth, |_| true);
            if let Some(found) = self.caching.with_room(bytes, || self.ledger.hold(bytes, &mut get))? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Under a limit that is lower than what is held, gives back all that it can of the excess. Returns whether a request
    /// for `bytes` may then go on to look for memory that is cached.
    pub(super) fn admits(&self, bytes: usize) -> Result<bool> {
        if !self.ledger.is_overdrawn() {
            return Ok(true);
        }
        self.trim_caches()?;
        self.caching.collect(Breadth::ALL, |_| true);
        self.caching.release_up_to(self.ledger.shortfall(0).saturating_sub(self.ledger.leaving()))?;
        Ok(!self.ledger.is_overdrawn() || !self.cannot_fit(bytes.next_multiple_of(GRANULE)))
    }

    /// The most that one request could get, once the pending frees have gone through.
    pub fn room(&self) -> Result<usize> {
        let within_reach = self.context.driver().free_memory()? + self.ledger.held();
        Ok(within_reach.saturating_sub(self.ledger.headroom()).min(self.budget()).saturating_sub(self.in_use()))
    }

    fn in_use(&self) -> usize {
        if self.context.info().virtual_memory { self.caching.touched_everywhere() } else { self.live() }
    }

    fn heap_in_device_memory(&self) -> Option<Arc<HostAccessibleHeap>> {
        self.host_accessible.with_backend(HostAccessibleBackend::GdrCopy)
    }
}

impl Supply for Allocators {
    fn context(&self) -> &Context {
        &self.context
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn budget(&self) -> usize {
        let card = self.context.info().total_bytes.saturating_sub(self.ledger.headroom());
        self.ledger.limit().unwrap_or(usize::MAX).min(card)
    }

    fn live(&self) -> usize {
        self.caching.live_everywhere()
    }

    fn pending(&self) -> usize {
        self.stats().pending_bytes
    }

    fn cannot_fit(&self, bytes: usize) -> bool {
        self.in_use().saturating_add(bytes) > self.budget()
    }

    fn unfinished(&self) -> Points {
        let mut work = self.caching.unfinished();
        work.merge(&self.unfinished_pool_frees());
        work.merge(&self.heap_in_device_memory().map(|heap| heap.unfinished()).unwrap_or_default());
        work
    }

    fn trim_caches(&self) -> Result<usize> {
        Ok(self.trim_driver_pools()? + self.heap_in_device_memory().map_or(0, |heap| heap.release_idle_slabs()))
    }

    fn refusal(&self, requested_bytes: usize) -> Error {
        let (stats, info) = (self.stats(), self.context.info());
        Error::OutOfMemory {
            device: info.id,
            requested_bytes,
            live_bytes: stats.live_bytes,
            pending_bytes: stats.pending_bytes,
            held_bytes: stats.held_bytes,
            limit_bytes: stats.limit_bytes,
            capacity_bytes: info.total_bytes,
            headroom_bytes: stats.headroom_bytes,
        }
    }
}

impl Trim for Allocators {
    fn trim_for_driver(&self, bytes: usize, scope: TrimScope) -> bool {
        let (held, may_ask) = (self.ledger.held(), scope == TrimScope::AllIdle);
        let mut has_given = false;
        _ = poll_until(Deadline::after(RELIEF_WAIT), "memory", || {
            self.caching.collect(Breadth::ALL, |_| may_ask);
            let released = self.caching.release_up_to(bytes)? + if may_ask { self.trim_caches()? } else { 0 };
            // What goes by way of the janitor is no help until it has gone.
            let is_leaving = self.ledger.leaving() > 0;
            has_given = released > 0 && !is_leaving || self.ledger.held() < held;
            Ok(has_given || !is_leaving && (!may_ask || self.unfinished().is_empty()))
        });
        has_given
    }
}
