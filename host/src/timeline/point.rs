//! A stream's count of queued work, and places in that count. Nothing here takes a lock or calls the driver.

use std::sync::Weak;
use std::{fmt, ptr};

use super::mirror::{Mirror, Mirrors, WHOLE_TICK};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicU64, AtomicUsize, Padded};

/// A count of the work queued on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub(super) u64);

/// A timeline's place among all that there are. They are recycled, so it is small enough to index a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TimelineIndex(pub(super) usize);

impl TimelineIndex {
    #[inline]
    pub fn get(self) -> usize {
        self.0
    }
}

/// How much work a timeline has been given, and how much of that has finished.
#[derive(Default)]
pub(super) struct Counters {
    index: TimelineIndex,
    /// The last tick taken.
    queued: AtomicU64,
    /// Every tick up to this one is known to have finished. Waiters write it, so it is kept apart from
    /// what the launching thread writes.
    finished: Padded<AtomicU64>,
    /// The first tick of the stream that has this timeline now, or will have it next.
    opened_at: AtomicU64,
    /// While this is not zero the raw handle is known outside, so there may be work that was never counted.
    exposures: AtomicUsize,
    /// Every tick up to this one has finished or was lost to a fault, and so has all that it followed. It is a count
    /// and not a flag, so that a fault which is noted late cannot be taken for one of the next stream.
    ended: AtomicU64,
    mirrors: Mirrors,
}

impl Counters {
    pub fn new(index: TimelineIndex) -> Self {
        Self { index, ..Self::default() }
    }

    #[inline]
    pub fn index(&self) -> TimelineIndex {
        self.index
    }

    /// Counts work that has just been queued.
    #[inline]
    pub fn tick(&'static self) -> Point {
        self.at(self.queued.fetch_add(1, SeqCst) + 1)
    }

    /// The stream's first point, which is finished from the start and serves to name it.
    #[inline]
    pub fn start(&'static self) -> Point {
        self.at(self.opened_at.load(SeqCst))
    }

    /// Everything queued so far. On an exposed stream that is the tick not yet taken: any event that
    /// covers it must be recorded after this call, and so covers the uncounted work too.
    #[inline]
    pub fn tail(&'static self) -> Point {
        let uncounted = u64::from(self.is_exposed());
        self.at(self.queued.load(SeqCst) + uncounted)
    }

    /// As `tail`, without the work that was never counted.
    pub fn counted(&'static self) -> Point {
        self.at(self.queued.load(SeqCst))
    }

    /// As `counted`, after taking the ticks up to `tick` if they have not been taken.
    pub fn counted_up_to(&'static self, tick: Tick) -> Point {
        let counted = self.counted();
        if counted.tick >= tick { counted } else { self.at(tick.0.max(self.queued.fetch_max(tick.0, SeqCst))) }
    }

    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.exposures.load(SeqCst) > 0
    }

    pub fn expose(&self) {
        self.exposures.fetch_add(1, SeqCst);
    }

    pub fn conceal(&self) {
        self.exposures.fetch_sub(1, SeqCst);
    }

    /// Makes its points read as those of a stream that has gone, although they have not finished.
    pub fn close(&self) {
        self.opened_at.store(u64::MAX, SeqCst);
    }

    /// Makes all its points read as finished, so that the next stream can count on from there.
    pub fn reopen(&self) {
        // A tail read while the stream was exposed is one past the count, so skip that tick too.
        // `stream_tail` depends on the order of these stores.
        let next = self.queued.load(SeqCst) + 2;
        self.finished.0.store(next, SeqCst);
        self.opened_at.store(next, SeqCst);
        self.exposures.store(0, SeqCst);
        self.queued.store(next, SeqCst);
    }

    #[inline]
    fn at(&'static self, tick: u64) -> Point {
        Point { counters: self, tick: Tick(tick) }
    }
}

/// Everything queued on one stream up to some tick.
#[derive(Clone, Copy)]
pub struct Point {
    pub(super) counters: &'static Counters,
    pub(super) tick: Tick,
}

impl Point {
    /// Which timeline it is on.
    #[inline]
    pub fn timeline(self) -> TimelineIndex {
        self.counters.index
    }

    /// How far along its timeline it is.
    #[inline]
    pub fn count(self) -> u64 {
        self.tick.0
    }

    #[inline]
    pub(super) fn shares_timeline(self, other: Self) -> bool {
        ptr::eq(self.counters, other.counters)
    }

    /// Whether this point's finishing means that `other` has finished.
    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.shares_timeline(other) && self.tick >= other.tick
    }

    /// Whether it is already known to have finished.
    #[inline]
    pub fn is_finished(self) -> bool {
        self.tick.0 <= self.counters.finished.0.load(SeqCst)
    }

    /// Whether it is already known that nothing before it will touch memory again: it has finished, or
    /// was lost to a fault.
    pub fn is_over(self) -> bool {
        self.is_finished() || self.tick.0 <= self.counters.ended.load(SeqCst)
    }

    /// The present end of this point's stream, unless that stream has gone and finished.
    #[inline]
    pub fn stream_tail(self) -> Option<Self> {
        let tail = self.counters.tail();
        (self.tick.0 >= self.counters.opened_at.load(SeqCst)).then_some(tail)
    }

    /// Whether other libraries can queue work on this point's stream, unseen.
    #[inline]
    pub fn is_exposed(self) -> bool {
        self.counters.is_exposed()
    }

    pub(super) fn note_finished(self) {
        self.note_part_reached(WHOLE_TICK);
        self.counters.finished.0.fetch_max(self.tick.0, SeqCst);
    }

    pub(super) fn note_over(self) {
        self.counters.ended.fetch_max(self.tick.0, SeqCst);
    }

    /// For a caller that has seen a graph get to this `part` of the point's tick, of which the timeline keeps no count.
    pub fn note_part_reached(self, part: usize) {
        self.counters.mirrors.raise((self.count(), part));
    }

    /// Raises `mirror` with this point's timeline, until the point has finished.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has links"))]
    pub fn mirror_to(self, mirror: Weak<dyn Mirror>) {
        self.counters.mirrors.add(mirror, self.count());
        if self.is_finished() {
            self.note_part_reached(WHOLE_TICK);
        }
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.timeline().get(), self.tick.0)
    }
}
