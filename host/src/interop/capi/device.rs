//! Operations on a device whose streams are mostly another library's.

use std::sync::Arc;

use crate::allocator::{MemorySpace, Observer};
use crate::driver::{Extent, RawStream};
use crate::error::{Error, Result};
use crate::interop::transient::{recognise, transient_stream};
use crate::stream::{Device, Stream};
use crate::timeline::{ForeignCapture, Queue};

/// Makes the caching allocator's new pages shareable, and tells `observer` of all its pages.
pub fn observe_pages(device: &Device, observer: &'static dyn Observer) -> Result<()> {
    device.context().driver().share_new_pages();
    device.allocators()?.caching.observe(observer)
}

/// Aligns every cached allocation to `bytes`, a power of two. Returns false if one has been made already.
pub fn set_alignment(device: &Device, bytes: usize) -> bool {
    device.allocators().is_ok_and(|all| all.caching.align_to(bytes))
}

/// Gives back idle memory until `bytes` have gone.
pub fn trim_up_to(device: &Device, bytes: usize) -> Result<usize> {
    let allocators = device.allocators()?;
    let from_groups = allocators.groups.trim()?;
    Ok(from_groups + allocators.caching.trim(bytes.saturating_sub(from_groups))?)
}

/// The most that one allocation could get.
pub fn largest_allocation(device: &Device) -> Result<usize> {
    device.allocators()?.room()
}

/// The error for an allocation of `bytes` that does not fit.
pub fn out_of_memory(device: &Device, bytes: usize) -> Error {
    device.allocators().map_or_else(|forked| forked, |all| all.refusal(bytes))
}

/// Lets the work of `reader` reach `memory` of `owner`.
///
/// # Safety
/// The memory must stay mapped during the call.
pub unsafe fn open_peer_memory(reader: &Device, owner: &Device, memory: Extent) -> Result<()> {
    // SAFETY: the contract is the same.
    let is_open = unsafe { reader.context().driver().open_peer_memory(owner.id(), memory) }?;
    let closed =
        || Error::unavailable(format!("access to {}", owner.id()), format!("{} has no way there", reader.id()));
    is_open.then_some(()).ok_or_else(closed)
}

/// As [`Device::adopt_stream`], but it asks the driver nothing, so the stream may be under capture.
///
/// # Safety
/// `raw` must be a stream of this device that is never destroyed, and not a default one.
pub unsafe fn permanent_stream(device: &Device, raw: RawStream) -> Stream {
    // SAFETY: the contract is the same.
    unsafe {
        device.context().events().gate.watch(raw);
        Stream::new(device, Arc::new(Queue::adopt(device.context(), raw)))
    }
}

/// As [`Device::with_foreign_stream`], but a stream under capture is refused with [`Error::Capturing`].
///
/// # Safety
/// As for that.
#[inline]
pub unsafe fn with_uncaptured_stream<R>(
    device: &Device,
    raw: RawStream,
    work: impl FnOnce(&Stream) -> Result<R>,
) -> Result<R> {
    // SAFETY: the contract is the same.
    work(&unsafe { recognise(device, raw) }?.stream)
}

/// A stream that [`with_uncaptured_stream`] refuses. The driver cannot say then which
/// stream a handle is, so this is the latest that had it.
///
/// # Safety
/// The result must be given no work, and no event.
pub unsafe fn captured_stream(device: &Device, raw: RawStream) -> Stream {
    // SAFETY: the contract is the same.
    unsafe { transient_stream(device, raw, None) }
}

/// A stream that stands for the work of the whole device. It must be given none of its own.
pub fn whole_device_stream(device: &Device) -> Stream {
    Stream::new(device, Arc::new(Queue::whole_device(device.context())))
}

/// Whether the driver is capturing a stream. A failure counts as yes.
///
/// # Safety
/// `raw` must be a live stream of this device.
pub unsafe fn is_capturing(device: &Device, raw: RawStream) -> bool {
    // SAFETY: the contract is the same.
    unsafe { device.context().driver().is_capturing(raw) }.unwrap_or(true)
}

impl ForeignCapture {
    /// Returns when the events that other threads were recording have been recorded.
    pub fn begin(device: &Device) -> Self {
        device.context().note_foreign_capture()
    }
}
