//! The methods of `Stream` and `Device` that make buffers.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::element::bytes_of;
use super::growable::GrowableBuffer;
use super::owned::{Buffer, OnDevice};
use super::pinned::PinnedBuffer;
use super::span::Span;
use super::temporary;
use crate::allocator::{Awaited, Group, Source, Waiter, WorkGuard};
use crate::driver::{HostCaching, Place};
use crate::error::{Refused, Result};
use crate::stream::{Device, Stream, capturing, grouping};
use crate::wait::Deadline;

/// Where an allocation comes from, and how long it may wait for room.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{AllocOptions, Source};
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let options = AllocOptions::new().source(Source::Plain).timeout(Duration::from_secs(1));
/// let buffer = stream.alloc_with::<f32>(1000, options)?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AllocOptions {
    source: Source,
    timeout: Option<Duration>,
}

impl AllocOptions {
    /// From the caching allocator, waiting for as long as room may come.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the memory comes from.
    pub fn source(self, source: Source) -> Self {
        Self { source, ..self }
    }

    /// How long to wait for pending frees and for work beside, before failing with
    /// [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    fn deadline(self) -> Deadline {
        self.timeout.map_or(Deadline::Never, Deadline::after)
    }
}

/// # Allocating
impl Stream {
    /// A buffer of `len` elements from the caching allocator, aligned to 256 bytes. **Its contents are
    /// stale**: whatever an earlier buffer left there.
    ///
    /// When memory is short, this blocks while room may come: until pending frees have finished, and
    /// inside [`WorkGuard::run`](crate::WorkGuard::run), while there is work beside.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, AllocOptions::new())
    }

    /// As [`alloc`](Self::alloc), for a buffer that work on this stream is about to use, even if another library is capturing it.
    ///
    /// That library's graph cannot wait for the earlier work that cached memory may have, and so refuses such a buffer. This gives
    /// it one with none. To know when, it asks the driver about a stream whose handle is known outside, as every launch there does.
    #[inline]
    pub fn alloc_scratch<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        if len == 0 || capturing::is_on() || grouping::is_on() || !self.queue().is_driver_captured()? {
            return self.alloc(len);
        }
        self.at_once().and_then(|now| now.finish(now.alloc(len)?))
    }

    /// As [`alloc`](Self::alloc), but it never blocks the host: it fails instead. So it can fail although the request fits,
    /// if the memory is behind unfinished work or is due to an older request.
    #[inline]
    pub fn try_alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, AllocOptions::new().timeout(Duration::ZERO))
    }

    /// As [`alloc`](Self::alloc), from another source or with a timeout.
    // The whole cached path is inlined into this, and the rest kept out of it, because passing its
    // pieces from call to call through memory is slow.
    #[inline(never)]
    pub fn alloc_with<T: Pod>(&self, len: usize, options: AllocOptions) -> Result<Buffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        if !capturing::is_on()
            && let Some(span) = self.take_cached(bytes, options)
        {
            return Ok(Buffer::new(span, OnDevice(())));
        }
        self.alloc_slowly(bytes, options).map(|span| Buffer::new(span, OnDevice(())))
    }

    /// As [`alloc_with`](Self::alloc_with), as a future. A thread's role does not follow a task, so to wait for work
    /// beside, pass the guard of the work that this is part of.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let buffer = stream.alloc_async::<f32>(1000, tidegate::AllocOptions::new(), None).await?;
    /// # Ok::<(), tidegate::Error>(()) }).unwrap();
    /// ```
    pub async fn alloc_async<T: Pod>(
        &self,
        len: usize,
        options: AllocOptions,
        work: Option<&WorkGuard>,
    ) -> Result<Buffer<T>> {
        let (bytes, _) = (bytes_of::<T>(len)?, self.uncaptured("alloc_async")?);
        if bytes == 0 {
            return self.alloc(0);
        } else if let Some(span) = self.take_cached(bytes, options) {
            return Ok(Buffer::new(span, OnDevice(())));
        }
        let (deadline, group) = (options.deadline(), self.group_for(options));
        let request = |waiter| {
            let (stream, group) = (self.clone(), group.clone());
            async move {
                let (allocators, queue) = (stream.device().allocators()?, stream.queue());
                let allocation = match &group {
                    Some(group) => allocators.allocate_in_group_in_steps(group, queue, bytes, deadline, waiter).await,
                    None => allocators.allocate_in_steps(queue, bytes, options.source, deadline, waiter).await,
                };
                Ok(Buffer::new(Span::on(&stream, allocation?, bytes).in_group(group), OnDevice(())))
            }
        };
        await_memory(self.device(), deadline, work, request).await
    }

    /// An empty buffer that can [grow in place](GrowableBuffer::resize) to `max_len` elements. This reserves only addresses, so
    /// `max_len` may be far more than the device has. The device must have [virtual memory](crate::DeviceInfo::virtual_memory).
    pub fn alloc_growable<T: Pod>(&self, max_len: usize) -> Result<GrowableBuffer<T>> {
        GrowableBuffer::reserve(self, max_len)
    }

    #[inline(always)]
    fn take_cached(&self, bytes: usize, options: AllocOptions) -> Option<Span> {
        if options.source != Source::Caching || bytes == 0 || grouping::is_on() {
            return None;
        }
        Some(Span::on(self, self.device().allocators().ok()?.take_cached(self.queue(), bytes)?, bytes))
    }

    #[cold]
    fn alloc_slowly(&self, bytes: usize, options: AllocOptions) -> Result<Span> {
        let deadline = options.deadline();
        match (options.source, self.group_for(options)) {
            _ if bytes == 0 => Ok(Span::empty(Place::on(self.device().id()))),
            (Source::Caching, group) if capturing::is_on() && temporary::are_in(&group) => {
                Ok(Span::allocate_temporary(self, bytes, deadline)?.in_group(group))
            }
            (_, Some(group)) => Span::allocate_in(group, self, bytes, deadline),
            (source, None) => Span::allocate(self, bytes, source, deadline),
        }
    }

    /// The memory group that the calling thread's request goes to.
    fn group_for(&self, options: AllocOptions) -> Option<Arc<Group>> {
        grouping::current(self.device().id()).filter(|_| options.source == Source::Caching)
    }
}

/// # Pinned host memory
impl Device {
    /// A buffer of `len` elements from the [pinned pool](Self::pinned_pool). **Its contents are stale.**
    ///
    /// Under a [limit](crate::PinnedPool::set_limit), this blocks while room may come.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::from_pool(self, len, HostCaching::Ordinary, false, Deadline::Never)
    }

    /// As [`alloc_pinned`](Self::alloc_pinned), but it waits for `timeout` at most before it fails with
    /// [`OutOfPinnedMemory`](crate::Error::OutOfPinnedMemory).
    pub fn alloc_pinned_timeout<T: Pod>(&self, len: usize, timeout: Duration) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::from_pool(self, len, HostCaching::Ordinary, false, Deadline::after(timeout))
    }

    /// As [`alloc_pinned`](Self::alloc_pinned), but write-combined: on some machines the GPU reads it
    /// faster, and the host always reads it very slowly.
    pub fn alloc_pinned_write_combined<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::from_pool(self, len, HostCaching::WriteCombined, false, Deadline::Never)
    }

    /// As [`alloc_pinned`](Self::alloc_pinned), as a future. `work` is as for [`Stream::alloc_async`].
    pub async fn alloc_pinned_async<T: Pod>(&self, len: usize, work: Option<&WorkGuard>) -> Result<PinnedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        if bytes == 0 {
            return Ok(PinnedBuffer::empty(self));
        }
        let request = |waiter| {
            let device = self.clone();
            async move {
                Ok(PinnedBuffer::in_piece(&device, device.pinned_pool().take_in_steps(bytes, waiter).await?, bytes))
            }
        };
        await_memory(self, Deadline::Never, work, request).await
    }

    /// Pins a vector's elements where they are. The vector is unpinned and freed after the buffer is
    /// dropped and its work has finished. Pinning is slow, so for memory used once, prefer the pool.
    pub fn pin<T: Pod + Send + Sync>(&self, elements: Vec<T>) -> Result<PinnedBuffer<T>, Refused<Vec<T>>> {
        PinnedBuffer::in_place(self, elements)
    }
}

/// Has the reactor make a `request` for memory, and again if this future is polled too late to have the memory.
async fn await_memory<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    device: &Device,
    deadline: Deadline,
    work: Option<&WorkGuard>,
    request: impl Fn(Option<Waiter>) -> F,
) -> Result<T> {
    let (reactor, mut missed) = (device.enter()?.reactor(), 0);
    loop {
        let waiter = work.map(Waiter::for_task);
        let awaited = waiter.as_ref().map(Waiter::awaited);
        let granted = reactor.run_expiring(deadline, missed, request(waiter));
        match Awaited::during_async(awaited.as_ref(), work, granted).await? {
            Some(memory) => return Ok(memory),
            None => missed += 1,
        }
    }
}
