//! Buffers that kernels and the CPU both address directly.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::element::bytes_of;
use super::in_place::InPlace;
use super::owned::{Buffer, Memory, Sealed};
use super::span::Span;
use crate::allocator::{Allocation, Holder, HostAccessibleBackend, HostAccessibleHeap, HostAccessiblePiece, HostView};
use crate::driver::gdrcopy::GdrWindow;
use crate::driver::{HostMapping, Place, ProcessLocal};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::stream::Device;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Memory from a [`HostAccessibleAllocator`].
#[derive(Clone)]
pub struct HostAccessible {
    view: Option<HostView>,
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
    heap: ProcessLocal<Arc<HostAccessibleHeap>>,
}

impl HostAccessibleBackend {
    /// Whether the back end works on `device`. The error is the reason that it does not.
    pub fn check(self, device: &Device) -> Result<()> {
        device.allocators()?.check_backend(self)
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
        Ok(Self { device: device.clone(), heap: ProcessLocal::new(device.allocators()?.host_accessible(backends)?) })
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
        let bytes = bytes_of::<T>(len)?;
        let place = Place { device: self.device.id(), on_host: !self.heap.is_device_memory() };
        if bytes == 0 {
            return Ok(Buffer::new(Span::empty(place), HostAccessible { view: None }));
        }
        let view = self.device.allocators()?.allocate_host_accessible(&self.heap, bytes, Holder::Buffer, deadline)?;
        let start = view.mapping.device;
        let piece = HostAccessiblePiece { heap: Arc::clone(&self.heap), address: start };
        let span = Span::new(Allocation::idle(start, piece), bytes, place, None);
        Ok(Buffer::new(span, HostAccessible { view: Some(view) }))
    }

    /// An untracked block, which lives until [`free_raw`](Self::free_raw) or the allocator's end. It never
    /// waits for room. A block of no bytes has the null address.
    pub fn alloc_raw(&self, bytes: usize) -> Result<DeviceAddress> {
        if bytes_of::<u8>(bytes)? == 0 {
            return Ok(DeviceAddress::NULL);
        }
        let view =
            self.device.allocators()?.allocate_host_accessible(&self.heap, bytes, Holder::Raw, Deadline::now())?;
        Ok(view.mapping.device)
    }

    /// Frees a block from [`alloc_raw`](Self::alloc_raw), for reuse at once, so the work on it must have
    /// finished. A foreign, interior or repeated free is an error, and changes nothing.
    pub fn free_raw(&self, address: DeviceAddress) -> Result<()> {
        if address == DeviceAddress::NULL {
            return Ok(());
        }
        self.heap.get()?.free(address, Holder::Raw, Points::default())
    }

    /// Where the CPU finds `address`, if that is within the requested size of a live block. It takes
    /// logarithmic time and never calls the driver.
    ///
    /// Access through the pointer is untracked. With GDRCopy its stores are write-combined, so follow
    /// them with a barrier that covers devices before a kernel depends on them: `mfence` on x86, or `dsb sy` on Arm,
    /// where an atomic fence is not enough.
    pub fn host_ptr(&self, address: DeviceAddress) -> Option<NonNull<u8>> {
        NonNull::new(self.heap.get().ok()?.host_address(address)?.as_ptr())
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

impl InPlace for HostAccessible {
    fn reach(&self) -> Option<(HostMapping, Option<&GdrWindow>)> {
        self.view.as_ref().map(|view| (view.mapping, view.window.as_deref()))
    }
}
