//! Allocating device memory on a stream.

use std::time::Duration;

use bytemuck::Pod;

use super::element::bytes_of;
use super::owned::{Buffer, OnDevice};
use super::span::Span;
use crate::allocator::Source;
use crate::driver::Place;
use crate::error::Result;
use crate::stream::Stream;
use crate::wait::Deadline;
use crate::{capturing, graph};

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
    pub(super) source: Source,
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

    pub(super) fn deadline(self) -> Deadline {
        self.timeout.map_or(Deadline::Never, Deadline::after)
    }
}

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

    /// As [`alloc`](Self::alloc), but it never blocks the host: it fails instead.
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
        if options.source == Source::Caching
            && bytes > 0
            && !capturing::is_on()
            && let Some(allocation) = self.device().allocators().take_cached(self.queue(), bytes)
        {
            return Ok(Buffer::new(Span::on(self, allocation, bytes), OnDevice(())));
        }
        self.alloc_slowly(bytes, options).map(|span| Buffer::new(span, OnDevice(())))
    }

    #[cold]
    fn alloc_slowly(&self, bytes: usize, options: AllocOptions) -> Result<Span> {
        let deadline = options.deadline();
        match options.source {
            _ if bytes == 0 => Ok(Span::empty(Place::on(self.device().id()))),
            Source::Caching if capturing::is_on() => {
                graph::with(self, |capture| capture.allocate(self, bytes, deadline))
            }
            source => Span::allocate(self, bytes, source, deadline),
        }
    }
}
