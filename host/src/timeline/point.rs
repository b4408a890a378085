//! A place on a timeline.

use std::sync::Arc;
use std::{fmt, ptr};

use super::line::{Timeline, TimelineIndex};
use super::mark::Mark;
use crate::error::{Error, Result};

/// A count of the work queued on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub(super) u64);

/// Everything queued on one stream up to some tick.
#[derive(Clone, Copy)]
pub struct Point {
    pub(super) line: &'static Timeline,
    pub(super) tick: Tick,
}

impl Point {
    /// Which timeline it is on.
    #[inline]
    pub fn timeline(self) -> TimelineIndex {
        self.line.index()
    }

    /// How far along its timeline it is.
    #[inline]
    pub fn count(self) -> u64 {
        self.tick.0
    }

    /// The earliest mark that covers it, recorded now if there is none. `None` if it is known to have finished.
    #[inline]
    pub fn mark(self) -> Result<Option<Arc<Mark>>> {
        self.line.mark_covering(self.tick)
    }

    /// Lets the events of its timeline's finished marks go back to their pool.
    pub fn forget_finished_marks(self) {
        self.line.forget_finished_marks();
    }

    #[inline]
    pub(super) fn is_beside(self, other: Self) -> bool {
        ptr::eq(self.line, other.line)
    }

    /// Whether this point's finishing means that `other` has finished.
    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.is_beside(other) && self.tick >= other.tick
    }

    /// Whether it is already known to have finished. This asks no driver and takes no lock.
    #[inline]
    pub fn is_finished(self) -> bool {
        self.tick <= self.line.finished()
    }

    /// Whether it has finished, asking the driver if that is not yet known.
    pub fn poll(self) -> Result<bool> {
        let is_finished = self.mark()?.map_or(Ok(true), |mark| mark.poll())?;
        // The mark that covers it may be displaced before it finishes, and so may each one after that.
        if !is_finished && self.line.is_crowded() {
            self.line.catch_up();
        }
        Ok(is_finished || self.is_finished())
    }

    /// Whether it is already known that nothing before it will touch memory again: it has finished, or
    /// was lost to a fault.
    pub fn is_over(self) -> bool {
        self.is_finished() || self.tick <= self.line.ended()
    }

    /// As `is_over`, asking the driver if that is not yet known. A call that fails counts as no.
    pub fn poll_over(self) -> bool {
        match self.poll() {
            Err(Error::Fault { .. }) => self.line.confirm_ended(self.tick),
            outcome => outcome.unwrap_or(false),
        }
    }

    /// Whether a capture keeps it from getting an event. The capture may be waiting for whoever would wait for this.
    pub fn is_out_of_reach(self) -> bool {
        matches!(self.mark(), Err(Error::Capturing { .. }))
    }

    /// Learns what it can about its stream, for callers that can do without knowing.
    pub fn refresh(self) {
        // Even if the point itself is not finished, earlier work on its stream may be.
        if !self.poll_over() {
            self.line.catch_up();
        }
    }

    /// The present end of this point's stream, unless that stream has gone and finished.
    #[inline]
    pub fn stream_tail(self) -> Option<Self> {
        self.line.tail_since(self.tick)
    }

    /// Whether it stands for the work of every stream.
    pub fn is_whole_device(self) -> bool {
        self.line.is_whole_device()
    }

    /// Whether other libraries can queue work on this point's stream, unseen.
    #[inline]
    pub fn is_exposed(self) -> bool {
        self.line.is_exposed()
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.timeline().get(), self.tick.0)
    }
}
