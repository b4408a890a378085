//! What PyTorch's plug-in needs of a device, beyond the API. It is reached through `__private`.

use std::sync::Arc;

use super::QueuedWork;
use crate::allocator::Observer;
use crate::driver::{Extent, RawStream};
use crate::error::{Error, Result};
use crate::stream::{Device, Stream};
use crate::timeline::Queue;

/// A device whose streams are mostly another library's.
#[derive(Clone, Copy, Debug)]
pub struct Insides<'a>(pub &'a Device);

impl Insides<'_> {
    /// Makes the caching allocator's new pages shareable, and tells `observer` of them all.
    pub fn observe(self, observer: &'static dyn Observer) -> Result<()> {
        self.0.context().driver().share_new_pages();
        self.0.allocators().observe(observer)
    }

    /// Aligns every piece of the caching allocator to `bytes`, a power of two. Returns false if it already has some.
    pub fn align_to(self, bytes: usize) -> bool {
        self.0.allocators().align_to(bytes)
    }

    /// As [`Device::adopt_stream`], but it asks the driver nothing, so the stream may be under capture.
    ///
    /// # Safety
    /// `raw` must be a stream of this device that is never destroyed, and not a default one.
    pub unsafe fn adopt_for_good(self, raw: RawStream) -> Stream {
        // SAFETY: the contract is the same.
        unsafe {
            self.0.context().events().gate.watch(raw);
            Stream::new(self.0, Arc::new(Queue::adopt(self.0.context(), raw)))
        }
    }

    /// What to allocate on, under PyTorch's rule, for a foreign stream that is under capture.
    ///
    /// # Safety
    /// The result must be given no work, and no event.
    pub unsafe fn captured_stream(self, raw: RawStream) -> Stream {
        // SAFETY: the contract is the same.
        unsafe { self.0.captured_visitor(raw) }
    }

    /// A stream whose work is that of the whole device. It stands in for one that cannot be named, and must be given no work.
    pub fn any_stream(self) -> Stream {
        Stream::new(self.0, Arc::new(Queue::whole_device(self.0.context())))
    }

    /// Whether the driver is capturing a stream. A failure counts as yes.
    ///
    /// # Safety
    /// `raw` must be a live stream of this device.
    pub unsafe fn is_capturing(self, raw: RawStream) -> bool {
        // SAFETY: the contract is the same.
        unsafe { self.0.context().driver().is_capturing(raw) }.unwrap_or(true)
    }

    /// For as long as another library may be capturing.
    pub fn hush(self) -> Hush {
        self.0.context().events().gate.hush(|| self.0.context().tails());
        Hush(self.0.clone())
    }

    /// The work that keeps free memory from being given back.
    pub fn pending_work(self) -> QueuedWork {
        QueuedWork(self.0.allocators().pending_work())
    }

    /// Gives back idle memory until `bytes` have gone.
    pub fn trim_up_to(self, bytes: usize) -> Result<usize> {
        self.0.allocators().trim_up_to(bytes)
    }

    /// The most that one allocation could get.
    pub fn room(self) -> Result<usize> {
        self.0.allocators().room()
    }

    /// The error for an allocation of `bytes` that does not fit.
    pub fn refusal(self, bytes: usize) -> Error {
        self.0.allocators().refusal_of(bytes)
    }

    /// Lets this device's work reach `memory` of `peer`.
    ///
    /// # Safety
    /// The memory must stay mapped during the call.
    pub unsafe fn open_peer_memory(self, peer: &Device, memory: Extent) -> Result<()> {
        // SAFETY: the contract is the same.
        let is_open = unsafe { self.0.context().driver().open_peer_memory(peer.id(), memory) }?;
        let closed =
            || Error::unavailable(format!("access to {}", peer.id()), format!("{} has no way there", self.0.id()));
        is_open.then_some(()).ok_or_else(closed)
    }
}

/// While it lives, no event is recorded on another library's stream or behind the whole device, and no allocation waits
/// for work that would need one.
#[derive(Debug)]
pub struct Hush(Device);

impl Drop for Hush {
    fn drop(&mut self) {
        self.0.context().events().gate.unhush();
    }
}
