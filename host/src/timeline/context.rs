//! What all the streams and allocators of one device share.

use std::fmt;
use std::sync::Arc;

use super::foreign_graph::ForeignGraphs;
use super::reclaimer::Reclaimer;
use super::recording::Timeline;
use super::{EventPool, Points, Streams, Submission};
use crate::driver::{DeviceInfo, SharedDriver, TrimScope};
use crate::error::{Error, Result};
use crate::id::DeviceId;
use crate::wait::reactor::Reactor;
use crate::wait::{Deadline, poll_until};

pub struct Context {
    info: DeviceInfo,
    events: Arc<EventPool>,
    reclaimer: Reclaimer,
    pub(super) streams: Arc<Streams>,
    pub(super) foreign_graphs: ForeignGraphs,
}

/// Says that another library may be capturing a graph. While it lives, no event is recorded on another library's stream
/// or behind the whole device, and no allocation waits for work that would need one.
#[must_use]
pub struct ForeignCapture(Arc<EventPool>);

impl Context {
    pub fn new(driver: SharedDriver) -> Arc<Self> {
        let streams = Arc::new(Streams::default());
        Arc::new(Self {
            info: driver.info().clone(),
            events: EventPool::new(driver),
            reclaimer: Reclaimer::new(streams.clone()),
            streams,
            foreign_graphs: ForeignGraphs::default(),
        })
    }

    #[inline]
    pub fn driver(&self) -> &SharedDriver {
        &self.events.driver
    }

    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    pub fn events(&self) -> &Arc<EventPool> {
        &self.events
    }

    pub fn reactor(&self) -> &Reactor {
        &self.events.reactor
    }

    /// Makes a driver call that may need device memory for itself. The caller must hold none of the library's locks.
    #[inline(always)]
    pub fn with_room<T>(&self, call: impl FnMut() -> Result<T>) -> Result<T> {
        self.events.oom_retry.retry(TrimScope::AllIdle, call)
    }

    /// As `with_room`, for a call that queues work which may take long. The result is to be kept until that has its tick.
    #[inline(always)]
    pub fn submit(&self, mut call: impl FnMut() -> Result<()>) -> Result<Submission<'_>> {
        // Making room may wait for a free, so each attempt is admitted by itself.
        self.with_room(
            #[inline(always)]
            || {
                let submission = self.streams.admit();
                call().map(|()| submission)
            },
        )
    }

    /// Fails unless `found` is this device.
    #[inline]
    pub fn check_same(&self, found: DeviceId) -> Result<()> {
        if found == self.info.id { Ok(()) } else { Err(Error::WrongDevice { expected: self.info.id, found }) }
    }

    /// Fails unless this device can copy from `found` and wait for it.
    #[inline]
    pub fn check_peer(&self, found: DeviceId) -> Result<()> {
        if found.is_peer_of(self.info.id) { Ok(()) } else { self.check_same(found) }
    }

    /// Everything queued so far, on every stream.
    pub fn tails(&self) -> Points {
        self.streams.tails()
    }

    /// Blocks until all the work queued so far has finished, and what was dropped behind it is given back.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.driver().check_frees()?;
        self.driver().check_health()?;
        poll_until(deadline, "a cancelled future to let go", || Ok(!self.events.reactor.is_tidying()))?;
        // A job can queue a free on a stream, or drop something that leaves a job of its own.
        for _ in 0..2 {
            self.tails().wait(deadline)?;
            let receipt = self.reclaimer.receipt();
            poll_until(deadline, "dropped memory to be freed", || Ok(self.reclaimer.has_finished(receipt)))?;
        }
        self.driver().check_frees()
    }

    /// Returns when the events that other threads were recording have been recorded.
    pub fn note_foreign_capture(&self) -> ForeignCapture {
        self.events.gate.open_foreign();
        self.tails().iter().for_each(|tail| Timeline::of(tail).wait_for_recorders());
        ForeignCapture(self.events.clone())
    }

    /// Destroys the events that nothing needs.
    pub fn trim_events(&self) {
        self.tails().iter().for_each(|tail| Timeline::of(tail).forget_finished_marks());
        self.events.trim();
    }
}

impl Drop for ForeignCapture {
    fn drop(&mut self) {
        self.0.gate.close_foreign();
    }
}

impl fmt::Debug for ForeignCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForeignCapture").finish_non_exhaustive()
    }
}
