//! Memory whose uses are all another library's, so that there is nothing to track.

use std::fmt;

use super::element::bytes_of;
use crate::allocator::{Allocation, CachedPiece, Owner, Source};
use crate::driver::Extent;
use crate::error::Result;
use crate::stream::{Stream, Streams};
use crate::timeline::{Point, Points};
use crate::wait::Deadline;

/// A piece of the caching allocator, at half the size of a buffer. Dropping it without `free` leaks it.
pub struct BarePiece {
    piece: CachedPiece,
    extent: Extent,
    /// Names the stream that it was allocated on.
    home: Point,
    /// What its memory came with on other streams.
    doubts: Points,
}

impl BarePiece {
    /// One that is known to serve `stream` at once. This calls no driver, and takes only an arena's lock.
    #[inline(always)]
    pub fn cached(stream: &Stream, bytes: usize) -> Option<Self> {
        let is_possible = (1..=isize::MAX as usize).contains(&bytes);
        let allocation = is_possible.then(|| stream.device().allocators().take_cached(stream.queue(), bytes))??;
        Some(Self::new(stream, allocation, bytes))
    }

    /// As [`Stream::alloc`], for a request that `cached` could not serve.
    #[cold]
    pub fn allocate(stream: &Stream, bytes: usize) -> Result<Self> {
        let (allocators, bytes) = (stream.device().allocators(), bytes_of::<u8>(bytes.max(1))?);
        Ok(Self::new(stream, allocators.allocate(stream.queue(), bytes, Source::Caching, Deadline::Never)?, bytes))
    }

    #[inline(always)]
    fn new(stream: &Stream, Allocation { start, mut inherited, owner }: Allocation, bytes: usize) -> Self {
        let Owner::Cached(piece) = owner else { unreachable!("it is from the caching allocator") };
        let home = stream.queue().start();
        inherited.retain(|point| point.timeline() != home.timeline() && !point.is_finished());
        Self { piece, extent: Extent { start, bytes }, home, doubts: inherited }
    }

    /// Where it is.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Frees it behind the work that its own stream and the `recorded` ones have now. The `suspected` ones may use it
    /// unannounced: its own stream can have it again regardless, but nothing else can until their work has finished.
    #[inline(always)]
    pub fn free(self, recorded: &Streams, suspected: &Streams) {
        let Self { piece, extent, home, mut doubts } = self;
        let mut after = home.stream_tail().map(Points::from).unwrap_or_default();
        if !(recorded.is_empty() && suspected.is_empty()) {
            after.merge(&recorded.work().0);
            doubts.merge(&suspected.work().0);
        }
        piece.release(extent, after, doubts);
    }
}

impl fmt::Debug for BarePiece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BarePiece").field(&self.extent).finish()
    }
}
