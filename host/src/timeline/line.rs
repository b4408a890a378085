//! One stream's timeline: how much is queued, how much has finished, and what it follows.
//!
//! Timelines are never freed. When a stream has gone and its work has finished, its timeline goes to
//! a later stream, which counts on from there. So a [`Point`] is a plain copyable value with no
//! reference count, and a point of the earlier stream simply reads as finished.

use std::collections::VecDeque;
use std::sync::Arc;

use super::events::EventPool;
use super::mark::Mark;
use super::mirror::{Mirrors, WHOLE_TICK};
use super::point::{Point, Tick};
use super::points::Points;
use crate::driver::{EventKind, RawStream};
use crate::error::{Error, Result};
use crate::id::StreamId;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicU64, AtomicUsize, Mutex, Padded, QuickMutex, RwLock, global};

/// How many of its marks a timeline keeps for later waiters to share.
const KEPT_MARKS: usize = 8;

#[derive(Default)]
struct Spares {
    idle: Vec<&'static Timeline>,
    made: usize,
}

global!(static SPARES: Mutex<Spares>);

/// A timeline's place among all that there are. They are recycled, so it is small enough to index a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TimelineIndex(usize);

impl TimelineIndex {
    #[inline]
    pub fn get(self) -> usize {
        self.0
    }
}

/// Aligned so that streams on different threads share no cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Timeline {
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
    /// and not a flag, so that news of one stream that comes late says nothing of the next.
    ended: AtomicU64,
    /// The stream, while events may be recorded on it. Recorders share the lock, and only opening and
    /// closing take it alone, so that no call is in flight on a handle that its owner has taken back.
    tenant: RwLock<Tenant>,
    state: QuickMutex<State>,
    pub(super) mirrors: Mirrors,
}

#[derive(Default)]
enum Tenant {
    #[default]
    None,
    Open(Handle),
    Lost(Error),
}

impl Tenant {
    #[inline(always)]
    fn handle(&self) -> Result<&Handle> {
        match self {
            Self::Open(handle) => Ok(handle),
            Self::Lost(error) => Err(error.clone()),
            Self::None => unreachable!("every point of a recycled timeline has finished"),
        }
    }
}

/// Who decides how long a raw handle is valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tenure {
    /// We do.
    Owned,
    /// Its owner keeps it valid for as long as we hold it.
    Adopted,
    /// It is valid only during the calls that name it. Whoever else needs an event behind its work
    /// records one behind the work of the whole device.
    Visiting,
    /// It has no handle of its own, and is given no work. Its points stand for the work of the whole device.
    WholeDevice,
}

pub struct Handle {
    pub id: StreamId,
    pub raw: RawStream,
    pub tenure: Tenure,
    pub events: Arc<EventPool>,
}

#[derive(Default)]
struct State {
    /// Points of other streams that work queued from now on comes after. It saves waits, and need not be complete.
    follows: Points,
    /// Every unfinished point that it follows across devices, however indirectly.
    peers: Points,
    /// Recent marks, by rising tick.
    marks: VecDeque<Arc<Mark>>,
}

impl State {
    fn earliest_covering(&self, tick: Tick) -> Option<Arc<Mark>> {
        self.marks.iter().rev().take_while(|mark| mark.point.tick >= tick).last().cloned()
    }

    fn forget_finished_marks(&mut self) {
        while self.marks.pop_front_if(|kept| kept.point.is_finished()).is_some() {}
    }
}

impl Timeline {
    pub fn open(handle: Handle) -> &'static Self {
        let mut spares = SPARES.lock();
        let line = spares.idle.pop().unwrap_or_else(|| {
            spares.made += 1;
            Box::leak(Box::new(Self { index: TimelineIndex(spares.made - 1), ..Self::default() }))
        });
        drop(spares);
        *line.tenant.write() = Tenant::Open(handle);
        line
    }

    /// Stops using an adopted stream's handle, first leaving a mark that covers every point that it has.
    /// If that fails, its work is waited for as a visiting stream's is.
    pub fn give_back(&'static self) {
        let Tenant::Open(handle) = &mut *self.tenant.write() else { return };
        if let Ok(mut mark) = self.record(handle, Some(handle.raw), Tick(0), EventKind::Plain) {
            // The count has stopped for good, so no tail will ever be more than one past it.
            mark.point.tick.0 += 1;
            self.keep(mark);
        }
        handle.tenure = Tenure::Visiting;
    }

    /// Says whether a stream that is not ours may be used outside the calls that name it. When this returns, no call that
    /// went by the earlier tenure is in flight.
    pub fn set_tenure(&self, tenure: Tenure) {
        if let Tenant::Open(handle) = &mut *self.tenant.write() {
            handle.tenure = tenure;
        }
    }

    pub(super) fn is_whole_device(&self) -> bool {
        matches!(*self.tenant.read(), Tenant::Open(Handle { tenure: Tenure::WholeDevice, .. }))
    }

    /// Whether an event can be recorded on its stream at any time.
    pub(super) fn is_held(&self) -> bool {
        matches!(&*self.tenant.read(), Tenant::Open(handle) if handle.stream_if_held().is_some())
    }

    /// Returns when the events that were being recorded have been.
    pub(super) fn outlast_recorders(&self) {
        drop(self.tenant.write());
    }

    /// Makes its points read as those of a stream that has gone, although they have not finished.
    pub fn close(&self) {
        self.opened_at.store(u64::MAX, SeqCst);
    }

    /// Lets go of a stream whose work was lost, and never passes its timeline on. Whoever waits for that work gets `fault`.
    pub fn abandon(&self, fault: Error) {
        *self.tenant.write() = Tenant::Lost(fault);
        self.close();
        // Dropping a mark may call the driver, so they outlive the lock.
        let _marks = std::mem::take(&mut self.state.lock().marks);
    }

    /// For a tick that gave a fault when it was polled: whether it no longer stands for anything. It stands for the
    /// work that it followed too, and that may be running on another device.
    pub fn confirm_ended(&self, tick: Tick) -> bool {
        let peers = self.state.lock().peers.clone();
        let has_ended = peers.iter().all(|point| matches!(point.poll(), Ok(true) | Err(Error::Fault { .. })));
        if has_ended {
            self.ended.fetch_max(tick.0, SeqCst);
        }
        has_ended
    }

    pub fn ended(&self) -> Tick {
        Tick(self.ended.load(SeqCst))
    }

    /// Fails if the device of its present stream has faulted.
    pub(super) fn check_health(&self) -> Result<()> {
        match &*self.tenant.read() {
            Tenant::None => Ok(()),
            tenant => tenant.handle()?.events.driver.check_health(),
        }
    }

    pub(super) fn note_finished(&self, tick: Tick) {
        self.mirrors.raise((tick.0, WHOLE_TICK));
        self.finished.0.fetch_max(tick.0, SeqCst);
    }

    /// Lets go of a stream whose work has finished, and passes its timeline on.
    pub fn recycle(&'static self) {
        let mut tenant = self.tenant.write();
        *tenant = Tenant::None;
        // A tail read while the stream was exposed is one past the count, so skip that tick too.
        // `tail_since` depends on the order of these stores.
        let next = self.queued.load(SeqCst) + 2;
        self.finished.0.store(next, SeqCst);
        self.opened_at.store(next, SeqCst);
        self.exposures.store(0, SeqCst);
        self.queued.store(next, SeqCst);
        drop(tenant);
        // Dropping a mark may call the driver, so they outlive the lock.
        let _state = std::mem::take(&mut *self.state.lock());
        SPARES.lock().idle.push(self);
    }

    #[inline]
    pub fn index(&self) -> TimelineIndex {
        self.index
    }

    #[inline]
    pub fn finished(&self) -> Tick {
        Tick(self.finished.0.load(SeqCst))
    }

    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.exposures.load(SeqCst) > 0
    }

    pub fn expose(&self) {
        self.exposures.fetch_add(1, SeqCst);
    }

    /// Undoes one `expose`. The work that was queued meanwhile must have been counted.
    pub fn conceal(&self) {
        self.exposures.fetch_sub(1, SeqCst);
    }

    /// Counts work that has just been queued.
    #[inline]
    pub fn tick(&'static self) -> Point {
        Point { line: self, tick: Tick(self.queued.fetch_add(1, SeqCst) + 1) }
    }

    /// The stream's first point, which is finished from the start and serves to name it.
    #[inline]
    pub fn origin(&'static self) -> Point {
        Point { line: self, tick: Tick(self.opened_at.load(SeqCst)) }
    }

    /// Everything queued so far. On an exposed stream that is the tick not yet taken: any event that
    /// covers it must be recorded after this call, and so covers the uncounted work too.
    #[inline]
    pub fn tail(&'static self) -> Point {
        let uncounted = u64::from(self.is_exposed());
        Point { line: self, tick: Tick(self.queued.load(SeqCst) + uncounted) }
    }

    /// As `tail`, without the work that was never counted.
    pub(super) fn counted(&'static self) -> Point {
        Point { line: self, tick: Tick(self.queued.load(SeqCst)) }
    }

    /// The tail, if the stream that had `tick` still has this timeline.
    #[inline]
    pub fn tail_since(&'static self, tick: Tick) -> Option<Point> {
        let tail = self.tail();
        (tick.0 >= self.opened_at.load(SeqCst)).then_some(tail)
    }

    /// Whether work queued from now on is known to come after `point`.
    #[inline]
    pub fn follows(&self, point: Point) -> bool {
        std::ptr::eq(self, point.line) || point.is_finished() || self.state.lock().follows.covers(point)
    }

    /// Notes that a wait for `mark` has been queued and ticked.
    pub fn learn(&self, mark: &Mark, is_of_peer: bool) {
        let State { follows, peers, .. } = &mut *self.state.lock();
        let is_news = |point: &Point| !std::ptr::eq(self, point.line) && !point.is_finished();
        follows.prune(|point| !point.is_finished());
        follows.extend((!mark.is_partial()).then_some(mark.point));
        follows.extend(mark.follows.iter().filter(is_news));
        peers.extend(mark.peers.iter().filter(is_news));
        if is_of_peer {
            peers.insert(mark.point);
        }
    }

    /// A few of the points that work queued from now on comes after.
    pub fn some_followed(&self) -> Points {
        self.state.lock().follows.few()
    }

    /// All that work queued from now on comes after, across devices.
    pub fn followed_peers(&self) -> Points {
        self.state.lock().peers.clone()
    }

    /// The earliest mark that covers `tick`, recorded now if there is none. `None` if the tick is
    /// known to have finished.
    pub fn mark_covering(&'static self, tick: Tick) -> Result<Option<Arc<Mark>>> {
        if tick <= self.finished() {
            return Ok(None);
        }
        let tenant = self.tenant.read();
        // It may have finished meanwhile, and the timeline be another stream's.
        if tick <= self.finished() {
            return Ok(None);
        }
        let kept = self.state.lock().earliest_covering(tick);
        match kept {
            // A mark is forgotten once it has finished.
            None if tick > self.finished() => {
                let handle = tenant.handle()?;
                Ok(Some(self.keep(self.record(handle, handle.stream_if_held(), tick, EventKind::Plain)?)))
            }
            kept => Ok(kept),
        }
    }

    /// Records a new mark at the tail of a timeline that is open.
    pub fn mark_tail(&'static self, kind: EventKind) -> Result<Arc<Mark>> {
        let tenant = self.tenant.read();
        let handle = tenant.handle()?;
        Ok(self.keep(self.record(handle, Some(handle.raw), self.tail().tick, kind)?))
    }

    /// Whether a new mark would displace one that is not known to have finished.
    pub fn is_crowded(&self) -> bool {
        self.state.lock().marks.len() == KEPT_MARKS
    }

    /// Polls the kept marks, oldest first, until one has not finished.
    pub fn catch_up(&self) {
        let marks = self.state.lock().marks.clone();
        _ = marks.iter().all(|mark| matches!(mark.poll(), Ok(true)));
    }

    /// Records on `stream`, or if there is none, on the whole device.
    fn record(
        &'static self,
        handle: &Handle,
        stream: Option<RawStream>,
        at_least: Tick,
        kind: EventKind,
    ) -> Result<Mark> {
        if handle.tenure != Tenure::Owned && handle.events.gate.is_hushed() {
            return Err(Error::Capturing { stream: handle.raw });
        }
        handle.refuse_capture(self.is_exposed() && stream.is_some())?;
        let (follows, peers) = {
            let mut state = self.state.lock();
            state.forget_finished_marks();
            state.peers.forget_finished();
            (state.follows.few(), state.peers.clone())
        };
        let event = handle.events.take(kind)?;
        let mut tick = Tick(self.queued.load(SeqCst));
        if tick < at_least {
            tick = at_least.max(Tick(self.queued.fetch_max(at_least.0, SeqCst)));
        }
        let driver = &handle.events.driver;
        // SAFETY: the stream is alive while the caller holds the tenant's lock, and the event is ours.
        unsafe {
            match stream {
                Some(raw) => driver.record_event(event.raw, raw),
                None => handle.events.gate.between_captures(driver, || driver.record_event_on_device(event.raw)),
            }
        }?;
        Ok(Mark { point: Point { line: self, tick }, part: None, follows, peers, event })
    }

    fn keep(&self, mark: Mark) -> Arc<Mark> {
        let (mark, marks) = (Arc::new(mark), &mut self.state.lock().marks);
        if marks.len() == KEPT_MARKS {
            // The oldest stays, so that `catch_up` sees it finish however far the host runs ahead.
            marks.swap_remove_front(1);
        }
        // Only another thread that recorded meanwhile can have left a later one.
        match marks.iter().rev().take_while(|kept| kept.point.tick > mark.point.tick).count() {
            0 => marks.push_back(mark.clone()),
            later => marks.insert(marks.len() - later, mark.clone()),
        }
        mark
    }

    /// Lets the events of finished marks go back to their pool.
    pub fn forget_finished_marks(&self) {
        self.state.lock().forget_finished_marks();
    }
}

impl Handle {
    fn stream_if_held(&self) -> Option<RawStream> {
        matches!(self.tenure, Tenure::Owned | Tenure::Adopted).then_some(self.raw)
    }

    /// Only a stream whose handle is known outside can be under capture, and never the default one.
    #[inline(always)]
    pub fn refuse_capture(&self, exposed: bool) -> Result<()> {
        if exposed && self.raw != RawStream::DEFAULT { self.ask_about_capture() } else { Ok(()) }
    }

    fn ask_about_capture(&self) -> Result<()> {
        // SAFETY: the stream is held, or this is a call that names it.
        let is_capturing = unsafe { self.events.driver.is_capturing(self.raw) }?;
        if is_capturing { Err(Error::Capturing { stream: self.raw }) } else { Ok(()) }
    }
}
