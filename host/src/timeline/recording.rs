//! Recording events on a timeline's stream, and remembering what that stream has been made to wait for.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::events::EventPool;
use super::mark::Mark;
use super::point::{Counters, Point, Tick, TimelineIndex};
use super::points::Points;
use crate::driver::{EventKind, RawStream};
use crate::error::{Error, Result};
use crate::id::StreamId;
use crate::primitives::{Mutex, QuickMutex, RwLock, global, thread_number};

/// How many of its marks a timeline keeps for later waiters to share.
const KEPT_MARKS: usize = 8;

// Every timeline, by its index. loom drops a failed test's statics outside its model, where dropping this would abort.
global!(static ALL: ManuallyDrop<boxcar::Vec<&'static Timeline>>);
// Those that have no stream now.
global!(static IDLE: Mutex<Vec<&'static Timeline>>);

#[derive(Default)]
pub(super) struct Timeline {
    pub counters: Counters,
    /// The stream, while events may be recorded on it. Recorders share the lock, and only opening and
    /// closing take it alone, so that no call is in flight on a handle that its owner has taken back.
    stream: RwLock<Slot>,
    state: QuickMutex<State>,
}

#[derive(Default)]
enum Slot {
    #[default]
    None,
    Open(Handle),
    Lost(Error),
}

impl Slot {
    #[inline(always)]
    fn handle(&self) -> Result<&Handle> {
        match self {
            Self::Open(handle) => Ok(handle),
            Self::Lost(error) => Err(error.clone()),
            Self::None => unreachable!("every point of a recycled timeline has finished"),
        }
    }
}

/// How long a stream's raw handle is valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamKind {
    /// Until we destroy it.
    Owned,
    /// For as long as we hold it, as its owner has promised.
    Adopted,
    /// Only during the calls that name it. Whoever else needs an event behind its work
    /// records one behind the work of the whole device.
    Transient,
    /// Only on the thread of this number, whose own default stream it is. To any other it is transient, and takes no work.
    OfThread(usize),
    /// It has no handle of its own, and is given no work. Its points stand for the work of the whole device.
    WholeDevice,
}

pub(super) struct Handle {
    pub id: StreamId,
    pub raw: RawStream,
    pub kind: StreamKind,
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
        let new =
            |index| &*Box::leak(Box::new(Self { counters: Counters::new(TimelineIndex(index)), ..Self::default() }));
        let idle = IDLE.lock().pop();
        let timeline = idle.unwrap_or_else(|| ALL[ALL.push_with(new)]);
        *timeline.stream.write() = Slot::Open(handle);
        timeline
    }

    pub fn of(point: Point) -> &'static Self {
        ALL[point.timeline().get()]
    }

    /// Stops using an adopted stream's handle, first leaving a mark that covers every point that it has.
    /// If that fails, its work is waited for as a transient stream's is.
    pub fn give_back(&'static self) {
        let Slot::Open(handle) = &mut *self.stream.write() else { return };
        if let Ok(mut mark) = self.record(handle, Some(handle.raw), Tick(0), EventKind::Plain) {
            // The count has stopped for good, so no tail will ever be more than one past it.
            mark.point.tick.0 += 1;
            self.keep(mark);
        }
        handle.kind = StreamKind::Transient;
    }

    /// Says whether a stream that is not ours may be used outside the calls that name it. When this returns, no call that
    /// went by the earlier kind is in flight.
    pub fn set_kind(&self, kind: StreamKind) {
        if let Slot::Open(handle) = &mut *self.stream.write() {
            handle.kind = kind;
        }
    }

    pub fn is_whole_device(&self) -> bool {
        matches!(*self.stream.read(), Slot::Open(Handle { kind: StreamKind::WholeDevice, .. }))
    }

    /// Whether an event can be recorded on its stream at any time.
    pub fn is_held(&self) -> bool {
        matches!(&*self.stream.read(), Slot::Open(Handle { kind: StreamKind::Owned | StreamKind::Adopted, .. }))
    }

    /// Returns when no call that was recording an event is still in flight.
    pub fn wait_for_recorders(&self) {
        drop(self.stream.write());
    }

    /// Lets go of a stream whose work was lost, and never passes its timeline on. Whoever waits for that work gets `fault`.
    pub fn abandon(&self, fault: Error) {
        *self.stream.write() = Slot::Lost(fault);
        self.counters.close();
        // Dropping a mark may call the driver, so they outlive the lock.
        let _marks = std::mem::take(&mut self.state.lock().marks);
    }

    /// Fails if the device of its present stream has faulted.
    pub fn check_health(&self) -> Result<()> {
        match &*self.stream.read() {
            Slot::None => Ok(()),
            slot => slot.handle()?.events.driver.check_health(),
        }
    }

    /// Lets go of a stream whose work has finished, and passes its timeline on.
    pub fn recycle(&'static self) {
        let mut slot = self.stream.write();
        *slot = Slot::None;
        self.counters.reopen();
        drop(slot);
        // Dropping a mark may call the driver, so they outlive the lock.
        let _state = std::mem::take(&mut *self.state.lock());
        IDLE.lock().push(self);
    }

    /// Whether work queued from now on is known to come after `point`.
    #[inline]
    pub fn follows(&self, point: Point) -> bool {
        std::ptr::eq(&self.counters, point.counters) || point.is_finished() || self.state.lock().follows.covers(point)
    }

    /// Notes that a wait for `mark` has been queued and ticked.
    pub fn learn(&self, mark: &Mark, is_of_peer: bool) {
        let State { follows, peers, .. } = &mut *self.state.lock();
        let is_news = |point: &Point| !std::ptr::eq(&self.counters, point.counters) && !point.is_finished();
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

    /// The earliest mark that covers one of its points, recorded now if there is none. `None` if the point is
    /// known to have finished.
    pub fn mark_covering(&'static self, point: Point) -> Result<Option<Arc<Mark>>> {
        let slot = self.stream.read();
        // If it has finished, the timeline may be another stream's.
        if point.is_finished() {
            return Ok(None);
        }
        let kept = self.state.lock().earliest_covering(point.tick);
        match kept {
            // A mark is forgotten once it has finished.
            None if !point.is_finished() => {
                let handle = slot.handle()?;
                Ok(Some(self.keep(self.record(handle, handle.stream_if_held(), point.tick, EventKind::Plain)?)))
            }
            kept => Ok(kept),
        }
    }

    /// Records a new mark at the tail of a timeline that is open.
    pub fn mark_tail(&'static self, kind: EventKind) -> Result<Arc<Mark>> {
        let slot = self.stream.read();
        let handle = slot.handle()?;
        Ok(self.keep(self.record(handle, Some(handle.raw), self.counters.tail().tick, kind)?))
    }

    /// Whether a new mark would displace one that is not known to have finished.
    pub fn is_crowded(&self) -> bool {
        self.state.lock().marks.len() == KEPT_MARKS
    }

    /// Its recent marks, oldest first.
    pub fn marks(&self) -> VecDeque<Arc<Mark>> {
        self.state.lock().marks.clone()
    }

    /// Records on `stream`, or if there is none, on the whole device.
    fn record(
        &'static self,
        handle: &Handle,
        stream: Option<RawStream>,
        at_least: Tick,
        kind: EventKind,
    ) -> Result<Mark> {
        if handle.kind != StreamKind::Owned && handle.events.gate.has_foreign_capture() {
            return Err(Error::Capturing { stream: handle.raw });
        }
        handle.refuse_driver_capture(self.counters.is_exposed() && stream.is_some())?;
        let (follows, peers) = {
            let mut state = self.state.lock();
            state.forget_finished_marks();
            state.peers.forget_finished();
            (state.follows.few(), state.peers.clone())
        };
        let event = handle.events.take(kind)?;
        let point = self.counters.counted_up_to(at_least);
        let driver = &handle.events.driver;
        // SAFETY: the stream is alive while the caller holds the stream's lock, and the event is ours.
        unsafe {
            match stream {
                Some(raw) => driver.record_event(event.raw, raw),
                None => handle.events.gate.between_captures(driver, || driver.record_event_on_device(event.raw)),
            }
        }?;
        Ok(Mark { point, part: None, follows, peers, event })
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
        match self.kind {
            StreamKind::Owned | StreamKind::Adopted => Some(self.raw),
            StreamKind::OfThread(thread) => (thread == thread_number()).then_some(self.raw),
            StreamKind::Transient | StreamKind::WholeDevice => None,
        }
    }

    /// Only a stream whose handle is known outside can be under capture, and never the default one.
    #[inline(always)]
    pub fn is_driver_captured(&self, exposed: bool) -> Result<bool> {
        if exposed && self.raw != RawStream::DEFAULT { self.ask_about_capture() } else { Ok(false) }
    }

    #[inline(always)]
    pub fn refuse_driver_capture(&self, exposed: bool) -> Result<()> {
        if self.is_driver_captured(exposed)? { Err(Error::Capturing { stream: self.raw }) } else { Ok(()) }
    }

    fn ask_about_capture(&self) -> Result<bool> {
        if matches!(self.kind, StreamKind::OfThread(thread) if thread != thread_number()) {
            return Err(Error::invalid("a per-thread default stream can be used only on its own thread"));
        }
        // SAFETY: the stream is held, or this is a call that names it.
        unsafe { self.events.driver.is_capturing(self.raw) }
    }
}
