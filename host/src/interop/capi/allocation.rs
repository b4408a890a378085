//! Allocations whose uses are all another library's, so that there is nothing to track.
//!
//! PyTorch lets any stream use a block unannounced. That needs no mechanism of its own: such a block is allocated and
//! freed on a second timeline of its stream's, whose events lie behind the whole device. The cache then treats it as
//! any other: it serves its own timeline at once, and others when its point has finished. That timeline cannot be made
//! to wait, so at the limit it is the host that does.

use std::fmt;
use std::sync::Arc;

use super::QueuedWork;
use crate::allocator::{Allocation, CachedPiece, Owner, Source};
use crate::buffer::{Buffer, OnDevice, Span, bytes_of};
use crate::driver::Extent;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::{Device, Stream};
use crate::timeline::{Point, Points, Queue};
use crate::wait::Deadline;

/// When a freed allocation can be used again. Under both rules it first waits for the streams that were recorded, and then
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
    /// The queue that allocations are made on and freed behind.
    #[inline(always)]
    pub(super) fn home(self, stream: &Stream) -> &Arc<Queue> {
        match self {
            Self::InStreamOrder => stream.queue(),
            Self::AsInPyTorch => stream.queue().device_wide(),
        }
    }

    /// What an allocation that is freed now must wait for. `home` names the queue that it was made on.
    #[inline(always)]
    pub(super) fn work_before(self, home: Point, device: &Device, recorded: Option<&QueuedWork>) -> Points {
        let mut after = match (home.stream_tail(), self) {
            (Some(tail), _) => tail.into(),
            (None, Self::InStreamOrder) => Points::default(),
            // Its own stream has gone, but others may still be using it.
            (None, Self::AsInPyTorch) => Queue::whole_device(device.context()).tail().into(),
        };
        if let Some(QueuedWork(recorded)) = recorded {
            after.merge(recorded);
        }
        after
    }
}

/// Memory from the caching allocator, described in half the bytes of a `Buffer`. Every call about it must be given the
/// same [`Reuse`]. Dropping it without `free` leaks it.
pub struct RawAllocation {
    piece: CachedPiece,
    extent: Extent,
    /// Names the queue that it was allocated on.
    home: Point,
}

impl RawAllocation {
    /// One that is known to serve `stream` at once. This calls no driver, and takes only an arena's lock.
    #[inline(always)]
    pub fn cached(stream: &Stream, bytes: usize, reuse: Reuse) -> Option<Self> {
        let is_possible = (1..=isize::MAX as usize).contains(&bytes);
        let allocation =
            is_possible.then(|| stream.device().allocators().ok()?.take_cached(reuse.home(stream), bytes))??;
        Some(Self::new(stream, allocation, bytes, reuse))
    }

    /// As [`Stream::alloc`], for a request that `cached` could not serve.
    #[cold]
    pub fn allocate(stream: &Stream, bytes: usize, reuse: Reuse) -> Result<Self> {
        let (allocators, bytes) = (stream.device().allocators()?, bytes_of::<u8>(bytes.max(1))?);
        let allocation = allocators.allocate(reuse.home(stream), bytes, Source::Caching, Deadline::Never)?;
        Ok(Self::new(stream, allocation, bytes, reuse))
    }

    /// One at exactly `memory`, which is aligned and not empty. None unless that is free, and serves `stream` at once.
    pub fn at(stream: &Stream, memory: Extent, reuse: Reuse) -> Result<Option<Self>> {
        let allocation = stream.device().allocators()?.allocate_at(reuse.home(stream), memory)?;
        Ok(allocation.map(|allocation| Self::new(stream, allocation, memory.bytes, reuse)))
    }

    #[inline(always)]
    fn new(stream: &Stream, Allocation { start, owner, .. }: Allocation, bytes: usize, reuse: Reuse) -> Self {
        let Owner::Cached(piece) = owner else { unreachable!("it is from the caching allocator") };
        Self { piece, extent: Extent { start, bytes }, home: reuse.home(stream).start() }
    }

    /// Where it is.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Whether it was allocated on `stream`, which then need not be recorded.
    pub fn belongs_to(&self, stream: &Stream, reuse: Reuse) -> bool {
        self.home.covers(reuse.home(stream).start())
    }

    /// Frees it behind the work that its stream has now, and `recorded`. It must be of `device`.
    /// A forked child must not call this.
    #[inline(always)]
    pub fn free(self, device: &Device, reuse: Reuse, recorded: Option<&QueuedWork>) {
        self.piece.release(self.extent, reuse.work_before(self.home, device, recorded));
    }
}

impl fmt::Debug for RawAllocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawAllocation").field(&self.extent).finish()
    }
}

/// As [`RawAllocation::at`], but a buffer.
pub fn buffer_at(stream: &Stream, memory: Extent) -> Result<Option<Buffer<u8>>> {
    let allocation = stream.device().allocators()?.allocate_at(stream.queue(), memory)?;
    Ok(allocation.map(|allocation| Buffer::new(Span::on(stream, allocation, memory.bytes), OnDevice(()))))
}

/// The range of addresses around `address` that the cache or a memory group has reserved.
pub fn reservation_of(device: &Device, address: DeviceAddress) -> Option<Extent> {
    let allocators = device.allocators().ok()?;
    allocators.caching.range_of(address).or_else(|| allocators.groups.range_of(address))
}

/// Gives the cache a range of addresses, all but the last granule of which it may then use.
///
/// # Safety
/// `range` must be reserved for the cache alone, in two or more whole granules, with nothing mapped.
pub unsafe fn adopt_addresses(device: &Device, range: Extent) -> Result<()> {
    // SAFETY: the contract is the same.
    unsafe { device.allocators()?.caching.adopt_range(range) }
}
