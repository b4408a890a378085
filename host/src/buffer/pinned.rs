//! Buffers in pinned host memory, which copies reach without the host's help.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use bytemuck::Pod;

use super::element::{bytes_of, check_element};
use super::in_place::InPlace;
use super::owned::{Buffer, Memory, Sealed};
use super::span::Span;
use crate::allocator::{Allocation, Held, LiveBytes, PINNED_PAGE, PinnedPiece, Storage};
use crate::driver::gdrcopy::GdrWindow;
use crate::driver::{Access, HostCaching, HostMapping, Place};
use crate::error::{Refused, Result};
use crate::id::HostAddress;
use crate::stream::Device;
use crate::timeline::Points;
use crate::wait::{Deadline, Wait};

/// Page-locked host memory. Copies to and from it are asynchronous, and kernels reach it over the bus.
#[derive(Clone, Copy, Debug)]
pub struct Pinned {
    mapping: Option<HostMapping>,
}

impl Sealed for Pinned {}
impl Memory for Pinned {}

impl InPlace for Pinned {
    fn reach(&self) -> Option<(HostMapping, Option<&GdrWindow>)> {
        self.mapping.map(|mapping| (mapping, None))
    }
}

/// A [`Buffer`] in pinned host memory. The host borrows its elements with
/// [`read`](Buffer::read) and [`write`](Buffer::write), which first wait for the GPU work on it. While a
/// [`CapturedGraph`](crate::CapturedGraph) uses it, the host copies with [`read_at`](Buffer::read_at) and
/// [`write_at`](Buffer::write_at) instead.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let stream = device.stream()?;
/// let mut staging = device.alloc_pinned::<u32>(2)?;
///
/// staging.write()?.copy_from_slice(&[1, 2]);
/// let on_device = stream.alloc_copy(&staging)?;
/// staging.write()?.fill(0); // waits for the copy
/// assert_eq!(stream.download(&on_device)?, [1, 2]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub type PinnedBuffer<T> = Buffer<T, Pinned>;

impl<T: Pod> PinnedBuffer<T> {
    pub(super) fn in_place(device: &Device, mut elements: Vec<T>) -> Result<Self, Refused<Vec<T>>>
    where
        T: Send + Sync,
    {
        const { check_element::<T>() };
        let (address, bytes) = (HostAddress::of(elements.as_mut_ptr()), size_of_val(&elements[..]));
        if bytes == 0 {
            return Ok(Self::empty(device));
        }
        let (pool, pages) = (device.pinned_pool(), bytes.next_multiple_of(PINNED_PAGE));
        // SAFETY: `PinnedInPlace` keeps the vector, untouched, until it has been unregistered.
        let register = || unsafe { device.context().driver().register_host(address, bytes) };
        let attempt = || Ok(pool.hold(pages, register)?.map(|pinned| (pinned, pool.count_live(pages))));
        match device.enter().and_then(|_| pool.obtain(bytes, Deadline::Never, attempt)) {
            Ok(((mapping, held), _live)) => {
                let storage = PinnedInPlace { device: device.clone(), address, elements, held, _live };
                Ok(Self::over(device, mapping, bytes, storage))
            }
            Err(error) => Err(Refused::new(error, elements)),
        }
    }

    /// With `whole_piece`, the buffer is as long as the pool's size class allows.
    pub(super) fn from_pool(
        device: &Device,
        len: usize,
        caching: HostCaching,
        whole_piece: bool,
        deadline: Deadline,
    ) -> Result<Self> {
        let bytes = bytes_of::<T>(len)?;
        if bytes == 0 {
            return Ok(Self::empty(device));
        }
        let piece = device.allocators()?.pinned.take(bytes, caching, deadline)?;
        let bytes = if whole_piece { piece.bytes() / size_of::<T>() * size_of::<T>() } else { bytes };
        Ok(Self::in_piece(device, piece, bytes))
    }

    /// A buffer of `bytes`, or of all the piece if that is less.
    pub(crate) fn in_piece(device: &Device, piece: PinnedPiece, bytes: usize) -> Self {
        Self::over(device, piece.mapping(), bytes.min(piece.bytes()), piece)
    }

    pub(super) fn empty(device: &Device) -> Self {
        Buffer::new(Span::empty(Place { device: device.id(), on_host: true }), Pinned { mapping: None })
    }

    fn over(device: &Device, mapping: HostMapping, bytes: usize, storage: impl Storage + 'static) -> Self {
        let place = Place { device: device.id(), on_host: true };
        let span = Span::new(Allocation::idle(mapping.device, storage), bytes, place, None);
        Buffer::new(span, Pinned { mapping: Some(mapping) })
    }
}

struct PinnedInPlace<T> {
    device: Device,
    address: HostAddress,
    elements: Vec<T>,
    held: Held,
    _live: LiveBytes,
}

impl<T: Send + Sync + 'static> Storage for PinnedInPlace<T> {
    fn release(self: Box<Self>, after: Points) {
        let Self { device, address, elements, held, _live } = *self;
        // Memory that is still registered must not go back to the heap, so a failure leaks it.
        let mut elements = ManuallyDrop::new(elements);
        held.free_after(device.context(), after, move |driver| {
            // SAFETY: the buffer is gone, and the reclaimer has waited for its work.
            unsafe { driver.unregister_host(address) }.map(|()| drop(std::mem::take(&mut *elements)))
        });
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// The elements, after blocking until the GPU work that writes them has finished.
    #[track_caller]
    pub fn read(&self) -> Result<&[T]> {
        self.read_by(Deadline::Never)
    }

    /// As [`read`](Self::read), for `timeout` at most.
    #[track_caller]
    pub fn read_timeout(&self, timeout: Duration) -> Result<&[T]> {
        self.read_by(Deadline::after(timeout))
    }

    /// The elements, after blocking until all the GPU work on them has finished.
    #[track_caller]
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.write_by(Deadline::Never)
    }

    /// As [`write`](Self::write), for `timeout` at most.
    #[track_caller]
    pub fn write_timeout(&mut self, timeout: Duration) -> Result<&mut [T]> {
        self.write_by(Deadline::after(timeout))
    }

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
            .map(|()| tracker.before_host(access).finished(Wait::Awaited));
        async { idle?.await }
    }

    #[track_caller]
    pub(crate) fn read_by(&self, deadline: Deadline) -> Result<&[T]> {
        let elements = self.lend(Access::Read, deadline)?;
        // SAFETY: the memory is the buffer's, any bytes are a `T`, its writes have finished, and no
        // other can be queued while it is borrowed.
        Ok(unsafe { elements.as_ref() })
    }

    #[track_caller]
    pub(crate) fn write_by(&mut self, deadline: Deadline) -> Result<&mut [T]> {
        let mut elements = self.lend(Access::Write, deadline)?;
        // SAFETY: as for reading, and the same holds for reads.
        Ok(unsafe { elements.as_mut() })
    }

    #[track_caller]
    fn lend(&self, access: Access, deadline: Deadline) -> Result<NonNull<[T]>> {
        let elements = self.elements()?;
        self.span.tracker.check_lendable(access)?;
        self.span.wait_for_host(access, deadline).map(|_| elements)
    }

    /// Where the host finds the elements, whatever the GPU is doing to them. A forked child lacks them.
    pub(crate) fn elements(&self) -> Result<NonNull<[T]>> {
        self.span.process.check()?;
        let first = self.memory.mapping.and_then(|mapping| NonNull::new(mapping.host_of(self.address()).as_ptr()));
        Ok(NonNull::slice_from_raw_parts(first.unwrap_or(NonNull::dangling()), self.len()))
    }
}
