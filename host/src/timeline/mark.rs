//! Events, as proofs about points.

use std::sync::Arc;
use std::time::Duration;

use super::events::PooledEvent;
use super::point::Point;
use super::points::Points;
use crate::driver::{EventKind, RawEvent};
use crate::error::{Error, Result};
use crate::id::DeviceId;
use crate::wait::reactor::{Line, Pending, Rank, stepping};
use crate::wait::{Deadline, poll_until};

/// An event, and what it proves when it finishes or is waited for.
pub struct Mark {
    pub(super) point: Point,
    /// Set if the event is this one of several inside the work that ends at `point`. Then the point's end proves the
    /// event, but not the reverse.
    pub(super) part: Option<usize>,
    /// Some of what its stream followed when it was recorded.
    pub(super) follows: Points,
    /// All that its stream followed across devices.
    pub(super) peers: Points,
    pub(super) event: PooledEvent,
}

impl Mark {
    /// For an event that a graph records on its way to `end`. Its stream followed `peers` before it was launched.
    pub fn within(end: Point, part: usize, peers: Points, event: PooledEvent) -> Self {
        Self { point: end, part: Some(part), follows: Points::default(), peers, event }
    }

    pub fn is_partial(&self) -> bool {
        self.part.is_some()
    }

    pub fn point(&self) -> Point {
        self.point
    }

    pub fn device(&self) -> DeviceId {
        self.event.pool.driver.info().id
    }

    pub fn raw(&self) -> RawEvent {
        self.event.raw
    }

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

    /// Blocks until the work before it has finished.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        match deadline {
            Deadline::Known => Points::from(self.point).wait(deadline),
            _ => poll_until(deadline, "GPU work to finish", || self.poll()),
        }
    }

    /// As `wait`, by way of the reactor.
    pub async fn reached(self: Arc<Self>) -> Result<()> {
        let mark = self.clone();
        self.reached_by(move || mark.poll()).await
    }

    /// As `reached`, with another way to ask.
    pub async fn reached_by(&self, mut is_reached: impl FnMut() -> Result<bool> + Send + 'static) -> Result<()> {
        if self.is_known_reached() {
            return Ok(());
        }
        self.in_turn(stepping(move || Ok(is_reached()?.then_some(()))))?.await
    }

    /// Has the reactor step `task` once the earlier marks of its timeline that are awaited have been reached.
    pub fn in_turn(&self, task: impl Future<Output = Result<()>> + Send + 'static) -> Result<Pending<()>> {
        self.event.pool.reactor.run(Some((Line::Timeline(self.point.timeline().get()), self.rank())), task)
    }

    /// The marks of one timeline are reached in this order.
    pub fn rank(&self) -> Rank {
        (self.point.count(), self.part.unwrap_or(usize::MAX))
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
            peer.line.check_health().or_else(|fault| if peer.is_finished() { Ok(()) } else { Err(fault) })?;
        }
        let own = (!self.is_partial()).then_some(self.point);
        for point in self.peers.iter().chain(self.follows.iter()).chain(own).filter(is_open) {
            point.line.note_finished(point.tick);
        }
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
