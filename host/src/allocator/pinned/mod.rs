//! The pool of pinned host memory. Pinning takes milliseconds, and unpinning waits for the device.

mod chunks;
mod reserves;
mod spares;
mod staging;
mod supply;

use std::fmt;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use self::chunks::{Chunks, InHand};
use self::reserves::Reserves;
pub use self::spares::PAGE;
use self::spares::{Class, Moment, Pinning, Spares, rounded};
use self::staging::{HOST_FRACTION, Staged};
use super::host_accessible::HeapSlot;
use super::ledger::{Ledger, LiveBytes};
use super::pressure::{Demand, Supply, obtain, obtain_in_steps};
use super::waitlist::Kind;
use super::{Storage, Waiter};
use crate::driver::{HostCaching, HostMapping};
use crate::error::Result;
use crate::primitives::Mutex;
use crate::timeline::{Breadth, Context, Points, Queue};
use crate::wait::Deadline;

/// A device's pool of pinned host memory, from [`Device::pinned_pool`](crate::Device::pinned_pool).
///
/// Sizes are rounded up by at most a page or an eighth, so that buffers of similar sizes share
/// memory. A dropped buffer is kept, and handed out again only when the GPU has finished with it.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// drop(device.alloc_pinned::<f32>(1000)?);
/// assert_eq!(device.pinned_pool().release(), 4096);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct PinnedPool(Arc<Shared>);

/// The host memory that is pinned for a device, and the bounds on it. All of it is in `held_bytes` or `own_bytes`.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let _buffer = device.alloc_pinned::<u8>(5000)?;
/// assert_eq!(device.pinned_pool().stats().in_use_bytes, 8192);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

struct Shared {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    /// The bound on staging while no cap is set.
    default_bound: usize,
    chunks: Chunks,
    reserves: Reserves,
    own_queue: OnceCell<Arc<Queue>>,
    /// The janitor has it too.
    spares: Arc<Mutex<Spares>>,
    host_accessible: HeapSlot,
}

/// Memory out of the pool.
pub struct PinnedPiece {
    pool: PinnedPool,
    pinning: Pinning,
    /// A reserve is neither.
    live: Option<LiveBytes>,
    in_hand: Option<InHand>,
    staged: Option<Staged>,
    /// When its class was asked for before.
    last_asked: Moment,
}

/// A request, as its attempts need it.
#[derive(Clone, Copy)]
struct Asked {
    bytes: usize,
    caching: HostCaching,
    purpose: Purpose,
    last_asked: Moment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Buffer,
    /// A chunk of a blocking copy.
    Blocking,
    /// A future's chunk. It may never be polled again, so this counts as live.
    Awaited,
}

impl Asked {
    fn is_staging(self) -> bool {
        self.purpose != Purpose::Buffer
    }

    fn demand(self) -> Demand {
        let (bytes, is_write_combined) = (self.bytes, self.caching == HostCaching::WriteCombined);
        Demand { bytes, kind: Some(Kind::Pinned { bytes, is_write_combined }) }
    }
}

impl PinnedPool {
    pub(super) fn new(context: &Arc<Context>, host_accessible: &HeapSlot) -> Self {
        Self(Arc::new(Shared {
            context: context.clone(),
            ledger: Ledger::new(),
            default_bound: context.driver().share_of_host() / HOST_FRACTION,
            chunks: Chunks::default(),
            reserves: Reserves::new(),
            own_queue: OnceCell::new(),
            spares: Arc::default(),
            host_accessible: host_accessible.clone(),
        }))
    }

    /// The pinned bytes, and the bounds on them. This calls no driver.
    pub fn stats(&self) -> PinnedStats {
        self.0.collect(Breadth::NARROW, false);
        let (spares, all) = (self.0.spares.lock(), self.0.ledger.stats(0, 0));
        PinnedStats {
            in_use_bytes: all.live_bytes + self.0.chunks.bytes(),
            kept_bytes: spares.kept_bytes,
            buffer_cap_bytes: spares.buffer_cap(),
            total_cap_bytes: spares.total_cap(),
            leaving_bytes: all.pending_bytes,
            held_bytes: all.held_bytes,
            peak_held_bytes: all.peak_held_bytes,
            staging_bytes: spares.in_flight.bytes,
            staging_bound_bytes: self.0.staging_bound(&spares),
            limit_bytes: all.limit_bytes,
            own_bytes: self.0.context.driver().own_pinned_bytes() + self.0.reserves.held(),
        }
    }

    /// Sets the largest buffer that is kept. A larger one is pinned to the page, and unpinned when dropped.
    pub fn set_buffer_cap(&self, bytes: usize) {
        self.0.spares.lock().buffer_cap = Some(bytes);
        self.0.evict(Spares::evict_past_caps);
    }

    /// Sets the most that is kept in all. It does not limit the buffers in use.
    ///
    /// From now on it is also the bound on the staging in flight, at which an [upload](crate::Stream::upload_into) waits.
    pub fn set_total_cap(&self, bytes: usize) {
        self.0.spares.lock().total_cap = Some(bytes);
        self.0.evict(Spares::evict_past_caps);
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
        self.0.context().process().check()?;
        self.0.ledger.set_limit(bytes);
        if self.0.ledger.is_overdrawn() {
            self.0.trim_caches()?;
            self.0.evict(|spares| spares.evict_oldest(self.0.excess()));
        }
        Ok(())
    }

    /// Frees everything that is kept, and returns its bytes. This does not wait: the memory is unpinned
    /// in the background, and [`Device::synchronize`](crate::Device::synchronize) waits for that.
    pub fn release(&self) -> usize {
        let mut bytes = 0;
        self.0.evict(|spares| {
            bytes = spares.kept_bytes;
            spares.evict_all()
        });
        bytes
    }

    pub(super) fn reset_peak(&self) {
        self.0.ledger.reset_peaks();
    }

    /// Counts memory that is pinned outside the pool as in use, until the result is dropped.
    pub(crate) fn count_live(&self, bytes: usize) -> LiveBytes {
        self.0.ledger.count_live(bytes)
    }

    /// At least `bytes`, which is not zero, of memory that no work uses.
    pub(crate) fn take(&self, bytes: usize, caching: HostCaching, deadline: Deadline) -> Result<PinnedPiece> {
        self.0.context.process().check()?;
        self.take_as(bytes, caching, Purpose::Buffer, deadline)
    }

    /// As `take`, as a task for the reactor.
    pub(crate) async fn take_in_steps(&self, bytes: usize, waiter: Option<Waiter>) -> Result<PinnedPiece> {
        match self.ask(bytes, HostCaching::Ordinary, Purpose::Buffer) {
            (_, Some(piece)) => Ok(piece),
            (asked, None) => {
                obtain_in_steps(&*self.0, asked.demand(), Deadline::Never, waiter, || self.attempt(asked)).await
            }
        }
    }

    fn take_as(&self, bytes: usize, caching: HostCaching, purpose: Purpose, deadline: Deadline) -> Result<PinnedPiece> {
        let (asked, piece) = self.ask(bytes, caching, purpose);
        piece.map_or_else(|| obtain(&*self.0, asked.demand(), deadline, || self.attempt(asked)), Ok)
    }

    /// Notes a request, and serves it if a spare is known to be idle.
    #[inline]
    fn ask(&self, bytes: usize, caching: HostCaching, purpose: Purpose) -> (Asked, Option<PinnedPiece>) {
        let mut spares = self.0.spares.lock();
        let class = self.0.class_for(bytes, caching, &spares);
        let asked = Asked { bytes, caching, purpose, last_asked: spares.note_request(class) };
        let spare = (!self.0.ledger.turnstile.is_shut()).then(|| spares.take(class, asked.is_staging())).flatten();
        (asked, spare.map(|pinning| self.piece(pinning, asked)))
    }

    fn attempt(&self, asked: Asked) -> Result<Option<PinnedPiece>> {
        let class = self.0.class_for(asked.bytes, asked.caching, &self.0.spares.lock());
        if self.0.ledger.is_overdrawn() && self.0.cannot_fit(class.bytes) {
            return Ok(None);
        }
        for may_ask in [false, true] {
            self.0.collect(Breadth::to_save(class.bytes), may_ask);
            if let Some(pinning) = self.0.spares.lock().take(class, asked.is_staging()) {
                return Ok(Some(self.piece(pinning, asked)));
            }
        }
        let pinned =
            self.hold_as_it_is(class.bytes, || self.0.context.driver().allocate_host(class.bytes, class.caching))?;
        // Unpinning waits for every stream, so a busy piece of this class comes sooner than any room would.
        if pinned.is_none() && !self.0.spares.lock().keeps(class) {
            self.0.make_room(class.bytes);
        }
        Ok(pinned.map(|(mapping, held)| self.piece(Pinning { class, mapping, held }, asked)))
    }

    fn piece(&self, pinning: Pinning, Asked { purpose, last_asked, .. }: Asked) -> PinnedPiece {
        let (live, in_hand) = match purpose {
            Purpose::Blocking => (None, Some(self.0.chunks.count(pinning.class.bytes))),
            Purpose::Buffer | Purpose::Awaited => (Some(self.count_live(pinning.class.bytes)), None),
        };
        PinnedPiece { pool: self.clone(), pinning, live, in_hand, staged: None, last_asked }
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.stats()).finish()
    }
}

impl Shared {
    /// It is rounded up no further than there is room for, so it can change while a request waits.
    #[inline]
    fn class_for(&self, bytes: usize, caching: HostCaching, spares: &Spares) -> Class {
        let cap = spares.buffer_cap().min(self.room().unwrap_or(usize::MAX));
        Class { bytes: rounded(bytes, cap), caching, reserve: None }
    }

    /// What is held past the limit, and is not yet on its way out.
    fn excess(&self) -> usize {
        self.ledger.shortfall(0).saturating_sub(self.ledger.leaving())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.context.process().is_current() {
            self.evict(Spares::evict_all);
        }
    }
}

impl PinnedPiece {
    pub fn bytes(&self) -> usize {
        self.pinning.class.bytes
    }

    pub fn mapping(&self) -> HostMapping {
        self.pinning.mapping
    }
}

impl Storage for PinnedPiece {
    fn release(self: Box<Self>, after: Points) {
        let Self { pool: PinnedPool(shared), pinning, live, in_hand, staged, last_asked } = *self;
        if shared.context.process().is_current() {
            shared.evict(|spares| {
                let mut evictions = spares.put(pinning, after, staged, last_asked);
                evictions.extend(spares.evict_oldest(shared.excess()));
                drop((live, in_hand));
                evictions
            });
        } else {
            // A thread that a forked child lacks may have its lock.
            std::mem::forget(in_hand);
        }
    }
}
