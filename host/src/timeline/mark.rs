//! Events, as proofs about points.

use std::time::Duration;

use super::events::PooledEvent;
use super::point::Point;
use super::points::Points;
use crate::driver::{EventKind, RawEvent};
use crate::error::{Error, Result};
use crate::id::DeviceId;

/// An event, and what it proves when it finishes or is waited for.
pub struct Mark {
    pub(super) point: Point,
    /// Some of what its stream followed when it was recorded.
    pub(super) follows: Points,
    /// All that its stream followed across devices.
    pub(super) peers: Points,
    pub(super) event: PooledEvent,
}

impl Mark {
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
        // A timed event must itself have been reached before its time can be read.
        if self.event.kind == EventKind::Plain && self.point.is_finished() {
            return Ok(true);
        }
        // SAFETY: the mark owns the event.
        let finished = unsafe { self.event.pool.driver.query_event(self.event.raw) }?;
        if finished {
            self.note_reached()?;
        }
        Ok(finished)
    }

    /// For a caller that has learnt some other way that the stream has got here. A wait for a device that faults ends
    /// with the work undone, so this fails if any peer that the stream waited for has.
    pub fn note_reached(&self) -> Result<()> {
        let is_open = |point: &Point| !point.is_finished();
        for peer in self.peers.iter().filter(is_open) {
            // If it has finished meanwhile, its timeline may be another stream's.
            peer.line.check_health().or_else(|fault| if peer.is_finished() { Ok(()) } else { Err(fault) })?;
        }
        for point in self.peers.iter().chain(self.follows.iter()).chain([self.point]).filter(is_open) {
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
