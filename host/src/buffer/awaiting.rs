//! The futures for memory: allocations that wait for room, and the host's borrows of pinned buffers.

use bytemuck::Pod;

use super::alloc::AllocOptions;
use super::element::bytes_of;
use super::owned::{Buffer, OnDevice};
use super::pinned::PinnedBuffer;
use super::span::Span;
use crate::allocator::{Awaited, Source, Waiter, WorkGuard};
use crate::driver::{Access, Place};
use crate::error::Result;
use crate::stream::{Device, Stream};
use crate::wait::Deadline;

impl Stream {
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
        let (bytes, queue, device) = (bytes_of::<T>(len)?, self.uncaptured("alloc_async")?, self.device());
        let span = if bytes == 0 {
            Span::empty(Place::on(device.id()))
        } else if options.source == Source::Caching
            && let Some(allocation) = device.allocators().take_cached(queue, bytes)
        {
            Span::on(self, allocation, bytes)
        } else {
            let deadline = options.deadline();
            let request = |waiter| {
                let stream = self.clone();
                async move {
                    let allocators = stream.device().allocators();
                    let allocation =
                        allocators.allocate_in_steps(stream.queue(), bytes, options.source, deadline, waiter).await?;
                    Ok(Span::on(&stream, allocation, bytes))
                }
            };
            device.granted(deadline, work, request).await?
        };
        Ok(Buffer::new(span, OnDevice(())))
    }
}

impl Device {
    /// As [`alloc_pinned`](Self::alloc_pinned), as a future. `work` is as for [`Stream::alloc_async`].
    pub async fn alloc_pinned_async<T: Pod>(&self, len: usize, work: Option<&WorkGuard>) -> Result<PinnedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        if bytes == 0 {
            return Ok(self.empty_pinned());
        }
        self.context().process().check()?;
        let request = |waiter| {
            let device = self.clone();
            async move { Ok(device.buffer_in(device.pinned_pool().take_in_steps(bytes, waiter).await?, bytes)) }
        };
        self.granted(Deadline::Never, work, request).await
    }

    /// Has the reactor make a `request` for memory, and again if this future is polled too late to have what that was granted.
    async fn granted<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        deadline: Deadline,
        work: Option<&WorkGuard>,
        request: impl Fn(Option<Waiter>) -> F,
    ) -> Result<T> {
        let mut missed = 0;
        loop {
            let waiter = work.map(Waiter::for_task);
            let awaited = waiter.as_ref().map(Waiter::awaited);
            let offer = self.context().events().reactor.offer(deadline, missed, request(waiter));
            match Awaited::during_async(awaited.as_ref(), work, offer).await? {
                Some(memory) => return Ok(memory),
                None => missed += 1,
            }
        }
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// As [`read`](Self::read), as a future.
    pub fn read_async(&self) -> impl Future<Output = Result<&[T]>> + Send {
        let idle = self.idle_for(Access::Read);
        async { idle.await.and_then(|()| self.read_by(Deadline::Known)) }
    }

    /// As [`write`](Self::write), as a future.
    pub fn write_async(&mut self) -> impl Future<Output = Result<&mut [T]>> + Send {
        let idle = self.idle_for(Access::Write);
        async { idle.await.and_then(|()| self.write_by(Deadline::Known)) }
    }

    /// No work that conflicts can be queued while the buffer is borrowed for the access.
    pub(crate) fn idle_for(&self, access: Access) -> impl Future<Output = Result<()>> + Send + use<T> {
        let tracker = &self.span.tracker;
        let idle = self
            .elements()
            .and_then(|_| tracker.check_lendable(access))
            .map(|()| tracker.before_host(access).finished());
        async { idle?.await }
    }
}
