//! The pool's public handle, and taking a piece from it and giving that back.

use std::fmt;
use std::sync::Arc;

use super::cache::{Cache, PinnedMemory, Serial};
use super::class::{Class, rounded};
use super::in_flight::Staged;
use super::space::PinnedSpace;
use crate::allocator::allocation::Storage;
use crate::allocator::host_accessible::HeapSlot;
use crate::allocator::ledger::{Held, LiveBytes};
use crate::allocator::out_of_memory::{Demand, Kind, MemorySpace, obtain, obtain_async};
use crate::allocator::work_beside::Waiter;
use crate::driver::{HostCaching, HostMapping, ProcessLocal};
use crate::error::Result;
use crate::timeline::{Breadth, Context, Points};
use crate::wait::Deadline;

/// A device's pool of pinned host memory, from [`Device::pinned_pool`](crate::Device::pinned_pool).
///
/// Sizes are rounded up by at most a page or an eighth, so that buffers of similar sizes share
/// memory. A dropped buffer is kept, and handed out again only when the GPU has finished with it.
///
/// Uploads and downloads go through the pool in chunks, up to a [bound](PinnedStats::staging_bound_bytes). So that a stalled
/// stream holds up no other, a stream with no chunk in flight may put one past a cap or the default bound, and together those
/// take at most as much as the default bound. Past a [limit](Self::set_limit), such a stream takes a reserve: there are 8 of
/// 256 KiB, and 256 for copies of up to 4 KiB. If all are taken, a copy waits until it could start, and then goes through one
/// of a few more, on a stream of the pool's own.
///
/// In a forked child the methods that cannot fail do nothing, and every figure is zero.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// drop(device.alloc_pinned::<f32>(1000)?);
/// assert_eq!(device.pinned_pool().release(), 4096);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct PinnedPool(pub(super) ProcessLocal<Arc<PinnedSpace>>);

/// The host memory that is pinned for a device, and the bounds on it. All of it is in `held_bytes` or `own_bytes`.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let _buffer = device.alloc_pinned::<u8>(5000)?;
/// assert_eq!(device.pinned_pool().stats().in_use_bytes, 8192);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinnedStats {
    /// Pinned for buffers that have not been dropped, those from [`Device::pin`](crate::Device::pin) included.
    pub in_use_bytes: usize,
    /// Pinned, and kept for later buffers.
    pub kept_bytes: usize,
    /// The largest buffer that is kept: 128 MiB unless it has been set.
    pub buffer_cap_bytes: usize,
    /// The most that is kept in all: 1 GiB unless it has been set.
    pub total_cap_bytes: usize,
    /// Pinned, and waiting to be unpinned. That waits for every stream of the device.
    pub leaving_bytes: usize,
    /// All that the limit covers: the bytes in use, kept and leaving, and the host-accessible allocator's.
    pub held_bytes: usize,
    /// The most that was held at once.
    pub peak_held_bytes: usize,
    /// The part of what is held that uploads and downloads go through, and that is not known to have been copied.
    pub staging_bytes: usize,
    /// The staging at which an upload waits for its stream: the total cap if that has been set, and otherwise an eighth of the
    /// host's memory, or of its container's, divided among the GPUs.
    pub staging_bound_bytes: usize,
    /// The most that may be held, if a limit is set.
    pub limit_bytes: Option<usize>,
    /// Pinned outside the limit: a GPU's words for progress and panics, and at most 4 MiB of reserves for the staging
    /// that the limit has no room for.
    pub own_bytes: usize,
}

/// Memory out of the pool.
pub struct PinnedPiece {
    pool: PinnedPool,
    memory: PinnedMemory,
    live: Option<LiveBytes>,
    /// Set for a chunk of a blocking copy, unless it is a reserve.
    number_in_copies: Option<u64>,
    pub(super) staged: Option<Staged>,
    /// The request for its class before this one.
    last_asked: Serial,
}

#[derive(Clone, Copy)]
struct Request {
    bytes: usize,
    caching: HostCaching,
    purpose: Purpose,
    last_asked: Serial,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Buffer,
    /// A chunk of a blocking copy.
    Blocking,
    /// A future's chunk. It may never be polled again, so this counts as live.
    Awaited,
}

impl PinnedPool {
    /// The pinned bytes, and the bounds on them. This calls no driver.
    pub fn stats(&self) -> PinnedStats {
        let Ok(space) = self.0.get() else { return PinnedStats::default() };
        space.collect(Breadth::NARROW, false);
        let (cache, all) = (space.cache.lock(), space.ledger.stats(0, 0));
        let in_reserves: usize = space.reserves.iter().map(|ledger| ledger.held()).sum();
        PinnedStats {
            in_use_bytes: all.live_bytes + cache.in_flight.in_copies.values().sum::<usize>(),
            kept_bytes: cache.kept_bytes,
            buffer_cap_bytes: cache.buffer_cap(),
            total_cap_bytes: cache.total_cap(),
            leaving_bytes: all.pending_bytes,
            held_bytes: all.held_bytes,
            peak_held_bytes: all.peak_held_bytes,
            staging_bytes: cache.in_flight.bytes,
            staging_bound_bytes: cache.total_cap.unwrap_or(space.default_bound),
            limit_bytes: all.limit_bytes,
            own_bytes: space.context.driver().own_pinned_bytes() + in_reserves,
        }
    }

    /// Sets the largest buffer that is kept. A larger one is pinned to the page, and unpinned when dropped.
    pub fn set_buffer_cap(&self, bytes: usize) {
        let Ok(space) = self.0.get() else { return };
        space.cache.lock().buffer_cap = Some(bytes);
        space.evict(Cache::evict_past_caps);
    }

    /// Sets the most that is kept in all. It does not limit the buffers in use. A full pool makes room for a size that is
    /// asked for again, by evicting what has been unused since the last time.
    ///
    /// From now on it is also the bound on the staging in flight, at which an [upload](crate::Stream::upload_into) waits.
    pub fn set_total_cap(&self, bytes: usize) {
        let Ok(space) = self.0.get() else { return };
        space.cache.lock().total_cap = Some(bytes);
        space.evict(Cache::evict_past_caps);
    }

    /// Limits the host memory that is pinned for this device, or with `None` lifts the limit.
    ///
    /// A request that does not fit evicts what is kept, and waits as one for device memory does, before it fails with
    /// [`OutOfPinnedMemory`](crate::Error::OutOfPinnedMemory). An [upload](crate::Stream::upload_into) or a download may
    /// wait for room, and never fails for want of it.
    ///
    /// ```
    /// let device = tidegate::Device::simulated()?;
    /// device.pinned_pool().set_limit(Some(1 << 20))?;
    /// assert!(device.alloc_pinned::<u8>(2 << 20).is_err());
    /// device.stream()?.upload(&vec![0u8; 2 << 20])?;
    /// assert!(device.pinned_pool().stats().peak_held_bytes <= 1 << 20);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn set_limit(&self, bytes: Option<usize>) -> Result<()> {
        let space = self.0.get()?;
        if space.ledger.set_limit(bytes) {
            space.trim_caches()?;
            space.evict(|cache| cache.evict_oldest(space.ledger.excess()));
        }
        Ok(())
    }

    /// Frees everything that is kept, and returns its bytes. The reserves go too. This does not wait: the memory is
    /// unpinned in the background, and [`Device::synchronize`](crate::Device::synchronize) waits for that.
    pub fn release(&self) -> usize {
        let Ok(space) = self.0.get() else { return 0 };
        let mut bytes = 0;
        space.evict(|cache| {
            bytes = cache.kept_bytes;
            cache.evict_all()
        });
        bytes
    }
}

impl PinnedPool {
    pub(in crate::allocator) fn new(context: &Arc<Context>, host_accessible: &HeapSlot) -> Self {
        Self(ProcessLocal::new(Arc::new(PinnedSpace::new(context, host_accessible))))
    }

    #[inline]
    pub(in crate::allocator) fn space(&self) -> &PinnedSpace {
        &self.0
    }

    /// For memory that is pinned outside the pool: repeats `attempt`, which calls `hold`, as for any request.
    pub(crate) fn obtain<T>(
        &self,
        bytes: usize,
        deadline: Deadline,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        obtain(self.space(), Demand::unique(bytes), deadline, attempt)
    }

    /// Calls `pin` for `bytes`, if the limit allows. If they cannot be had, this evicts pieces for a later attempt.
    pub(crate) fn hold<T>(&self, bytes: usize, pin: impl FnMut() -> Result<Option<T>>) -> Result<Option<(T, Held)>> {
        self.0.hold(bytes, pin)
    }

    /// Counts pinned memory as in use, until the result is dropped.
    pub(crate) fn count_live(&self, bytes: usize) -> LiveBytes {
        self.0.ledger.count_live(bytes)
    }

    /// At least `bytes`, which is not zero, of memory that no work uses.
    pub(crate) fn take(&self, bytes: usize, caching: HostCaching, deadline: Deadline) -> Result<PinnedPiece> {
        self.take_for(Purpose::Buffer, bytes, caching, deadline)
    }

    /// As `take`, as a task for the reactor.
    pub(crate) async fn take_in_steps(&self, bytes: usize, waiter: Option<Waiter>) -> Result<PinnedPiece> {
        match self.take_cached(Purpose::Buffer, bytes, HostCaching::Ordinary) {
            Ok(piece) => Ok(piece),
            Err(request) => {
                obtain_async(self.space(), request.demand(), Deadline::Never, waiter, || self.attempt(request)).await
            }
        }
    }

    pub(super) fn take_for(
        &self,
        purpose: Purpose,
        bytes: usize,
        caching: HostCaching,
        deadline: Deadline,
    ) -> Result<PinnedPiece> {
        self.take_cached(purpose, bytes, caching)
            .or_else(|request| obtain(self.space(), request.demand(), deadline, || self.attempt(request)))
    }

    /// The fast path: a piece that is known to be idle, or else the request to make attempts for.
    #[inline]
    fn take_cached(&self, purpose: Purpose, bytes: usize, caching: HostCaching) -> Result<PinnedPiece, Request> {
        let mut cache = self.0.cache.lock();
        let class = self.class_for(bytes, caching, &cache);
        let request = Request { bytes, caching, purpose, last_asked: cache.note_request(class) };
        self.0.ledger.is_fast_path_open().then(|| self.reuse(&mut cache, class, request)).flatten().ok_or(request)
    }

    fn attempt(&self, request: Request) -> Result<Option<PinnedPiece>> {
        let space = self.space();
        let class = self.class_for(request.bytes, request.caching, &space.cache.lock());
        if space.ledger.check_over_limit() && space.cannot_fit(class.bytes) {
            return Ok(None);
        }
        for may_ask in [false, true] {
            space.collect(Breadth::to_save(class.bytes), may_ask);
            if let Some(piece) = self.reuse(&mut space.cache.lock(), class, request) {
                return Ok(Some(piece));
            }
        }
        let pinned = space.try_pin(class.bytes, || space.context.driver().allocate_host(class.bytes, class.caching))?;
        // Unpinning waits for every stream, so a busy piece of this class comes sooner than an eviction would help.
        if pinned.is_none() && !space.cache.lock().keeps(class) {
            space.evict_for(class.bytes);
        }
        let memory = pinned.map(|(mapping, held)| PinnedMemory { class, mapping, held });
        Ok(memory.map(|memory| self.hand_out(&mut space.cache.lock(), memory, request)))
    }

    /// It is rounded up no further than the limit allows, so it can change while a request waits.
    #[inline]
    fn class_for(&self, bytes: usize, caching: HostCaching, cache: &Cache) -> Class {
        let cap = cache.buffer_cap().min(self.0.available().unwrap_or(usize::MAX));
        Class { bytes: rounded(bytes, cap), caching, reserve: None }
    }

    #[inline]
    fn reuse(&self, cache: &mut Cache, class: Class, request: Request) -> Option<PinnedPiece> {
        cache.take(class, request.purpose != Purpose::Buffer).map(|memory| self.hand_out(cache, memory, request))
    }

    fn hand_out(&self, cache: &mut Cache, memory: PinnedMemory, request: Request) -> PinnedPiece {
        let (live, number_in_copies) = match request.purpose {
            Purpose::Blocking => (None, Some(cache.in_flight.add_to_copies(memory.class.bytes))),
            Purpose::Buffer | Purpose::Awaited => (Some(self.count_live(memory.class.bytes)), None),
        };
        PinnedPiece { live, number_in_copies, last_asked: request.last_asked, ..PinnedPiece::uncounted(self, memory) }
    }
}

impl Request {
    fn demand(self) -> Demand {
        let is_write_combined = self.caching == HostCaching::WriteCombined;
        Demand { bytes: self.bytes, kind: Some(Kind::Pinned { is_write_combined }) }
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.stats()).finish()
    }
}

impl PinnedPiece {
    pub(super) fn uncounted(pool: &PinnedPool, memory: PinnedMemory) -> Self {
        let (pool, last_asked) = (pool.clone(), Serial::default());
        Self { pool, memory, live: None, number_in_copies: None, staged: None, last_asked }
    }

    pub fn bytes(&self) -> usize {
        self.memory.class.bytes
    }

    pub fn mapping(&self) -> HostMapping {
        self.memory.mapping
    }
}

impl Storage for PinnedPiece {
    fn release(self: Box<Self>, after: Points) {
        let Self { pool, memory, live, number_in_copies, staged, last_asked } = *self;
        let space = pool.space();
        space.evict(|cache| {
            let mut evictions = cache.put(memory, after, staged, last_asked);
            evictions.extend(cache.evict_oldest(space.ledger.excess()));
            drop(live);
            number_in_copies.inspect(|number| _ = cache.in_flight.in_copies.remove(number));
            evictions
        });
    }
}
