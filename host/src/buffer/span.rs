//! Untyped, owned, tracked memory: what every kind of buffer is inside.

use std::sync::Arc;

use super::in_graphs::{Entries, GraphUse, Kept, ReplayLock, Usage};
use super::region::{Region, Tracking};
use super::temporary::{self, Temporary};
use super::tracker::Tracker;
use crate::allocator::{Allocation, Group, Owner, Shareable, Source};
use crate::driver::{Access, Extent, Place, Process, Watch};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::Stream;
use crate::timeline::Point;
use crate::wait::Deadline;

pub struct Span {
    pub extent: Extent,
    pub place: Place,
    /// As in a `ProcessLocal`, which would make it too large.
    pub process: Process,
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
    /// A capture allocated it. The span's extent is its provisional one.
    Temporary(Arc<Temporary>),
    /// The whole allocation. Parts leave their uses with it, and the last one frees it.
    PartOf(Arc<Span>),
}

impl Span {
    #[inline(always)]
    pub fn new(allocation: Allocation, bytes: usize, place: Place, home: Option<Point>) -> Self {
        let Allocation { start, inherited, owner } = allocation;
        let backing = Backing::Whole(owner, Watch::default());
        Self::of(Extent { start, bytes }, place, Tracker::inheriting(inherited), home, backing)
    }

    #[inline(always)]
    fn of(extent: Extent, place: Place, tracker: Tracker, home: Option<Point>, backing: Backing) -> Self {
        Self { extent, place, process: Process::of_open_device(), tracker, home, backing }
    }

    /// Device memory that is ready on `stream`.
    #[inline(always)]
    pub fn on(stream: &Stream, allocation: Allocation, bytes: usize) -> Self {
        Self::new(allocation, bytes, Place::on(stream.device().id()), Some(stream.queue().start()))
    }

    pub fn allocate(stream: &Stream, bytes: usize, source: Source, deadline: Deadline) -> Result<Self> {
        let allocation = stream.device().allocators()?.allocate(stream.queue(), bytes, source, deadline)?;
        Ok(Self::on(stream, allocation, bytes))
    }

    /// As `allocate`, in a memory group of the stream's device.
    pub fn allocate_in(group: Arc<Group>, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Self> {
        let allocation = stream.device().allocators()?.allocate_in(&group, stream.queue(), bytes, deadline)?;
        Ok(Self::on(stream, allocation, bytes).in_group(Some(group)))
    }

    /// Marks a new span as usable only while `group` is awake.
    pub fn in_group(mut self, group: Option<Arc<Group>>) -> Self {
        if let Some(group) = group {
            self.tracker.set_group(group);
            // A wake may write it before its address is first read, which is when a simulation would learn of it.
            self.region();
        }
        self
    }

    /// Marks a new span as lying in memory that something else allocated.
    pub fn foreign(mut self) -> Self {
        if let Backing::Whole(_, watch) = &mut self.backing {
            *watch = Watch::none();
        }
        self
    }

    /// As `allocate`, for the calling thread's capture.
    pub fn allocate_temporary(stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Self> {
        let (temporary, tracker) = (temporary::allocate(stream, bytes, deadline)?, Tracker::default());
        tracker.add_graph_use(GraphUse {
            graph: temporary.graph,
            usage: Usage::default(),
            temporary: Some(temporary.id),
        });
        let (extent, place) = (Extent { start: temporary.start().0, bytes }, Place::on(stream.device().id()));
        Ok(Self::of(extent, place, tracker, Some(stream.queue().start()), Backing::Temporary(temporary)))
    }

    pub fn empty(place: Place) -> Self {
        Self::of(Extent { start: DeviceAddress::NULL, bytes: 0 }, place, Tracker::default(), None, Backing::Nothing)
    }

    #[inline(always)]
    pub fn region(&self) -> Region<'_> {
        let (whole, mut temporary) = (self.whole(), None);
        match &whole.backing {
            Backing::Whole(_, watch) => watch.reveal(whole.place.device, whole.extent),
            Backing::Temporary(it) => temporary = Some(&**it),
            _ => {}
        }
        let (extent, place, allocation) = (self.extent, self.place, whole.extent.start);
        Region {
            extent,
            place,
            allocation,
            tracker: &self.tracker,
            tracking: Tracking::Whole,
            follows_length: false,
            temporary,
        }
    }

    #[inline]
    fn whole(&self) -> &Self {
        match &self.backing {
            Backing::PartOf(whole) => whole,
            _ => self,
        }
    }

    pub fn shareable(&self) -> Option<&Shareable> {
        match &self.whole().backing {
            Backing::Whole(Owner::Other(storage), _) => storage.as_shareable(),
            _ => None,
        }
    }

    /// Whether it has all of its allocation, and no other part of that is left.
    pub fn is_all(&self) -> bool {
        match &self.backing {
            Backing::PartOf(whole) => whole.extent == self.extent && Arc::strong_count(whole) == 1,
            _ => true,
        }
    }

    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        stream.device().enter()?.check_peer(self.place.device)?;
        self.tracker.record_stream(stream.queue().start());
        Ok(())
    }

    /// Blocks until the host may make this access, which it may for as long as it has the result.
    #[track_caller]
    pub fn wait_for_host(&self, access: Access, deadline: Deadline) -> Result<Option<ReplayLock>> {
        let lock = self.tracker.wait_for_host(access, deadline)?;
        self.check_host_access(access).map(|()| lock)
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

    /// For a growable buffer, whose span begins with all that it can be.
    pub fn resize(&mut self, bytes: usize) {
        self.region();
        self.extent.bytes = bytes;
        if let Backing::Whole(_, watch) = &self.backing {
            watch.resize(self.extent);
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
        Self { extent: rest, tracker: self.tracker.split_off(rest.start), backing: Backing::PartOf(whole), ..*self }
    }

    /// Whether `next` is the part of the same allocation that begins where this one ends.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        matches!((&self.backing, &next.backing), (Backing::PartOf(ours), Backing::PartOf(theirs)) if Arc::ptr_eq(ours, theirs))
            && self.extent.end() == next.extent.start
    }

    /// Takes in the part that follows this one.
    pub fn join(&mut self, mut next: Self) {
        self.extent.bytes += next.extent.bytes;
        self.tracker.join(&mut next.tracker, next.extent.start);
    }

    /// Leaves its memory to the graphs that use it, if any do.
    #[cold]
    fn leave_to_graphs(&mut self) {
        let entries = self.tracker.take_graphs();
        let foreign = self.tracker.with_foreign(std::mem::take);
        let foreign = Vec::from_iter(foreign.graphs());
        // Until its capture ends, a temporary has no memory to leave.
        let is_provisional = matches!(&self.whole().backing, Backing::Temporary(it) if !it.start().1);
        if !(entries.is_empty() && foreign.is_empty() || is_provisional) {
            let (tracker, backing) = (std::mem::take(&mut self.tracker), std::mem::take(&mut self.backing));
            let kept: Kept =
                Arc::new(KeptForGraphs { span: Self { tracker, backing, ..*self }, entries: entries.clone() });
            entries.iter().for_each(|entry| entry.keep(&kept));
            foreign.iter().for_each(|graph| graph.keep(kept.clone()));
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget((std::mem::take(&mut self.tracker), std::mem::take(&mut self.backing)));
        }
        if self.tracker.may_be_in_graph() {
            self.leave_to_graphs();
        }
        match std::mem::take(&mut self.backing) {
            Backing::Nothing => {}
            Backing::Whole(owner, watch) => {
                drop(watch);
                owner.release(self.extent, self.tracker.finish(self.home));
            }
            Backing::Temporary(temporary) => temporary.release(self.tracker.finish(self.home)),
            Backing::PartOf(whole) => whole.tracker.absorb(&mut self.tracker),
        }
    }
}

/// A dropped span that graphs still use. It goes with the last of them.
struct KeptForGraphs {
    span: Span,
    entries: Entries,
}

impl Drop for KeptForGraphs {
    fn drop(&mut self) {
        self.entries.iter().for_each(|entry| self.span.tracker.withhold(&entry.work_left()));
    }
}
