//! Asking the driver whether work has finished, and waiting until it has. What one caller learns, all then know.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::mark::Mark;
use super::point::Point;
use super::points::Points;
use super::recording::Timeline;
use crate::driver::EventKind;
use crate::error::{Error, Result};
use crate::primitives::pause;
use crate::wait::reactor::{Pending, Sequence, stepping};
use crate::wait::{Deadline, Wait, poll_pausing, poll_until};

const AWAITED: &str = "GPU work to finish";

impl Mark {
    /// Whether the work before it has finished, asking the driver if that is not yet known.
    pub fn poll(&self) -> Result<bool> {
        if self.is_known_reached() {
            return Ok(true);
        }
        // SAFETY: the mark owns the event.
        let finished = unsafe { self.event.pool.driver.query_event(self.event.raw) }?;
        if finished {
            self.note_reached()?;
        }
        Ok(finished)
    }

    /// As `poll`, but nothing is learnt from it.
    pub(super) fn peek(&self) -> Result<bool> {
        // SAFETY: the mark owns the event.
        Ok(self.is_known_reached() || unsafe { self.event.pool.driver.peek_at_event(self.event.raw) }?)
    }

    /// Waits until the work before it has finished.
    pub async fn reached(self: Arc<Self>, wait: Wait) -> Result<()> {
        let mark = self.clone();
        self.reached_by(wait, pause, move || mark.poll()).await
    }

    /// As `reached`, with another way to ask, and the pause that suits it while a thread spins.
    pub async fn reached_by(
        &self,
        wait: Wait,
        pause: fn(),
        mut is_reached: impl FnMut() -> Result<bool> + Send + 'static,
    ) -> Result<()> {
        let look = move || Ok(is_reached()?.then_some(()));
        match wait {
            _ if self.is_known_reached() => Ok(()),
            Wait::Blocking(Deadline::Known) => Err(Error::NotReady),
            Wait::Blocking(deadline) => poll_pausing(pause, deadline, AWAITED, look),
            Wait::Awaited => self.in_order(stepping(look))?.await,
        }
    }

    /// Has the reactor step `task` once the earlier marks of its timeline that are awaited have been reached.
    pub fn in_order(&self, task: impl Future<Output = Result<()>> + Send + 'static) -> Result<Pending<()>> {
        self.event.pool.reactor.run(Some((Sequence::Timeline(self.point.timeline().get()), self.rank())), task)
    }

    /// A timed event must itself have been reached before its time can be read.
    fn is_known_reached(&self) -> bool {
        self.event.kind == EventKind::Plain && self.point.is_finished()
    }

    /// For a caller that has learnt some other way that the stream has got here. A wait for a device that faults ends
    /// with the work undone, so this fails if any peer that the stream waited for has.
    pub fn note_reached(&self) -> Result<()> {
        let is_open = |point: &Point| !point.is_finished();
        for peer in self.peers.iter().filter(is_open) {
            // If it has finished meanwhile, its timeline may be another stream's.
            Timeline::of(peer).check_health().or_else(|fault| if peer.is_finished() { Ok(()) } else { Err(fault) })?;
        }
        let own = (!self.is_partial()).then_some(self.point);
        self.peers.iter().chain(self.follows.iter()).chain(own).filter(is_open).for_each(Point::note_finished);
        Ok(())
    }

    /// The time from `start` to this mark. Both must be timed, finished, and of one device.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        if self.device() != start.device() {
            return Err(Error::WrongDevice { expected: self.device(), found: start.device() });
        }
        if self.event.kind != EventKind::Timed || start.event.kind != EventKind::Timed {
            return Err(Error::invalid("only events from `record_timed_event` have a time"));
        }
        if !start.poll()? || !self.poll()? {
            return Err(Error::NotReady);
        }
        // SAFETY: the marks own the events, which are of this driver.
        unsafe { self.event.pool.driver.elapsed(start.raw(), self.raw()) }
    }
}

impl Point {
    /// The earliest mark that covers it, recorded now if there is none. `None` if it is known to have finished.
    #[inline]
    pub fn mark(self) -> Result<Option<Arc<Mark>>> {
        if self.is_finished() { Ok(None) } else { Timeline::of(self).mark_covering(self) }
    }

    /// Whether it has finished, asking the driver if that is not yet known.
    pub fn poll(self) -> Result<bool> {
        let is_finished = self.mark()?.map_or(Ok(true), |mark| mark.poll())?;
        // The mark that covers it may be displaced before it finishes, and so may each one after that.
        if !is_finished && Timeline::of(self).is_crowded() {
            self.catch_up();
        }
        Ok(is_finished || self.is_finished())
    }

    /// As `is_over`, asking the driver if that is not yet known. A call that fails counts as no.
    pub fn poll_over(self) -> bool {
        match self.poll() {
            // It also stands for the work that it followed, and that may still be running on another device.
            Err(Error::Fault { .. }) => {
                let is_over = |peer: Point| matches!(peer.poll(), Ok(true) | Err(Error::Fault { .. }));
                Timeline::of(self).followed_peers().iter().all(is_over).then(|| self.note_over()).is_some()
            }
            outcome => outcome.unwrap_or(false),
        }
    }

    /// Learns what it can about its stream, for callers that can do without knowing.
    pub fn refresh(self) {
        // Even if the point itself is not finished, earlier work on its stream may be.
        if !self.poll_over() {
            self.catch_up();
        }
    }

    /// Whether a capture keeps it from getting an event. The capture may be waiting for whoever would wait for this.
    pub fn is_out_of_reach(self) -> bool {
        matches!(self.mark(), Err(Error::Capturing { .. }))
    }

    /// Whether it stands for the work of every stream.
    pub fn is_whole_device(self) -> bool {
        Timeline::of(self).is_whole_device()
    }

    /// Polls its timeline's marks, oldest first, until one has not finished.
    fn catch_up(self) {
        _ = Timeline::of(self).marks().iter().all(|mark| matches!(mark.poll(), Ok(true)));
    }
}

impl Points {
    /// Whether all have finished. Every one is asked about, so that all get their events at once.
    pub fn poll(&self) -> Result<bool> {
        self.iter().try_fold(true, |all, point| Ok(point.poll()? && all))
    }

    /// Learns what it can about which have finished, for callers that can do without knowing.
    pub fn refresh(&self) {
        self.iter().for_each(Point::refresh);
    }

    /// Waits until all have finished. Their events are recorded now, so the future calls no driver.
    pub fn finished(&self, wait: Wait) -> impl Future<Output = Result<()>> + use<> {
        let marks = match wait {
            Wait::Blocking(deadline) => self.wait(deadline).map(|()| Vec::new()),
            Wait::Awaited => self.iter().filter_map(|point| point.mark().transpose()).collect(),
        };
        async move {
            // They are awaited together, so that any fault is seen.
            let mut left: Vec<_> = marks?.into_iter().map(|mark| Box::pin(mark.reached(wait))).collect();
            poll_fn(|context| {
                let mut fault = Ok(());
                left.retain_mut(|wait| wait.as_mut().poll(context).map_err(|error| fault = Err(error)).is_pending());
                if fault.is_err() || left.is_empty() { Poll::Ready(fault) } else { Poll::Pending }
            })
            .await
        }
    }

    /// Blocks until all have finished.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        if matches!(deadline, Deadline::Known) {
            return if self.are_finished() { Ok(()) } else { Err(Error::NotReady) };
        }
        if self.poll()? {
            return Ok(());
        }
        // A look ends at the first that has not finished, and the next begins after it, so that any fault is seen.
        let mut left: VecDeque<_> = self.iter().collect();
        poll_until(deadline, AWAITED, || {
            while let Some(point) = left.pop_front() {
                if !point.poll()? {
                    left.push_back(point);
                    break;
                }
            }
            Ok(left.is_empty())
        })
    }
}
