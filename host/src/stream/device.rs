//! A device: its facts, and its memory as a whole.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::capturing;
use crate::allocator::{Allocators, MemoryStats, PinnedPool};
use crate::driver::{DeviceInfo, DriverCalls, ProcessLocal, RawStream, StreamSerial};
use crate::error::Result;
use crate::id::DeviceId;
use crate::primitives::Mutex;
use crate::timeline::{Context, Queue};
use crate::wait::Deadline;

/// A GPU, or a simulated one. Clones share one state, and any thread may use them with no set-up.
///
/// ```
/// let device = tidegate::Device::simulated()?; // or Device::from_env(), Device::cuda(0)
/// let stream = device.stream()?;
/// let numbers = stream.upload(&[1, 2, 3])?;
/// assert_eq!(stream.download(&numbers)?, [1, 2, 3]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(super) Arc<ProcessLocal<State>>);

pub(super) struct State {
    context: Arc<Context>,
    allocators: Arc<Allocators>,
    pub default_queue: Arc<Queue>,
    /// The streams that threads have returned, the latest last.
    pub returned_queues: Mutex<Vec<Arc<Queue>>>,
    foreign_queues: Mutex<ForeignQueues>,
    /// tidegate's own kernels, whose type belongs to a layer above this one.
    kernels: Box<dyn Any + Send + Sync>,
}

/// For each of other libraries' handles, the latest stream that had it. One seen only under capture has no serial yet.
type ForeignQueues = HashMap<RawStream, (Option<StreamSerial>, Arc<Queue>)>;

/// # Facts, limits and statistics
impl Device {
    pub(crate) fn new(context: Arc<Context>, kernels: impl Any + Send + Sync) -> Self {
        // SAFETY: the default stream belongs to whichever device is asked, and is never destroyed.
        let default_queue = Arc::new(unsafe { Queue::adopt(&context, RawStream::DEFAULT) });
        let (allocators, kernels) = (Allocators::new(&context), Box::new(kernels));
        Self(Arc::new(ProcessLocal::new(State {
            context,
            allocators,
            default_queue,
            returned_queues: Mutex::default(),
            foreign_queues: Mutex::default(),
            kernels,
        })))
    }

    #[inline]
    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// The context, for a public call that queues work or takes a lock. It fails in a forked child.
    #[inline]
    pub(crate) fn enter(&self) -> Result<&Arc<Context>> {
        Ok(&self.0.get()?.context)
    }

    #[inline]
    pub(crate) fn allocators(&self) -> Result<&Allocators> {
        Ok(&self.0.get()?.allocators)
    }

    /// As `enter`, for a `call` that a graph cannot hold, such as a wait.
    pub(crate) fn uncaptured(&self, call: &'static str) -> Result<&Arc<Context>> {
        capturing::refuse(call).and_then(|()| self.enter())
    }

    pub(crate) fn foreign_queues(&self) -> &Mutex<ForeignQueues> {
        &self.0.foreign_queues
    }

    pub(crate) fn kernels<K: Any>(&self) -> &K {
        self.0.kernels.downcast_ref().expect("a device is opened with its kernels")
    }

    /// Which device this is.
    #[inline]
    pub fn id(&self) -> DeviceId {
        self.info().id
    }

    /// What the device is and has.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        self.context().info()
    }

    /// Blocks until the work queued so far on every stream that tidegate knows has finished, and
    /// the memory that was being freed in the background has gone.
    pub fn synchronize(&self) -> Result<()> {
        self.uncaptured("Device::synchronize")?.synchronize(Deadline::Never)
    }

    /// As [`synchronize`](Self::synchronize), for `timeout` at most.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.uncaptured("Device::synchronize_timeout")?.synchronize(Deadline::after(timeout))
    }

    /// What tidegate holds of the device's memory. This calls no driver. In a forked child, it is all zero.
    pub fn memory_stats(&self) -> MemoryStats {
        self.allocators().map(Allocators::stats).unwrap_or_default()
    }

    /// Starts the peaks in [`memory_stats`](Self::memory_stats) and [`PinnedPool::stats`] again from the present figures.
    pub fn reset_peaks(&self) {
        _ = self.allocators().map(Allocators::reset_peaks);
    }

    /// The bytes of the device that no program holds, as the driver reports them.
    pub fn free_memory(&self) -> Result<usize> {
        self.context().driver().free_memory()
    }

    /// Limits the device memory that tidegate holds from all sources, or with `None` lifts the limit.
    ///
    /// The caching allocator holds whole pages, of 2 MiB, so a smaller limit fits nothing.
    /// If more is held already, the caches are trimmed, and only requests that fit under the new limit are served.
    pub fn set_memory_limit(&self, bytes: Option<usize>) -> Result<()> {
        self.allocators()?.set_limit(bytes)
    }

    /// Leaves this much of the device free for other libraries, such as cuBLAS or NCCL, which cannot make the caches give way.
    ///
    /// tidegate takes no memory from the driver that would leave less free, and now gives back what is idle until that
    /// much is. It starts at zero.
    pub fn set_headroom(&self, bytes: usize) -> Result<()> {
        self.allocators()?.set_headroom(bytes)
    }

    /// Gives the driver back the device memory and the events that are cached and idle, and returns
    /// the bytes. It does not wait, so memory behind unfinished work stays. Pinned memory has
    /// [`PinnedPool::release`].
    ///
    /// It also resets the caching allocator's choice between growing and moving pages.
    pub fn trim(&self) -> Result<usize> {
        let bytes = self.allocators()?.trim()?;
        self.context().trim_events();
        Ok(bytes)
    }

    /// Makes a new driver pool of at most `bytes` the device's current one, for the whole process.
    /// `None` goes back to the device's default pool.
    pub fn set_driver_pool_cap(&self, bytes: Option<usize>) -> Result<()> {
        self.allocators()?.set_driver_pool_cap(bytes)
    }

    /// The pool that this device's pinned buffers come from.
    pub fn pinned_pool(&self) -> &PinnedPool {
        &self.0.allocators.pinned
    }

    /// The driver calls made for this device so far.
    pub fn driver_calls(&self) -> DriverCalls {
        self.context().driver().calls().read()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.id()).finish()
    }
}

/// The identity and the product name: `cuda:0 (NVIDIA H100 80GB HBM3)`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.info().name)
    }
}
