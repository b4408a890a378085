//! Pinned memory under its limit: what is pending, and what to evict when a request does not fit.

use std::ops::Range;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::cache::{Cache, Eviction};
use super::class::Reserve;
use crate::allocator::host_accessible::{HeapSlot, HostAccessibleBackend, HostAccessibleHeap};
use crate::allocator::ledger::{Held, Ledger};
use crate::allocator::out_of_memory::{MemorySpace, Waitlist};
use crate::driver::TrimScope;
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::size::MIB;
use crate::timeline::{Breadth, Context, Points, Queue, Sweep};

/// With less than this free on the device, a refusal to pin may be for want of page tables there.
const ROOM_FOR_TABLES: usize = 64 * MIB;

/// With no cap set, the bound on staging is this fraction of the device's share of the host's memory.
const HOST_FRACTION: usize = 8;

pub struct PinnedSpace {
    pub context: Arc<Context>,
    pub ledger: Arc<Ledger>,
    /// The reclaimer has it too.
    pub cache: Arc<Mutex<Cache>>,
    waitlist: Waitlist,
    host_accessible: HeapSlot,
    /// The bound on staging while no cap is set.
    pub default_bound: usize,
    /// A ledger for each kind of reserve.
    pub reserves: [Arc<Ledger>; Reserve::ALL.len()],
    /// The threads that wait for a `Reserve::Blocking`.
    pub reserve_waitlist: Waitlist,
    pub own_queue: OnceCell<Arc<Queue>>,
}

impl PinnedSpace {
    pub fn new(context: &Arc<Context>, host_accessible: &HeapSlot) -> Self {
        let ledger = Ledger::new(None);
        let reserves = Reserve::ALL.map(|reserve| Ledger::new(Some(reserve.count() * reserve.bytes())));
        Self {
            context: context.clone(),
            cache: Arc::default(),
            waitlist: Waitlist::new(&ledger),
            ledger,
            host_accessible: host_accessible.clone(),
            default_bound: context.driver().share_of_host() / HOST_FRACTION,
            reserve_waitlist: Waitlist::new(&reserves[Reserve::Blocking as usize]),
            reserves,
            own_queue: OnceCell::new(),
        }
    }

    /// What the limit leaves beside the live buffers, if there is a limit.
    pub fn available(&self) -> Option<usize> {
        self.ledger.limit().map(|limit| limit.saturating_sub(self.live()))
    }

    /// Calls `pin` for `bytes`, if the limit allows them with no eviction.
    pub fn try_pin<T>(&self, bytes: usize, mut pin: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        self.ledger.hold(bytes, || match pin()? {
            None if self.context.driver().free_memory()? < ROOM_FOR_TABLES
                && self.context.events().oom_retry.trim_for_driver(ROOM_FOR_TABLES, TrimScope::AllIdle) =>
            {
                pin()
            }
            found => Ok(found),
        })
    }

    /// Evicts enough for a later attempt at `bytes` to succeed, unless they cannot fit anyway.
    pub fn evict_for(&self, bytes: usize) {
        if !self.cannot_fit(bytes) {
            let wanted = Some(self.ledger.shortfall(bytes)).filter(|&short| short > 0).unwrap_or(bytes);
            self.evict(|cache| cache.evict_oldest(wanted.saturating_sub(self.ledger.leaving())));
        }
    }

    /// Has the reclaimer unpin what `choose` evicts.
    pub fn evict(&self, choose: impl FnOnce(&mut Cache) -> Vec<Eviction>) {
        let evictions = choose(&mut self.cache.lock());
        for Eviction(serial, after) in evictions {
            let (driver, cache, mut memory) = (self.context.driver().clone(), self.cache.clone(), None);
            self.context.reclaimer().block_after(after, move || {
                memory = memory.take().or_else(|| cache.lock().remove(serial));
                // SAFETY: the piece has left the pool, has no buffer, and the reclaimer has waited for its work.
                memory.as_ref().map_or(Ok(()), |memory| unsafe { driver.free_host(memory.mapping.host) })
            });
        }
    }

    /// Finds the cached pieces whose work is over.
    pub fn collect(&self, breadth: Breadth, may_ask: bool) {
        Sweep::run(breadth, |_| may_ask, |sweep| self.cache.lock().harvest(sweep));
    }

    fn slabs(&self) -> Option<Arc<HostAccessibleHeap>> {
        self.host_accessible.with_backend(HostAccessibleBackend::MappedPinned)
    }
}

impl MemorySpace for PinnedSpace {
    fn context(&self) -> &Arc<Context> {
        &self.context
    }

    fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    fn waitlist(&self) -> &Waitlist {
        &self.waitlist
    }

    fn hold<T>(&self, bytes: usize, pin: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        let found = self.try_pin(bytes, pin)?;
        if found.is_none() {
            self.evict_for(bytes);
        }
        Ok(found)
    }

    fn trim_caches(&self) -> Result<usize> {
        Ok(self.slabs().map_or(0, |slabs| slabs.trim()))
    }

    fn budget(&self) -> usize {
        self.ledger.limit().unwrap_or(usize::MAX)
    }

    fn live(&self) -> usize {
        self.ledger.live_elsewhere()
    }

    fn pending(&self) -> usize {
        self.collect(Breadth::ALL, false);
        let cache = self.cache.lock();
        cache.kept_bytes - cache.idle_bytes + cache.in_flight.in_copies.values().sum::<usize>() + self.ledger.leaving()
    }

    /// With no limit it is the driver that has refused, and giving it less than it lacks would be no help.
    fn cannot_fit(&self, bytes: usize) -> bool {
        bytes > self.available().unwrap_or_else(|| self.ledger.held().saturating_sub(self.live()))
    }

    fn unfinished(&self) -> Points {
        let mut work = self.cache.lock().unfinished();
        work.merge(&self.slabs().map(|slabs| slabs.unfinished()).unwrap_or_default());
        work
    }

    fn chunks_in_copies(&self) -> Range<u64> {
        self.cache.lock().in_flight.numbers_in_copies()
    }

    fn refusal(&self, requested_bytes: usize) -> Error {
        Error::OutOfPinnedMemory { requested_bytes, pinned_bytes: self.ledger.held(), limit_bytes: self.ledger.limit() }
    }
}

impl Drop for PinnedSpace {
    fn drop(&mut self) {
        self.evict(Cache::evict_all);
    }
}
