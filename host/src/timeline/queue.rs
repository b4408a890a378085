//! A stream as the layers below `Stream` see it: a raw handle and its timeline.

use std::any::Any;
use std::panic::{AssertUnwindSafe, Location, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::context::Context;
use super::mark::Mark;
use super::point::{Point, TimelineIndex};
use super::points::Points;
use super::recording::{Handle, StreamKind, Timeline};
use crate::driver::{EventKind, Origin, Priority, Process, RawStream};
use crate::error::Result;
use crate::id::StreamId;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicBool, QuickMutex, thread_number};

pub struct Queue {
    context: Arc<Context>,
    handle: Handle,
    process: Process,
    timeline: &'static Timeline,
    is_vouched: AtomicBool,
    device_wide: OnceCell<Arc<Self>>,
    ended_before_next: QuickMutex<Points>,
    /// What keeps an adopted stream alive, if that is up to us.
    owner: Option<Box<dyn Any + Send + Sync + UnwindSafe + RefUnwindSafe>>,
}

impl Queue {
    pub fn create(context: &Arc<Context>, priority: Priority) -> Result<Self> {
        let raw = context.with_room(|| context.driver().create_stream(priority))?;
        Ok(Self::open(context, raw, StreamKind::Owned))
    }

    /// # Safety
    /// `raw` must be a stream of the context's device, and outlive the queue.
    pub unsafe fn adopt(context: &Arc<Context>, raw: RawStream) -> Self {
        Self::open(context, raw, StreamKind::Adopted)
    }

    /// # Safety
    /// `raw` must be a live stream of the context's device whenever work is queued on the queue.
    pub unsafe fn transient(context: &Arc<Context>, raw: RawStream) -> Self {
        Self::open(context, raw, StreamKind::Transient)
    }

    /// The calling thread's own default stream.
    pub fn per_thread(context: &Arc<Context>) -> Self {
        Self::open(context, RawStream::PER_THREAD, StreamKind::OfThread(thread_number()))
    }

    /// Drops `owner` only when it has let go of its handle.
    pub fn kept_alive_by(mut self, owner: impl Any + Send + Sync) -> Self {
        self.owner = Some(Box::new(AssertUnwindSafe(owner)));
        self
    }

    /// One that is given no work, and whose points stand for the work of the whole device.
    pub fn whole_device(context: &Arc<Context>) -> Self {
        Self::open(context, RawStream::DEFAULT, StreamKind::WholeDevice)
    }

    fn open(context: &Arc<Context>, raw: RawStream, kind: StreamKind) -> Self {
        let id = StreamId::next();
        let handle = || Handle { id, raw, kind, events: context.events().clone() };
        let timeline = Timeline::open(handle());
        if kind != StreamKind::Owned {
            timeline.counters.expose();
        }
        context.streams.note(timeline.counters.start());
        let (is_vouched, device_wide) = (AtomicBool::new(false), OnceCell::new());
        Self {
            context: context.clone(),
            handle: handle(),
            process: Process::current(),
            timeline,
            is_vouched,
            device_wide,
            ended_before_next: QuickMutex::default(),
            owner: None,
        }
    }

    /// A [whole-device](Self::whole_device) queue that is this stream's alone. Memory that is freed behind its tail
    /// serves it again at once, as any queue's does, and serves nothing else until every stream has got that far.
    #[inline]
    pub fn device_wide(&self) -> &Arc<Self> {
        self.device_wide.get_or_init(|| Arc::new(Self::whole_device(&self.context)))
    }

    /// Whether it can be ordered after other work.
    pub fn can_wait(&self) -> bool {
        self.handle.kind != StreamKind::WholeDevice
    }

    /// For a transient stream.
    ///
    /// # Safety
    /// While this is set, the stream must stay alive.
    pub unsafe fn set_vouched(&self, is_vouched: bool) {
        let gate = &self.context.events().gate;
        if is_vouched {
            // SAFETY: the contract is the same.
            unsafe { gate.watch(self.raw()) };
        } else {
            // If this fails, the work so far is waited for as any transient stream's is.
            _ = self.mark(EventKind::Plain);
            gate.unwatch(self.raw());
        }
        self.timeline.set_kind(if is_vouched { StreamKind::Adopted } else { StreamKind::Transient });
        self.is_vouched.store(is_vouched, SeqCst);
    }

    /// While it is, its handle can be no other stream's.
    #[inline]
    pub fn is_vouched(&self) -> bool {
        self.is_vouched.load(SeqCst)
    }

    pub fn id(&self) -> StreamId {
        self.handle.id
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The handle, for a driver call that the caller then counts with `tick`.
    pub fn raw(&self) -> RawStream {
        self.handle.raw
    }

    #[track_caller]
    pub fn origin(&self) -> Origin {
        Origin { raw: self.raw(), stream: self.id(), caller: Location::caller() }
    }

    /// Assumes from now on that there may be work on the stream that was never counted.
    pub fn expose(&self) {
        self.timeline.counters.expose();
    }

    /// Undoes one `expose`. The work that was queued meanwhile must have been counted.
    pub fn conceal(&self) {
        self.timeline.counters.conceal();
    }

    /// Whether another library is capturing it. This or `refuse_driver_capture` must come before anything is queued.
    #[inline]
    pub fn is_driver_captured(&self) -> Result<bool> {
        self.handle.is_driver_captured(self.timeline.counters.is_exposed())
    }

    #[inline]
    pub fn refuse_driver_capture(&self) -> Result<()> {
        self.handle.refuse_driver_capture(self.timeline.counters.is_exposed())
    }

    /// Counts work that has just been queued.
    #[inline]
    pub fn tick(&self) -> Point {
        self.timeline.counters.tick()
    }

    /// Everything queued so far.
    #[inline]
    pub fn tail(&self) -> Point {
        self.timeline.counters.tail()
    }

    /// A point that is finished from the start, and serves to name this stream.
    #[inline]
    pub fn start(&self) -> Point {
        self.timeline.counters.start()
    }

    /// Which timeline this stream's points are on.
    #[inline]
    pub fn timeline(&self) -> TimelineIndex {
        self.timeline.counters.index()
    }

    /// Records an event at the tail.
    pub fn mark(&self, kind: EventKind) -> Result<Arc<Mark>> {
        self.timeline.mark_tail(kind)
    }

    /// Whether work queued from now on is known to come after `point`.
    #[inline]
    pub fn follows(&self, point: Point) -> bool {
        self.timeline.follows(point)
    }

    /// Some work that will have ended before the next kernel begins, even one that overlaps.
    pub fn ended_before_next(&self) -> &QuickMutex<Points> {
        &self.ended_before_next
    }

    /// A few of the points that it follows.
    pub fn some_followed(&self) -> Points {
        self.timeline.some_followed()
    }

    /// All that it follows across devices.
    pub fn followed_peers(&self) -> Points {
        self.timeline.followed_peers()
    }

    #[inline]
    pub fn follows_all(&self, points: &Points) -> bool {
        points.iter().all(|point| self.follows(point))
    }

    /// Orders work queued from now on after `point`, with a wait only if it needs one.
    pub fn follow(&self, point: Point) -> Result<()> {
        if self.follows(point) {
            return Ok(());
        }
        point.mark()?.map_or(Ok(()), |mark| self.wait_for(&mark))
    }

    pub fn follow_all(&self, points: &Points) -> Result<()> {
        points.iter().try_for_each(|point| self.follow(point))
    }

    /// Orders work queued from now on after `mark`, and after nothing queued behind it.
    pub fn follow_mark(&self, mark: &Mark) -> Result<()> {
        self.context.check_peer(mark.device())?;
        if mark.is_partial() && mark.device() != self.context.info().id {
            // A peer's fault is found by the points that were waited for, and such a mark stands for none.
            return self.follow(mark.point());
        }
        if self.follows(mark.point()) { Ok(()) } else { self.wait_for(mark) }
    }

    fn wait_for(&self, mark: &Mark) -> Result<()> {
        self.context.check_peer(mark.device())?;
        self.refuse_driver_capture()?;
        let is_of_peer = mark.device() != self.context.info().id;
        // SAFETY: the queue keeps its stream alive, and the mark its event, which is of this driver.
        let wait = || unsafe { self.context.driver().wait_event(self.raw(), mark.raw()) };
        // Only a wait for another device can outlast the work that this one has already.
        let _submission = if is_of_peer { self.context.submit(wait).map(Some) } else { wait().map(|()| None) }?;
        self.tick();
        self.timeline.learn(mark, is_of_peer);
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let (timeline, driver) = (self.timeline, self.context.driver().clone());
        // Our own streams are kept until they have finished, so that events can be recorded on them.
        let owned = (self.handle.kind == StreamKind::Owned).then(|| self.raw());
        match self.handle.kind {
            StreamKind::Adopted => timeline.give_back(),
            // The device's work goes on, so no point may be taken after the one that is about to be waited for.
            StreamKind::WholeDevice => timeline.counters.close(),
            // A thread's own destructors run before the driver's, which are the C library's keys.
            StreamKind::OfThread(thread) if thread == thread_number() => timeline.give_back(),
            StreamKind::OfThread(_) => timeline.set_kind(StreamKind::Transient),
            StreamKind::Owned | StreamKind::Transient => {}
        }
        let end = self.tail();
        let mut is_open = true;
        self.context.reclaimer().soon_after(end.into(), move || {
            if std::mem::take(&mut is_open) {
                // The reclaimer also runs a job whose work was lost.
                end.poll().map_or_else(|fault| timeline.abandon(fault), |_| timeline.recycle());
            }
            // SAFETY: the stream is ours, and its timeline has let go of the handle.
            owned.map_or(Ok(()), |raw| unsafe { driver.destroy_stream(raw) })
        });
    }
}
