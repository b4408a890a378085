//! Untyped, owned, tracked memory: what every kind of buffer is inside.

use std::sync::Arc;

use super::access::Region;
use super::tracker::Tracker;
use crate::allocator::{Allocation, Owner};
use crate::driver::{Access, Extent, Place, Watch};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::Stream;
use crate::timeline::Point;
use crate::wait::Deadline;

pub struct Span {
    pub extent: Extent,
    pub place: Place,
    pub tracker: Tracker,
    /// The stream that allocated it, if one did.
    pub home: Option<Point>,
    backing: Backing,
}

// Up to this size a move is a few instructions. Above it, it is a call to `memcpy`.
#[cfg(not(loom))]
const _: () = assert!(size_of::<Span>() <= 128);

#[derive(Default)]
enum Backing {
    /// It is empty, so it has no memory.
    #[default]
    Nothing,
    Whole(Owner, Watch),
    /// The whole allocation. Parts leave their uses with it, and the last one frees it.
    PartOf(Arc<Span>),
}

impl Span {
    #[inline(always)]
    pub fn new(allocation: Allocation, bytes: usize, place: Place, home: Option<Point>) -> Self {
        let Allocation { start, inherited, owner } = allocation;
        Self {
            extent: Extent { start, bytes },
            place,
            tracker: Tracker::inheriting(inherited),
            home,
            backing: Backing::Whole(owner, Watch::default()),
        }
    }

    /// Marks a new span as lying in memory that something else allocated.
    pub fn foreign(mut self) -> Self {
        if let Backing::Whole(_, watch) = &mut self.backing {
            *watch = Watch::none();
        }
        self
    }

    pub fn empty(place: Place) -> Self {
        let extent = Extent { start: DeviceAddress::NULL, bytes: 0 };
        Self { extent, place, tracker: Tracker::default(), home: None, backing: Backing::Nothing }
    }

    #[inline(always)]
    pub fn region(&self) -> Region<'_> {
        let whole = self.whole();
        if let Backing::Whole(_, watch) = &whole.backing {
            watch.reveal(whole.place.device, whole.extent);
        }
        Region { extent: self.extent, place: self.place, allocation: whole.extent.start, tracker: Some(&self.tracker) }
    }

    #[inline]
    fn whole(&self) -> &Self {
        match &self.backing {
            Backing::PartOf(whole) => whole,
            _ => self,
        }
    }

    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        stream.device().context().check_peer(self.place.device)?;
        self.tracker.record_stream(stream.queue().start());
        Ok(())
    }

    /// Blocks until the host may make this access.
    #[track_caller]
    pub fn wait_for_host(&self, access: Access, deadline: Deadline) -> Result<()> {
        self.tracker.before(access).wait(deadline)?;
        self.check_host_access(access)
    }

    /// Shows the race checker, if there is one, an access that the host is about to make. This never
    /// waits for the device, and is no driver call.
    #[inline]
    #[track_caller]
    pub fn check_host_access(&self, access: Access) -> Result<()> {
        match &self.whole().backing {
            Backing::Whole(_, watch) => watch.check_host_access(self.region().extent, access),
            _ => Ok(()),
        }
    }

    /// Keeps the first `bytes` and returns the rest. Both go on from the uses so far.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let whole = match std::mem::take(&mut self.backing) {
            Backing::PartOf(whole) => whole,
            backing => Arc::new(Self { tracker: Tracker::default(), backing, ..*self }),
        };
        self.backing = Backing::PartOf(whole.clone());
        let rest = Extent::between(self.extent.start.byte_add(bytes), self.extent.end());
        self.extent.bytes = bytes;
        Self { extent: rest, tracker: self.tracker.duplicate(), backing: Backing::PartOf(whole), ..*self }
    }

    /// Whether `next` is the part of the same allocation that begins where this one ends.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        matches!((&self.backing, &next.backing), (Backing::PartOf(ours), Backing::PartOf(theirs)) if Arc::ptr_eq(ours, theirs))
            && self.extent.end() == next.extent.start
    }

    /// Takes in the part that follows this one.
    pub fn join(&mut self, mut next: Self) {
        self.extent.bytes += next.extent.bytes;
        self.tracker.absorb(&mut next.tracker);
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        match std::mem::take(&mut self.backing) {
            Backing::Nothing => {}
            Backing::Whole(owner, watch) => {
                drop(watch);
                owner.release(self.extent, self.tracker.finish(self.home));
            }
            Backing::PartOf(whole) => whole.tracker.absorb(&mut self.tracker),
        }
    }
}
