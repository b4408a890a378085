//! A buffer that is lengthened and shortened in place.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::MatrixMut;
use super::element::bytes_of;
use super::in_graphs::{LockTime, ReplayLocks};
use super::owned::{Buffer, OnDevice};
use super::region::Region;
use super::span::Span;
use super::view::sealed::{Reads, Writes};
use super::view::{ViewMut, readable_methods};
use crate::allocator::{Allocation, Growable};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::stream::{Device, Stream, grouping};
use crate::wait::Deadline;

/// A buffer whose length can change, up to a greatest one, with no copy and at the same address. Only the memory behind its
/// present length is held. It is tracked as a [`Buffer`] is.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let stream = device.stream()?;
/// let mut cache = stream.alloc_growable::<u32>(1 << 30)?;
/// assert_eq!(device.memory_stats().held_bytes, 0);
///
/// cache.resize(2)?;
/// stream.fill(&mut cache, 7)?;
/// cache.resize(3)?;
/// stream.fill(&mut cache.view_mut(2..)?, 8)?;
/// assert_eq!(stream.download(&cache)?, [7, 7, 8]);
/// # Ok::<(), tidegate::Error>(())
/// ```
///
/// In a graph, a safe `#[kernel]` that was passed the buffer itself gets its present length at each replay, on the grid that
/// was captured. Any other use is of a fixed range: a view, a matrix, a copy, a built-in operation such as `fill`, or the
/// argument of an `unsafe` or foreign kernel. A replay is refused while part of such a range is beyond the buffer's end.
pub struct GrowableBuffer<T> {
    buffer: Buffer<T>,
    memory: Arc<Growable>,
    device: Device,
}

impl<T: Pod> GrowableBuffer<T> {
    pub(super) fn reserve(stream: &Stream, max_len: usize) -> Result<Self> {
        let (device, max_bytes) = (stream.device().clone(), bytes_of::<T>(max_len)?);
        if !device.info().virtual_memory {
            return Err(Error::unavailable("a growable buffer", "the device has no virtual memory management"));
        }
        let group = grouping::current(device.id());
        if let Some(group) = &group {
            // A sleep then knows of the stream, in case another library is given its handle.
            group.begin_use()?.end_after(stream.queue().start());
        }
        let memory = Growable::reserve(device.allocators()?, group.clone(), max_bytes)?;
        let allocation = Allocation::idle(memory.range().start, memory.clone());
        let mut span = Span::on(stream, allocation, max_bytes).in_group(group);
        span.tracker.set_growable(memory.clone());
        span.resize(0);
        Ok(Self { buffer: Buffer::new(span, OnDevice(())), memory, device })
    }

    readable_methods!();

    /// The greatest length that it can have.
    pub fn max_len(&self) -> usize {
        self.memory.range().bytes / size_of::<T>()
    }

    /// Makes it `len` elements long. Those that it had stay as they are, and **the new ones are stale**, as a new buffer's are.
    /// Work that has been queued keeps the length that it was given.
    ///
    /// Lengthening maps a page for each new 2 MiB. When memory is short, it waits or fails as [`Stream::alloc`] does. Shortening
    /// never waits for the GPU: the pages that are cut off go back to the driver once the buffer's work so far has finished.
    ///
    /// If it fails, the buffer is as it was. It cannot be captured.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.resize_by("GrowableBuffer::resize", len, Deadline::Never)
    }

    /// As [`resize`](Self::resize), but it waits for `timeout` at most before it fails with
    /// [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn resize_timeout(&mut self, len: usize, timeout: Duration) -> Result<()> {
        self.resize_by("GrowableBuffer::resize_timeout", len, Deadline::after(timeout))
    }

    /// Borrows some elements for writing. They are tracked together with the rest.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.buffer.view_mut(range)
    }

    /// As [`matrix`](Self::matrix), for writing.
    pub fn matrix_mut(&mut self, rows: usize, columns: usize) -> Result<MatrixMut<'_, T>> {
        self.buffer.matrix_mut(rows, columns)
    }

    fn resize_by(&mut self, call: &'static str, len: usize, deadline: Deadline) -> Result<()> {
        self.device.uncaptured(call)?;
        if len > self.max_len() {
            let max_len = self.max_len();
            return Err(Error::invalid(format!("a buffer whose greatest length is {max_len} cannot grow to {len}")));
        }
        let (bytes, span) = (len * size_of::<T>(), &mut self.buffer.span);
        let _awake = self.memory.prepare(self.device.allocators()?, bytes, deadline)?;
        let (graphs, mut locks) = (span.tracker.conflicts(Access::Write), ReplayLocks::new(LockTime::Brief));
        if !graphs.is_empty() {
            locks.add(graphs, Access::Write).expect("a wait with no deadline for a replay to be queued cannot fail");
        }
        span.resize(bytes);
        // SAFETY: nothing borrows the buffer, no replay is being queued, and later ones go by the new length.
        unsafe { self.memory.set_bytes(bytes, || span.tracker.work_so_far(span.home)) };
        Ok(())
    }
}

impl<T> Reads<T> for GrowableBuffer<T> {
    const IS_GROWABLE: bool = true;

    #[inline]
    fn region(&self) -> Region<'_> {
        self.buffer.region()
    }
}

impl<T: Pod> Writes<T> for GrowableBuffer<T> {}

impl<T: Pod> fmt::Debug for GrowableBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("GrowableBuffer", f)
    }
}
