//! The public handle of a group, and the order of a sleep's and a wake's steps.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::saved::Saved;
use super::transfer::{Progress, Transfer};
use crate::allocator::Group;
use crate::driver::ProcessLocal;
use crate::error::Result;
use crate::primitives::Mutex;
use crate::stream::{Device, Stream, grouping};
use crate::wait::Deadline;

/// What becomes of a [`MemoryGroup`]'s contents while it sleeps.
///
/// ```
/// use tidegate::{Contents, MemoryGroup};
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let group = MemoryGroup::new(stream.device(), "cache")?;
/// let cache = group.run(|| stream.upload(&[1, 2, 3]))?;
/// group.sleep(Contents::Discard)?;
/// group.wake()?;
/// assert_eq!(stream.download(&cache)?, [0, 0, 0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to pinned memory, and back when the group wakes.
    Keep,
    /// They are lost, and the group wakes as zeros.
    Discard,
}

/// Buffers that can give up their device memory together, and take it back at the same addresses. Graphs that use them stay
/// valid. While the group sleeps, any use of them fails with [`Asleep`](crate::Error::Asleep).
///
/// ```
/// use tidegate::{Contents, Error, MemoryGroup};
///
/// let device = tidegate::Device::simulated()?;
/// let (stream, group) = (device.stream()?, MemoryGroup::new(&device, "model")?);
/// let weights = group.run(|| stream.upload(&[1.0f32, 2.0]))?;
///
/// group.sleep(Contents::Keep)?;
/// assert_eq!(device.memory_stats().held_bytes, 0);
/// assert!(matches!(stream.download(&weights), Err(Error::Asleep { .. })));
///
/// group.wake()?;
/// assert_eq!(stream.download(&weights)?, [1.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// Clones share one group, and any thread may use them. Dropping the last frees the pinned memory, and leaves the buffers awake
/// or asleep for good.
#[derive(Clone)]
pub struct MemoryGroup(Arc<ProcessLocal<Shared>>);

struct Shared {
    group: Arc<Group>,
    /// For the copies and the fills.
    stream: Stream,
    saved: Mutex<Saved>,
}

impl MemoryGroup {
    /// An empty group, which is awake. Its name appears in errors, and need not be unique. The device must have
    /// [virtual memory](crate::DeviceInfo::virtual_memory).
    pub fn new(device: &Device, name: impl Into<String>) -> Result<Self> {
        let (group, stream) = (device.allocators()?.add_group(name.into())?, device.stream()?);
        Ok(Self(Arc::new(ProcessLocal::new(Shared { group, stream, saved: Mutex::default() }))))
    }

    /// Runs `work`, and puts in the group what the calling thread allocates meanwhile on the group's device. If calls are
    /// nested, the innermost for that device counts. A future's allocation goes by the thread that first polls it.
    ///
    /// A graph that is captured inside has its temporaries in the group, and is refused a replay while that sleeps. Entering a
    /// group inside a capture gives ordinary buffers, which share no memory.
    ///
    /// These stay outside: pinned memory, every [`Source`](crate::Source) but the default, and what tidegate's own kernels
    /// rely on never to change, such as a [`DeviceGraph`](crate::DeviceGraph).
    ///
    /// A dropped buffer's memory serves the group's next request of the same size. It goes back to the driver on a
    /// [trim](Device::trim) or a sleep, when memory is short, and when the group would hold half as much again as its peak.
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        let _scope = grouping::enter(&self.0.group);
        work()
    }

    /// Runs `work` outside every group. It is for something that is made on first use, and that others share.
    pub fn outside<R>(work: impl FnOnce() -> R) -> R {
        let _scope = grouping::suspend();
        work()
    }

    /// Gives back all of the group's device memory. When this returns, other requests can have it.
    ///
    /// From the call on, new uses are refused. It then waits for:
    ///
    /// 1. other threads' calls, captures and [`borrow_raw`](Stream::borrow_raw) scopes that have the memory already;
    /// 2. the work that has been queued on the memory, by any stream of any device, replays included;
    /// 3. all the work of the streams that may use it unseen: those given to [`record_stream`](crate::Buffer::record_stream),
    ///    and those that have allocated or used it and whose raw handle another library has;
    /// 4. to keep the contents, room under the [pinned limit](crate::PinnedPool::set_limit), and the copies.
    ///
    /// The group keeps its pinned memory for the next sleep, until [`release_pinned`](Self::release_pinned).
    ///
    /// If it fails, the group is awake and whole. The exception is a driver that fails to unmap a page: the group may then be
    /// asleep and whole, and another call gives back the rest. Apart from that, a call on a sleeping group only discards its
    /// contents, if it is asked to.
    pub fn sleep(&self, contents: Contents) -> Result<()> {
        self.sleep_by("MemoryGroup::sleep", contents, Deadline::Never)
    }

    /// As [`sleep`](Self::sleep), waiting for `timeout` at most before it begins to copy.
    pub fn sleep_timeout(&self, contents: Contents, timeout: Duration) -> Result<()> {
        self.sleep_by("MemoryGroup::sleep_timeout", contents, Deadline::after(timeout))
    }

    /// Gives the group device memory again, and blocks until that has its contents or its zeros. It does nothing to a group that
    /// is awake.
    ///
    /// When memory is short, it waits as one [allocation](Stream::alloc) of all the group's pages would. If it fails, with
    /// [`OutOfMemory`](crate::Error::OutOfMemory) or otherwise, the group is asleep and whole.
    pub fn wake(&self) -> Result<()> {
        self.wake_by("MemoryGroup::wake", Deadline::Never)
    }

    /// As [`wake`](Self::wake), waiting for `timeout` at most before it begins to copy.
    pub fn wake_timeout(&self, timeout: Duration) -> Result<()> {
        self.wake_by("MemoryGroup::wake_timeout", Deadline::after(timeout))
    }

    /// Gives the [pinned pool](Device::pinned_pool) back the group's pinned memory, unless that has the contents of a live
    /// buffer. Returns its bytes. It waits for another thread's sleep or wake.
    pub fn release_pinned(&self) -> usize {
        let Ok(Shared { group, saved, .. }) = self.0.get() else { return 0 };
        let mut saved = saved.lock();
        if saved.has_contents() && group.live_bytes() > 0 { 0 } else { std::mem::take(&mut *saved).bytes() }
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        self.0.group.name()
    }

    /// The device that has its memory.
    pub fn device(&self) -> &Device {
        self.0.stream.device()
    }

    /// Whether its memory cannot be used now. That is so from the start of a sleep to the end of a wake.
    pub fn is_asleep(&self) -> bool {
        self.0.get().is_ok_and(|shared| !shared.group.is_awake())
    }

    /// The bytes that its buffers asked for, asleep or awake, with those that only graphs still have.
    pub fn bytes(&self) -> usize {
        self.0.get().map_or(0, |shared| shared.group.live_bytes())
    }

    pub(crate) fn group(&self) -> &Arc<Group> {
        &self.0.group
    }

    fn sleep_by(&self, call: &'static str, contents: Contents, deadline: Deadline) -> Result<()> {
        self.device().uncaptured(call)?;
        let Shared { group, stream, saved } = self.0.get()?;
        let (mut transition, saved) = (group.begin_sleep(deadline)?, &mut *saved.lock());
        // SAFETY: a transfer waits for its own work, and this one is dropped first.
        let mut transfer = Transfer { stream, memory: unsafe { group.freeze(&transition) }?, saved };
        let progress = match contents {
            Contents::Keep if transition.is_asleep => Progress::new(),
            Contents::Keep => transfer.save(deadline).inspect_err(|_| transfer.saved.forget())?,
            Contents::Discard => {
                transfer.saved.forget();
                Progress::new()
            }
        };
        transition.is_asleep = true;
        // SAFETY: the transition now leaves it asleep.
        let outcome = unsafe { transfer.unmap(progress) };
        transfer.memory.count_as_asleep(true);
        outcome
    }

    fn wake_by(&self, call: &'static str, deadline: Deadline) -> Result<()> {
        self.device().uncaptured(call)?;
        let Shared { group, stream, saved } = self.0.get()?;
        let Some(mut transition) = group.begin_wake(deadline)? else { return Ok(()) };
        let saved = &mut *saved.lock();
        // SAFETY: a transfer waits for its own work, and this one is dropped first.
        let mut transfer = Transfer { stream, memory: unsafe { group.freeze(&transition) }?, saved };
        // SAFETY: the transition leaves it asleep unless this succeeds.
        unsafe { transfer.restore(deadline) }?;
        transfer.saved.forget();
        transition.is_asleep = false;
        Ok(())
    }
}

impl fmt::Debug for MemoryGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryGroup")
            .field("name", &self.name())
            .field("device", &self.device().id())
            .field("is_asleep", &self.is_asleep())
            .finish()
    }
}
