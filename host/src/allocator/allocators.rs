//! The front of a device's allocators: it picks the source for a request, and applies the limit and the headroom to them all.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::allocation::Allocation;
use super::caching::{Caching, Fixed};
use super::deferred_free::free_plain;
use super::driver_pool::DriverPools;
use super::host_accessible::{Backend, HeapSlot, Holder, HostAccessibleBackend, HostAccessibleHeap, HostView};
use super::ledger::{Held, Ledger, MemoryStats};
use super::memory_group::{Group, Groups};
use super::out_of_memory::{Demand, Kind, MemorySpace, Waitlist, obtain, obtain_async};
use super::pinned::PinnedPool;
use super::shareable::{self, Origin};
use super::source::Source;
use super::work_beside::Waiter;
use crate::driver::{Extent, GRANULE, RawShareable, Trim, TrimScope};
use crate::error::{Error, Result};
use crate::timeline::{Breadth, Context, Points, Queue};
use crate::wait::{Deadline, poll_until};

/// How long a driver call that is out of memory waits for a cache that may be idle. Even work that ended long ago is known to
/// have ended only when an event that is recorded now has been reached.
const TRIM_WAIT: Duration = Duration::from_millis(200);

/// All the allocators of one device.
pub struct Allocators {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    waitlist: Waitlist,
    pub caching: Caching,
    pools: DriverPools,
    pub groups: Groups,
    host_accessible: HeapSlot,
    pub pinned: PinnedPool,
}

/// # Allocating
impl Allocators {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let (ledger, host_accessible) = (Ledger::new(None), HeapSlot::default());
        let allocators = Arc::new(Self {
            context: context.clone(),
            waitlist: Waitlist::new(&ledger),
            caching: Caching::new(context, &ledger),
            pools: DriverPools::default(),
            groups: Groups::default(),
            pinned: PinnedPool::new(context, &host_accessible),
            ledger,
            host_accessible,
        });
        context.events().oom_retry.set_caches(Arc::<Self>::downgrade(&allocators));
        allocators
    }

    /// A cached piece that is known to serve `queue` at once. This calls no driver.
    #[inline(always)]
    pub fn take_cached(&self, queue: &Queue, bytes: usize) -> Option<Allocation> {
        self.caching.take_cached(queue, bytes).map(Allocation::from)
    }

    /// `bytes`, which is neither zero nor over `isize::MAX`, for work that `queue` gets from now on.
    pub fn allocate(&self, queue: &Arc<Queue>, bytes: usize, source: Source, deadline: Deadline) -> Result<Allocation> {
        let attempt = || self.attempt(queue, bytes, source, deadline);
        follow_inherited(queue, bytes, obtain(self, demand(queue, bytes, source), deadline, attempt)?)
    }

    /// Exactly `memory`, from the cache. None unless it is free, with work that `queue` follows already.
    pub fn allocate_at(&self, queue: &Queue, memory: Extent) -> Result<Option<Allocation>> {
        self.wait_for_room(memory.bytes, Deadline::Never, || {
            let is_allowed = self.enforce_limit(memory.bytes)?;
            Ok(match if is_allowed { self.caching.try_take_at(queue, memory)? } else { Fixed::NoRoom } {
                Fixed::Taken(taken) => Some(Some(taken.into())),
                Fixed::Unavailable => Some(None),
                Fixed::NoRoom => None,
            })
        })
    }

    /// As `allocate`, as a task for the reactor.
    pub async fn allocate_in_steps(
        &self,
        queue: &Arc<Queue>,
        bytes: usize,
        source: Source,
        deadline: Deadline,
        waiter: Option<Waiter>,
    ) -> Result<Allocation> {
        let attempt = || self.attempt(queue, bytes, source, Deadline::now());
        let allocation = obtain_async(self, demand(queue, bytes, source), deadline, waiter, attempt).await?;
        follow_inherited(queue, bytes, allocation)
    }

    fn attempt(
        &self,
        queue: &Arc<Queue>,
        bytes: usize,
        source: Source,
        deadline: Deadline,
    ) -> Result<Option<Allocation>> {
        match source {
            _ if !self.enforce_limit(bytes)? => Ok(None),
            Source::Caching => Ok(self.caching.try_allocate(queue, bytes, deadline)?.map(Allocation::from)),
            Source::DriverPool => match self.pools.try_allocate(self, queue, bytes)? {
                None => self.try_allocate_plain(bytes),
                found => Ok(found),
            },
            Source::Plain => self.try_allocate_plain(bytes),
            Source::Shareable => shareable::try_allocate(self, bytes),
        }
    }

    fn try_allocate_plain(&self, bytes: usize) -> Result<Option<Allocation>> {
        // The driver packs small allocations together, and gives larger ones whole pages.
        let footprint = bytes.next_multiple_of(if bytes > GRANULE / 2 { GRANULE } else { 512 });
        let Some((start, held)) = self.hold(footprint, || self.context.driver().allocate(bytes))? else {
            return Ok(None);
        };
        let (context, live) = (self.context.clone(), self.ledger.count_live(bytes));
        Ok(Some(Allocation::idle(start, move |after| {
            // SAFETY: `after` is all the work on the allocation, which has no other owner.
            unsafe { free_plain(&context, start, held, after) };
            drop(live);
        })))
    }

    /// If the limit allows `raw`, which was imported for writing, makes it the allocation of a buffer of `bytes`. That then
    /// owns it, and takes its `descriptor`.
    pub fn try_take_over(
        &self,
        raw: RawShareable,
        descriptor: &mut Option<OwnedFd>,
        bytes: usize,
    ) -> Result<Option<Allocation>> {
        let found =
            if self.enforce_limit(raw.extent.bytes)? { self.hold(raw.extent.bytes, || Ok(Some(())))? } else { None };
        Ok(found.map(|((), held)| shareable::allocation(self, raw, Origin::TakenOver(descriptor.take()), held, bytes)))
    }

    /// Repeats `attempt`, which takes `bytes` by way of `hold`, for as long as an allocation would wait.
    pub fn wait_for_room<T>(
        &self,
        bytes: usize,
        deadline: Deadline,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        obtain(self, Demand::unique(bytes), deadline, attempt)
    }

    /// As `wait_for_room`, as a task for the reactor.
    pub async fn await_room<T>(&self, bytes: usize, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        obtain_async(self, Demand::unique(bytes), Deadline::Never, None, attempt).await
    }

    /// The device's heap of host-accessible memory, made now if there is none, with the first of `backends` that works.
    pub fn host_accessible(&self, backends: &[HostAccessibleBackend]) -> Result<Arc<HostAccessibleHeap>> {
        self.host_accessible.get_or_open(self, backends)
    }

    pub fn check_backend(&self, backend: HostAccessibleBackend) -> Result<()> {
        Backend::open(backend, self).map(drop)
    }

    /// A piece of `bytes`, which is not zero, that no work uses.
    pub fn allocate_host_accessible(
        &self,
        heap: &HostAccessibleHeap,
        bytes: usize,
        holder: Holder,
        deadline: Deadline,
    ) -> Result<HostView> {
        if heap.is_device_memory() {
            heap.allocate_in(self, bytes, holder, deadline)
        } else {
            heap.allocate_in(self.pinned.space(), bytes, holder, deadline)
        }
    }
}

fn demand(queue: &Queue, bytes: usize, source: Source) -> Demand {
    Demand { bytes, kind: Some(Kind::Device { source, stream: queue.timeline() }) }
}

/// Tracking would add these waits by itself, but untracked work on this stream needs them too.
fn follow_inherited(queue: &Queue, bytes: usize, allocation: Allocation) -> Result<Allocation> {
    if let Err(error) = queue.follow_all(&allocation.inherited) {
        allocation.owner.release(Extent { start: allocation.start, bytes }, allocation.inherited);
        return Err(error);
    }
    Ok(allocation)
}

/// # Memory groups
impl Allocators {
    pub fn add_group(&self, name: String) -> Result<Arc<Group>> {
        self.groups.add(self, name)
    }

    /// As `allocate`, in a group of this device.
    pub fn allocate_in(
        &self,
        group: &Arc<Group>,
        queue: &Queue,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<Allocation> {
        group.check_awake()?;
        self.wait_for_room(bytes, deadline, || self.attempt_in(group, queue, bytes))
    }

    /// As `allocate_in`, as a task for the reactor.
    pub async fn allocate_in_group_in_steps(
        &self,
        group: &Arc<Group>,
        queue: &Queue,
        bytes: usize,
        deadline: Deadline,
        waiter: Option<Waiter>,
    ) -> Result<Allocation> {
        group.check_awake()?;
        obtain_async(self, Demand::unique(bytes), deadline, waiter, || self.attempt_in(group, queue, bytes)).await
    }

    fn attempt_in(&self, group: &Arc<Group>, queue: &Queue, bytes: usize) -> Result<Option<Allocation>> {
        if self.enforce_limit(bytes)? { group.try_allocate(self, queue, bytes) } else { Ok(None) }
    }

    /// Whether `bytes` of pages could be held now. The cache gives up memory for them if need be.
    pub fn make_room(&self, bytes: usize) -> Result<bool> {
        let driver = self.context.driver();
        let if_free = || Ok((driver.free_memory()? >= bytes || !driver.would_refuse(bytes)?).then_some(()));
        Ok(self.enforce_limit(bytes)? && self.hold(bytes, if_free)?.is_some())
    }
}

/// # Limits and statistics
impl Allocators {
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        if self.ledger.set_limit(limit) {
            self.trim()?;
            self.ledger.check_over_limit();
        }
        Ok(())
    }

    /// If more is held than the limit allows, gives back all that it can of the excess. Returns whether a request for `bytes`
    /// may go on to look for cached memory.
    fn enforce_limit(&self, bytes: usize) -> Result<bool> {
        if !self.ledger.check_over_limit() {
            return Ok(true);
        }
        self.trim_caches()?;
        self.caching.trim(self.ledger.excess())?;
        Ok(!self.ledger.check_over_limit() || !self.cannot_fit(bytes.next_multiple_of(GRANULE)))
    }

    pub fn set_headroom(&self, bytes: usize) -> Result<()> {
        let short = bytes.saturating_sub(self.context.driver().free_memory()?);
        self.ledger.set_headroom(bytes);
        if short > 0 {
            self.caching.trim(short.saturating_sub(self.trim_caches()?))?;
        }
        Ok(())
    }

    pub fn set_driver_pool_cap(&self, cap: Option<usize>) -> Result<()> {
        self.pools.set_cap(self, cap)
    }

    /// Gives back all the device memory that is idle, and returns its bytes.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.caching.trim(usize::MAX)? + self.trim_caches()?)
    }

    pub fn stats(&self) -> MemoryStats {
        let ((live, pending), (pending_in_groups, sleeping_bytes)) = (self.caching.usage(), self.groups.usage());
        MemoryStats { sleeping_bytes, ..self.ledger.stats(live, pending + pending_in_groups) }
    }

    /// The most that one request could get, once the pending frees have gone through.
    pub fn room(&self) -> Result<usize> {
        let within_reach = self.context.driver().free_memory()? + self.ledger.held();
        Ok(within_reach.saturating_sub(self.ledger.headroom()).min(self.budget()).saturating_sub(self.in_use()))
    }

    pub fn reset_peaks(&self) {
        self.ledger.reset_peaks();
        self.pinned.space().ledger.reset_peaks();
    }

    /// The bytes that count against the limit for as long as the live buffers live.
    fn in_use(&self) -> usize {
        if self.context.info().virtual_memory { self.caching.touched_in_all_sources() } else { self.live() }
    }

    fn heap_in_device_memory(&self) -> Option<Arc<HostAccessibleHeap>> {
        self.host_accessible.with_backend(HostAccessibleBackend::GdrCopy)
    }
}

impl MemorySpace for Allocators {
    fn context(&self) -> &Arc<Context> {
        &self.context
    }

    fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    fn waitlist(&self) -> &Waitlist {
        &self.waitlist
    }

    fn hold<T>(&self, bytes: usize, get: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        self.caching.hold_for_other_source(bytes, get)
    }

    fn trim_caches(&self) -> Result<usize> {
        Ok(self.pools.trim()? + self.groups.trim()? + self.heap_in_device_memory().map_or(0, |heap| heap.trim()))
    }

    fn budget(&self) -> usize {
        let card = self.context.info().total_bytes.saturating_sub(self.ledger.headroom());
        self.ledger.limit().unwrap_or(usize::MAX).min(card)
    }

    fn live(&self) -> usize {
        self.caching.live_in_all_sources()
    }

    fn pending(&self) -> usize {
        self.stats().pending_bytes
    }

    fn cannot_fit(&self, bytes: usize) -> bool {
        self.in_use().saturating_add(bytes) > self.budget()
    }

    fn unfinished(&self) -> Points {
        let mut work = self.caching.unfinished();
        work.merge(&self.pools.unfinished());
        work.merge(&self.groups.unfinished());
        work.merge(&self.heap_in_device_memory().map(|heap| heap.unfinished()).unwrap_or_default());
        work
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
        _ = poll_until(Deadline::after(TRIM_WAIT), "memory", || {
            self.caching.collect(Breadth::ALL, |_| may_ask);
            let released = self.caching.release_up_to(bytes)? + if may_ask { self.trim_caches()? } else { 0 };
            // What goes by way of the reclaimer is no help until it has gone.
            let is_leaving = self.ledger.leaving() > 0;
            has_given = released > 0 && !is_leaving || self.ledger.held() < held;
            Ok(has_given || !is_leaving && (!may_ask || self.unfinished().is_empty()))
        });
        has_given
    }
}
