//! Buffers that kernels and the CPU both address directly.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::access::within;
use super::buffer::{Buffer, Memory, Sealed};
use super::element::bytes_of;
use super::span::Span;
use crate::allocator::{Allocation, Holder, HostAccessibleBackend, HostAccessibleHeap, HostAccessiblePiece, HostView};
use crate::driver::{Access, Place, Process};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, HostAddress};
use crate::stream::Device;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Memory from a [`HostAccessibleAllocator`].
#[derive(Clone)]
pub struct HostAccessible {
    view: Option<HostView>,
    process: Process,
}

impl Sealed for HostAccessible {}
impl Memory for HostAccessible {}

impl fmt::Debug for HostAccessible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HostAccessible")
    }
}

/// A [`Buffer`] that the host reads and writes in place, with no copy queued.
///
/// [`read_at`](Buffer::read_at) and [`write_at`](Buffer::write_at) wait for the GPU work on this buffer.
/// [`try_read_at`](Buffer::try_read_at) and [`try_write_at`](Buffer::try_write_at) succeed only if that
/// work is already known to have finished. They never call the driver, nor wait for a lock that is held
/// across a driver call, so they cannot be caught behind a kernel that spins.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let mut table = tidegate::HostAccessibleAllocator::new(&device)?.alloc::<u32>(4)?;
/// table.try_write_at(0, &[1, 2, 3, 4])?;
///
/// let stream = device.stream()?;
/// assert_eq!(stream.verify_sequence(&table, 1, 1)?.wait()?, None);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub type HostAccessibleBuffer<T> = Buffer<T, HostAccessible>;

/// A handle to a device's one allocator of memory that kernels and the CPU both address.
///
/// The allocator lives while any handle or buffer does, and frees its memory with the last. It
/// sub-allocates, so a small block costs no driver call.
///
/// ```
/// let allocator = tidegate::HostAccessibleAllocator::new(&tidegate::Device::simulated()?)?;
/// println!("{} serves", allocator.backend());
///
/// let block = allocator.alloc::<u8>(1024)?;
/// assert!(allocator.host_ptr(block.address().byte_add(1023)).is_some());
/// assert!(allocator.host_ptr(block.address().byte_add(1024)).is_none());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct HostAccessibleAllocator {
    device: Device,
    heap: Arc<HostAccessibleHeap>,
}

impl HostAccessibleBackend {
    /// Whether the back end works on `device`. The error is the reason that it does not.
    pub fn check(self, device: &Device) -> Result<()> {
        device.allocators().check_backend(self)
    }
}

impl HostAccessibleAllocator {
    /// The device's allocator. If there is none, it starts with the first back end that works.
    pub fn new(device: &Device) -> Result<Self> {
        Self::among(device, HostAccessibleBackend::ALL)
    }

    /// As [`new`](Self::new), but it fails unless `backend` serves.
    pub fn with_backend(device: &Device, backend: HostAccessibleBackend) -> Result<Self> {
        Self::among(device, &[backend])
    }

    fn among(device: &Device, backends: &[HostAccessibleBackend]) -> Result<Self> {
        Ok(Self { device: device.clone(), heap: device.allocators().host_accessible(backends)? })
    }

    /// The back end that serves.
    pub fn backend(&self) -> HostAccessibleBackend {
        self.heap.backend()
    }

    /// The back ends that were tried before it, each with the reason that it does not serve.
    pub fn passed_over(&self) -> &[(HostAccessibleBackend, Error)] {
        &self.heap.passed_over
    }

    /// A buffer of `len` elements, which the host can use at once. **Its contents are stale.** With a
    /// back end in device memory, it waits for room as [`Stream::alloc`](crate::Stream::alloc) does.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<HostAccessibleBuffer<T>> {
        self.alloc_by(len, Deadline::Never)
    }

    /// As [`alloc`](Self::alloc), waiting for room for `timeout` at most.
    pub fn alloc_timeout<T: Pod>(&self, len: usize, timeout: Duration) -> Result<HostAccessibleBuffer<T>> {
        self.alloc_by(len, Deadline::after(timeout))
    }

    fn alloc_by<T: Pod>(&self, len: usize, deadline: Deadline) -> Result<HostAccessibleBuffer<T>> {
        let (bytes, place) =
            (bytes_of::<T>(len)?, Place { device: self.device.id(), on_host: !self.heap.is_device_memory() });
        let process = self.device.context().process();
        if bytes == 0 {
            return Ok(Buffer::new(Span::empty(place), HostAccessible { view: None, process }));
        }
        let view = self.heap.allocate(self.device.allocators(), bytes, Holder::Buffer, deadline)?;
        let start = view.mapping.device;
        let owner = Box::new(HostAccessiblePiece { heap: self.heap.clone(), address: start }).into();
        let span = Span::new(Allocation { start, inherited: Points::default(), owner }, bytes, place, None);
        Ok(Buffer::new(span, HostAccessible { view: Some(view), process }))
    }

    /// An untracked block, which lives until [`free_raw`](Self::free_raw) or the allocator's end. It never
    /// waits for room. A block of no bytes has the null address.
    pub fn alloc_raw(&self, bytes: usize) -> Result<DeviceAddress> {
        if bytes_of::<u8>(bytes)? == 0 {
            return Ok(DeviceAddress::NULL);
        }
        let view = self.heap.allocate(self.device.allocators(), bytes, Holder::Raw, Deadline::after(Duration::ZERO))?;
        Ok(view.mapping.device)
    }

    /// Frees a block from [`alloc_raw`](Self::alloc_raw), for reuse at once, so the work on it must have
    /// finished. A foreign, interior or repeated free is an error, and changes nothing.
    pub fn free_raw(&self, address: DeviceAddress) -> Result<()> {
        if address == DeviceAddress::NULL { Ok(()) } else { self.heap.free(address, Holder::Raw, Points::default()) }
    }

    /// Where the CPU finds `address`, if that is within the requested size of a live block. It takes
    /// logarithmic time and never calls the driver.
    ///
    /// Access through the pointer is untracked. With GDRCopy its stores are write-combined, so follow
    /// them with a barrier that covers devices before a kernel depends on them: `mfence` on x86, or `dsb sy` on Arm,
    /// where an atomic fence is not enough.
    pub fn host_ptr(&self, address: DeviceAddress) -> Option<NonNull<u8>> {
        NonNull::new(self.heap.host_address(address)?.as_ptr())
    }
}

impl fmt::Debug for HostAccessibleAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostAccessibleAllocator")
            .field("device", &self.device.id())
            .field("backend", &self.backend())
            .finish()
    }
}

impl<T: Pod> HostAccessibleBuffer<T> {
    /// Fills `elements` from index `start` on, after blocking until the GPU work that writes the buffer
    /// has finished.
    #[track_caller]
    pub fn read_at(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.read_by(start, elements, Deadline::Never)
    }

    /// As [`read_at`](Self::read_at), for `timeout` at most.
    #[track_caller]
    pub fn read_at_timeout(&self, start: usize, elements: &mut [T], timeout: Duration) -> Result<()> {
        self.read_by(start, elements, Deadline::after(timeout))
    }

    /// As [`read_at`](Self::read_at), but [`NotReady`](Error::NotReady) unless that work is known to have finished.
    #[track_caller]
    pub fn try_read_at(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.read_by(start, elements, Deadline::Known)
    }

    /// Stores `elements` from index `start` on, after blocking until all the GPU work on the buffer has finished.
    #[track_caller]
    pub fn write_at(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.write_by(start, elements, Deadline::Never)
    }

    /// As [`write_at`](Self::write_at), for `timeout` at most.
    #[track_caller]
    pub fn write_at_timeout(&mut self, start: usize, elements: &[T], timeout: Duration) -> Result<()> {
        self.write_by(start, elements, Deadline::after(timeout))
    }

    /// As [`write_at`](Self::write_at), but [`NotReady`](Error::NotReady) unless that work is known to have finished.
    #[track_caller]
    pub fn try_write_at(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.write_by(start, elements, Deadline::Known)
    }

    #[track_caller]
    fn read_by(&self, start: usize, elements: &mut [T], deadline: Deadline) -> Result<()> {
        let Some((view, from)) = self.reach(start, elements.len(), Access::Read, deadline)? else { return Ok(()) };
        let to: &mut [u8] = bytemuck::cast_slice_mut(elements);
        // SAFETY: the bytes are the buffer's, their writes have finished, and no other can be queued
        // while it is borrowed.
        unsafe {
            match &view.window {
                Some(window) => window.read(from, to)?,
                None => from.as_ptr::<u8>().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()),
            }
        }
        Ok(())
    }

    #[track_caller]
    fn write_by(&mut self, start: usize, elements: &[T], deadline: Deadline) -> Result<()> {
        let Some((view, to)) = self.reach(start, elements.len(), Access::Write, deadline)? else { return Ok(()) };
        let from: &[u8] = bytemuck::cast_slice(elements);
        // SAFETY: as for reading, and the same holds for reads.
        unsafe {
            match &view.window {
                Some(window) => window.write(to, from)?,
                None => to.as_ptr::<u8>().copy_from_nonoverlapping(from.as_ptr(), from.len()),
            }
        }
        Ok(())
    }

    /// Where the host finds `len` elements from `start`, once it may. `None` if there are none.
    #[track_caller]
    fn reach(
        &self,
        start: usize,
        len: usize,
        access: Access,
        deadline: Deadline,
    ) -> Result<Option<(&HostView, HostAddress)>> {
        within(start..start.saturating_add(len), self.len())?;
        self.memory.process.check()?;
        self.span.wait_for_host(access, deadline)?;
        let address = self.address().byte_add(start * size_of::<T>());
        Ok(self.memory.view.as_ref().filter(|_| len > 0).map(|view| (view, view.mapping.host_of(address))))
    }
}
