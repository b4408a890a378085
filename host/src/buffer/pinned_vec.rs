//! A growable vector in pinned host memory.

use std::fmt;
use std::ops::RangeBounds;
use std::time::Duration;

use bytemuck::Pod;

use super::pinned::PinnedBuffer;
use super::region::Region;
use super::view::sealed::{Reads, Writes};
use super::view::{ViewMut, readable_methods};
use crate::driver::{Access, Extent, HostCaching};
use crate::error::Result;
use crate::stream::Device;
use crate::wait::Deadline;

/// A growable vector from the pinned pool. Operations see its present elements.
///
/// Adding elements first blocks until the GPU work on the vector has finished. To bound that, call
/// [`write_timeout`](Self::write_timeout) before.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let mut batch = tidegate::PinnedVec::new(&device);
/// batch.push(1u32)?;
/// batch.extend_from_slice(&[2, 3])?;
///
/// let stream = device.stream()?;
/// assert_eq!(stream.download(&stream.alloc_copy(&batch)?)?, [1, 2, 3]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct PinnedVec<T> {
    device: Device,
    /// As long as the capacity.
    buffer: PinnedBuffer<T>,
    len: usize,
}

impl<T: Pod> PinnedVec<T> {
    /// An empty vector, which has pinned nothing yet.
    pub fn new(device: &Device) -> Self {
        const { super::element::check_element::<T>() };
        Self { device: device.clone(), buffer: PinnedBuffer::empty(device), len: 0 }
    }

    /// An empty vector with room for at least `capacity` elements.
    #[track_caller]
    pub fn with_capacity(device: &Device, capacity: usize) -> Result<Self> {
        let mut vector = Self::new(device);
        vector.reserve(capacity).map(|()| vector)
    }

    readable_methods!();

    /// Borrows some elements for writing on the GPU.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Region::of(self).slice::<T>(range).map(ViewMut::new)
    }

    /// How many elements it can hold without moving.
    pub fn capacity(&self) -> usize {
        self.buffer.len()
    }

    /// Makes room for `additional` more elements. If that fails, the vector is as it was.
    #[track_caller]
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let needed = self.len.saturating_add(additional);
        if needed > self.capacity() {
            // A graph would go on using the old memory.
            self.buffer.elements().and_then(|_| self.buffer.span.tracker.check_lendable(Access::Write))?;
            let capacity = needed.max(self.capacity() + self.capacity() / 2);
            let mut larger =
                PinnedBuffer::from_pool(&self.device, capacity, HostCaching::Ordinary, true, Deadline::Never)?;
            larger.write()?[..self.len].copy_from_slice(self.read()?);
            self.buffer = larger;
        }
        Ok(())
    }

    /// Adds an element at the end.
    #[track_caller]
    pub fn push(&mut self, element: T) -> Result<()> {
        self.append(1).map(|added| added[0] = element)
    }

    /// Adds elements at the end.
    #[track_caller]
    pub fn extend_from_slice(&mut self, elements: &[T]) -> Result<()> {
        self.append(elements.len()).map(|added| added.copy_from_slice(elements))
    }

    /// Changes the length to `len`, adding copies of `value` if it grows.
    #[track_caller]
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        if len > self.len {
            self.append(len - self.len)?.fill(value);
        }
        self.truncate(len);
        Ok(())
    }

    /// Keeps at most the first `len` elements.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Removes every element, and keeps the memory.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// The elements, after blocking until the GPU work that writes them has finished.
    #[track_caller]
    pub fn read(&self) -> Result<&[T]> {
        Ok(&self.buffer.read()?[..self.len])
    }

    /// As [`read`](Self::read), for `timeout` at most.
    #[track_caller]
    pub fn read_timeout(&self, timeout: Duration) -> Result<&[T]> {
        Ok(&self.buffer.read_timeout(timeout)?[..self.len])
    }

    /// The elements, after blocking until all the GPU work on them has finished.
    #[track_caller]
    pub fn write(&mut self) -> Result<&mut [T]> {
        Ok(&mut self.buffer.write()?[..self.len])
    }

    /// As [`write`](Self::write), for `timeout` at most.
    #[track_caller]
    pub fn write_timeout(&mut self, timeout: Duration) -> Result<&mut [T]> {
        Ok(&mut self.buffer.write_timeout(timeout)?[..self.len])
    }

    /// As [`read`](Self::read), as a future.
    pub fn read_async(&self) -> impl Future<Output = Result<&[T]>> + Send {
        let (all, len) = (self.buffer.read_async(), self.len);
        async move { Ok(&all.await?[..len]) }
    }

    /// As [`write`](Self::write), as a future.
    pub fn write_async(&mut self) -> impl Future<Output = Result<&mut [T]>> + Send {
        let (all, len) = (self.buffer.write_async(), self.len);
        async move { Ok(&mut all.await?[..len]) }
    }

    /// Lengthens the vector, and returns the new elements for the caller to set.
    #[track_caller]
    fn append(&mut self, count: usize) -> Result<&mut [T]> {
        self.reserve(count)?;
        let added = &mut self.buffer.write()?[self.len..self.len + count];
        self.len += count;
        Ok(added)
    }
}

impl<T> Reads<T> for PinnedVec<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        let whole = self.buffer.region();
        Region { extent: Extent { bytes: self.len * size_of::<T>(), ..whole.extent }, ..whole }
    }
}

impl<T: Pod> Writes<T> for PinnedVec<T> {}

impl<T: Pod> fmt::Debug for PinnedVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("PinnedVec", f)
    }
}
