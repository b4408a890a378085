//! Where memory comes from, and where it goes when a buffer is dropped.
//!
//! Every source of device memory shares one [`Ledger`] and one out-of-memory sequence (`pressure`).
//! A source hands out addresses with the unfinished work that they come with, and takes them back
//! with the unfinished work that they leave with; what happens in between is `memory`'s business.

mod beside;
mod caching;
mod driver_pool;
mod host_accessible;
mod ledger;
mod observer;
mod pinned;
mod placement;
mod plain;
mod pressure;
mod room;
mod shareable;
mod turnstile;
mod unfinished;
mod waitlist;

use std::sync::Arc;
use std::time::Duration;

pub use beside::{Awaitable, Awaited, Role, Waiter, WorkBeside, WorkGuard};
pub use host_accessible::{Holder, HostAccessibleBackend, HostAccessibleHeap, HostAccessiblePiece, HostView};
pub use ledger::{Held, LiveBytes, MemoryStats};
pub use observer::{Observer, SizeClass};
pub use pinned::{PAGE as PINNED_PAGE, PinnedPiece, PinnedPool, PinnedStats};
pub use placement::{ALIGNMENT, FreeRuns};
pub use shareable::{Shareable, ShareableId};

pub use self::caching::CachedPiece;
use self::caching::{Caching, Request, Taken};
use self::driver_pool::DriverPools;
use self::host_accessible::HeapSlot;
use self::ledger::Ledger;
use self::pressure::{Demand, Supply, obtain, obtain_in_steps};
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Breadth, Context, Points, Queue};
use crate::wait::Deadline;

/// Where a buffer's device memory comes from. The device's limit covers them all.
///
/// ```
/// use tidegate::{AllocOptions, Source};
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let buffer = stream.alloc_with::<f32>(1000, AllocOptions::new().source(Source::DriverPool))?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// tidegate's caching allocator.
    #[default]
    Caching,
    /// The device's current driver pool, in stream order, as `cudaMallocAsync` uses. If the pool
    /// cannot serve, a plain allocation does.
    DriverPool,
    /// A plain allocation, as from `cudaMalloc`, for libraries that need one. It is slow to make,
    /// and is freed in the background.
    Plain,
    /// One that a [`Link`](crate::Link) can give another process. It is whole pages of 2 MiB, and an allocation of its
    /// own, so sharing it exposes no neighbour. It is slow to make, so keep it.
    Shareable,
}

/// Memory that knows how to give itself back.
pub trait Storage: Send + Sync {
    /// Gives the memory back without waiting. It is in use until `after` has finished.
    fn release(self: Box<Self>, after: Points);

    fn as_shareable(&self) -> Option<&Shareable> {
        None
    }
}

/// What keeps some memory allocated.
pub enum Owner {
    /// The common case, which needs no box.
    Cached(CachedPiece),
    Other(Box<dyn Storage>),
}

impl Owner {
    /// Gives back `memory`, which is exactly what was asked for. It is in use until `after` has finished.
    #[inline(always)]
    pub fn release(self, memory: Extent, after: Points) {
        match self {
            Self::Cached(piece) => piece.release(memory, after),
            Self::Other(storage) => storage.release(after),
        }
    }
}

impl<S: Storage + 'static> From<Box<S>> for Owner {
    fn from(storage: Box<S>) -> Self {
        Self::Other(storage)
    }
}

pub struct Allocation {
    pub start: DeviceAddress,
    /// The work that any use of the memory must come after.
    pub inherited: Points,
    pub owner: Owner,
}

impl From<Taken> for Allocation {
    #[inline]
    fn from(Taken { piece, start, inherited }: Taken) -> Self {
        Self { start, inherited, owner: Owner::Cached(piece) }
    }
}

/// All the allocators of one device.
pub struct Allocators {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    caching: Caching,
    pools: Mutex<DriverPools>,
    host_accessible: HeapSlot,
    pub pinned: PinnedPool,
}

impl Allocators {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let (ledger, host_accessible) = (Ledger::new(), HeapSlot::default());
        let (caching, pinned) = (Caching::new(context, &ledger), PinnedPool::new(context, &host_accessible));
        let pools = Mutex::default();
        let allocators = Arc::new(Self { context: context.clone(), ledger, caching, pools, host_accessible, pinned });
        context.events().oom_retry.set_caches(Arc::<Self>::downgrade(&allocators));
        allocators
    }

    /// A cached piece that is known to serve `queue` at once. This calls no driver.
    #[inline(always)]
    pub fn take_cached(&self, queue: &Queue, bytes: usize) -> Option<Allocation> {
        if !self.context.process().is_current() {
            return None;
        }
        self.caching.take_cached(queue, bytes).map(Allocation::from)
    }

    /// `bytes`, which is neither zero nor over `isize::MAX`, for work that `queue` gets from now on.
    pub fn allocate(&self, queue: &Arc<Queue>, bytes: usize, source: Source, deadline: Deadline) -> Result<Allocation> {
        self.context.process().check()?;
        let demand = Demand::on_device(queue, bytes, source);
        let allocation = obtain(self, demand, deadline, || self.attempt(queue, bytes, source, deadline))?;
        Self::make_ready(queue, bytes, allocation)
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
        let attempt = || self.attempt(queue, bytes, source, Deadline::after(Duration::ZERO));
        let demand = Demand::on_device(queue, bytes, source);
        Self::make_ready(queue, bytes, obtain_in_steps(self, demand, deadline, waiter, attempt).await?)
    }

    fn attempt(
        &self,
        queue: &Arc<Queue>,
        bytes: usize,
        source: Source,
        deadline: Deadline,
    ) -> Result<Option<Allocation>> {
        match source {
            _ if !self.admits(bytes)? => Ok(None),
            Source::Caching => Ok(self.caching.take_anyhow(Request { queue, bytes, deadline })?.map(Allocation::from)),
            Source::DriverPool => {
                self.try_driver_pool(queue, bytes)?.map_or_else(|| self.try_plain(bytes), |found| Ok(Some(found)))
            }
            Source::Plain => self.try_plain(bytes),
            Source::Shareable => self.try_shareable(bytes),
        }
    }

    /// Tracking would add these waits by itself, but untracked work on this stream needs them too.
    fn make_ready(queue: &Queue, bytes: usize, allocation: Allocation) -> Result<Allocation> {
        match queue.follow_all(&allocation.inherited) {
            Ok(()) => Ok(allocation),
            Err(error) => {
                allocation.owner.release(Extent { start: allocation.start, bytes }, allocation.inherited);
                Err(error)
            }
        }
    }

    pub fn stats(&self) -> MemoryStats {
        let (live, pending) = self.caching.usage();
        self.ledger.stats(live, pending)
    }

    /// Tells `observer` of the memory that the caching allocator has, and of every change. Only the first is kept.
    pub fn observe(&self, observer: &'static dyn Observer) -> Result<()> {
        self.ledger.observer.set(observer).map_or(Ok(()), |()| self.caching.introduce())
    }

    /// Aligns the caching allocator's pieces to `bytes`. Returns false if it is too late.
    pub fn align_to(&self, bytes: usize) -> bool {
        self.caching.align_to(bytes)
    }

    /// The work on free memory that is not known to have finished.
    pub fn pending_work(&self) -> Points {
        self.unfinished()
    }

    pub fn refusal_of(&self, bytes: usize) -> Error {
        self.refusal(bytes)
    }

    pub fn reset_peaks(&self) {
        self.ledger.reset_peaks();
        self.pinned.reset_peak();
    }

    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        self.context.process().check()?;
        self.ledger.set_limit(limit);
        if self.ledger.is_overdrawn() {
            self.trim()?;
            self.ledger.is_overdrawn();
        }
        Ok(())
    }

    pub fn set_headroom(&self, bytes: usize) -> Result<()> {
        let short = bytes.saturating_sub(self.context.driver().free_memory()?);
        self.ledger.set_headroom(bytes);
        if short > 0 {
            let short = short.saturating_sub(self.trim_caches()?);
            self.caching.collect(Breadth::ALL, |_| true);
            self.caching.release_up_to(short)?;
        }
        Ok(())
    }

    /// Gives back all the device memory that is idle, and returns its bytes.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.trim_up_to(usize::MAX)? + self.trim_caches()?)
    }

    /// As `trim`, for `bytes` of the caching allocator's.
    pub fn trim_up_to(&self, bytes: usize) -> Result<usize> {
        self.context.process().check()?;
        self.caching.collect(Breadth::ALL, |_| true);
        self.caching.release_up_to(bytes)
    }
}
