//! Memory whose uses are all another library's, so that there is nothing to track.

use std::fmt;
use std::sync::Arc;

use super::Streams;
use crate::allocator::{Allocation, CachedPiece, Owner, Source};
use crate::buffer::bytes_of;
use crate::driver::Extent;
use crate::error::Result;
use crate::stream::{Device, Stream};
use crate::timeline::{Point, Points, Queue};
use crate::wait::Deadline;

/// When a freed piece can be used again. Under both rules it first waits for the streams that were recorded, and then
/// serves the stream that it was allocated on at once.
#[derive(Clone, Copy, Debug)]
pub enum Reuse {
    /// No stream uses it unrecorded. So another stream can have it behind the work of its own, by a wait on the device.
    InStreamOrder,
    /// Any stream may use it unrecorded, as autograd's do. So it goes to another stream, or loses its pages, only when
    /// the host has seen the end of all that the device had queued before the free. That is what PyTorch promises.
    AsInPyTorch,
}

impl Reuse {
    /// The queue that pieces are allocated on and freed behind.
    #[inline(always)]
    fn home(self, stream: &Stream) -> &Arc<Queue> {
        match self {
            Self::InStreamOrder => stream.queue(),
            Self::AsInPyTorch => stream.queue().device_wide(),
        }
    }
}

/// A piece of the caching allocator, at half the size of a buffer. Dropping it without `free` leaks it.
pub struct BarePiece {
    piece: CachedPiece,
    extent: Extent,
    /// Names the queue that it was allocated on.
    home: Point,
    reuse: Reuse,
}

impl BarePiece {
    /// One that is known to serve `stream` at once. This calls no driver, and takes only an arena's lock.
    #[inline(always)]
    pub fn cached(stream: &Stream, bytes: usize, reuse: Reuse) -> Option<Self> {
        let is_possible = (1..=isize::MAX as usize).contains(&bytes);
        let allocation = is_possible.then(|| stream.device().allocators().take_cached(reuse.home(stream), bytes))??;
        Some(Self::new(stream, allocation, bytes, reuse))
    }

    /// As [`Stream::alloc`], for a request that `cached` could not serve.
    #[cold]
    pub fn allocate(stream: &Stream, bytes: usize, reuse: Reuse) -> Result<Self> {
        let (allocators, bytes) = (stream.device().allocators(), bytes_of::<u8>(bytes.max(1))?);
        let allocation = allocators.allocate(reuse.home(stream), bytes, Source::Caching, Deadline::Never)?;
        Ok(Self::new(stream, allocation, bytes, reuse))
    }

    #[inline(always)]
    fn new(stream: &Stream, Allocation { start, owner, .. }: Allocation, bytes: usize, reuse: Reuse) -> Self {
        let Owner::Cached(piece) = owner else { unreachable!("it is from the caching allocator") };
        Self { piece, extent: Extent { start, bytes }, home: reuse.home(stream).start(), reuse }
    }

    /// Where it is.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Whether it was allocated on `stream`, which then need not be recorded.
    pub fn belongs_to(&self, stream: &Stream) -> bool {
        self.home.covers(self.reuse.home(stream).start())
    }

    /// Frees it behind the work that is queued now. It must be of `device`.
    #[inline(always)]
    pub fn free(self, device: &Device, recorded: &Streams) {
        let mut after = match (self.home.stream_tail(), self.reuse) {
            (Some(tail), _) => tail.into(),
            (None, Reuse::InStreamOrder) => Points::default(),
            // Its own stream has gone, but others may still be using it.
            (None, Reuse::AsInPyTorch) => Queue::whole_device(device.context()).tail().into(),
        };
        if !recorded.is_empty() {
            after.merge(&recorded.work().0);
        }
        self.piece.release(self.extent, after);
    }
}

impl fmt::Debug for BarePiece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BarePiece").field(&self.extent).finish()
    }
}
