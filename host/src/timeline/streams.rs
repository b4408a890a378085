//! All the streams of a device, and the way to have them all idle at once.
//!
//! Some of the driver's frees wait for the whole device, and meanwhile hold a lock that every launch, copy and event needs. Behind a
//! stalled stream that would stop the process, for good if the stall's end needs one of those calls. So such a free is made only on
//! a quiescent device. To get one, new work is held back for a while, and is let through again if the old does not finish by then.

// No loom test runs the reclaimer beside a launch, so these would only add to its interleavings.
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::point::Point;
use super::points::Points;
use super::recording::Timeline;
use crate::primitives::{Instant, Mutex, Padded, sleep};
use crate::wait::{Deadline, poll_for, poll_until};

/// New work is held back for this many times as long as the work before it took, and at least for the shortest hold.
const HOLD_PER_WAIT: u32 = 3;
const SHORTEST_HOLD: Duration = Duration::from_millis(2);

/// The bound on a hold. It doubles with each that reaches it and fails.
const FIRST_BOUND: Duration = Duration::from_millis(250);

/// After a hold that failed, work goes on for this many times as long.
const REST_PER_HOLD: u32 = 2;

#[derive(Default)]
pub struct Streams {
    /// The first point of each stream that is alive or may have unfinished work.
    starts: Mutex<Points>,
    submissions: Padded<AtomicUsize>,
    is_shut: AtomicBool,
    /// How many threads are being held back, or were and have yet to go on.
    held_back: AtomicUsize,
}

/// Work that may take long is being queued. It must have its tick before this is dropped.
pub struct Submission<'a>(&'a Streams);

/// While it lives, no such work is queued.
pub struct Quiescence<'a> {
    streams: &'a Streams,
    shut_at: Instant,
    /// How long after that the streams were idle.
    took: Duration,
}

impl Streams {
    pub fn note(&self, start: Point) {
        let mut starts = self.starts.lock();
        starts.prune(|start| start.stream_tail().is_some());
        starts.insert(start);
    }

    /// Everything queued so far, on every stream.
    pub fn tails(&self) -> Points {
        self.starts.lock().iter().filter_map(Point::stream_tail).collect()
    }

    #[inline]
    pub fn admit(&self) -> Submission<'_> {
        self.try_admit().unwrap_or_else(|| self.admit_later())
    }

    #[inline]
    fn try_admit(&self) -> Option<Submission<'_>> {
        // `quiesce` stores and then loads these the other way round, so at least one of the two sees the other.
        self.submissions.0.fetch_add(1, SeqCst);
        Some(Submission(self)).filter(|_| !self.is_shut.load(SeqCst))
    }

    #[cold]
    fn admit_later(&self) -> Submission<'_> {
        self.held_back.fetch_add(1, SeqCst);
        let if_open = || Ok(if self.is_shut.load(SeqCst) { None } else { self.try_admit() });
        let admitted = poll_for(Deadline::Never, "a free", if_open);
        self.held_back.fetch_sub(1, SeqCst);
        admitted.expect("the wait has no deadline, and a look cannot fail")
    }

    /// Blocks until no stream has any work. One thread at a time may call it.
    pub fn quiesce(&self) -> Quiescence<'_> {
        let mut bound = FIRST_BOUND;
        loop {
            // A stall is waited out here, where it holds up nothing else.
            let start = Instant::now();
            self.finish(Deadline::Never);
            let hold = (HOLD_PER_WAIT * start.elapsed()).clamp(SHORTEST_HOLD, bound);
            if let Some(quiescence) = self.hold_back(hold) {
                return quiescence;
            }
            bound = bound.max(2 * hold);
            sleep(REST_PER_HOLD * hold);
        }
    }

    fn hold_back(&self, hold: Duration) -> Option<Quiescence<'_>> {
        _ = poll_until(Deadline::Never, "held work to go on", || Ok(self.held_back.load(SeqCst) == 0));
        self.is_shut.store(true, SeqCst);
        let mut quiescence = Quiescence { streams: self, shut_at: Instant::now(), took: Duration::ZERO };
        let deadline = Deadline::after(hold);
        poll_until(deadline, "launches to return", || Ok(self.submissions.0.load(SeqCst) == 0)).ok()?;
        let is_idle = self.finish(deadline);
        quiescence.took = quiescence.shut_at.elapsed();
        is_idle.then_some(quiescence)
    }

    /// Whether the counted work so far finishes in time. Any other is left for the driver to wait for, since an event behind it
    /// could spoil another library's capture.
    fn finish(&self, deadline: Deadline) -> bool {
        let (tails, is_pending) =
            (self.tails(), |point: &Point| !point.is_finished() && Timeline::of(*point).is_held());
        let pending = tails.iter().map(|tail| tail.counters.counted()).filter(is_pending);
        let mut left = Vec::from_iter(pending.filter_map(|point| point.mark().ok()?));
        let is_none_left = || {
            // What a free happens to learn would hide a program's races from the simulated device.
            while left.pop_if(|mark| mark.peek().unwrap_or(true)).is_some() {}
            Ok(left.is_empty())
        };
        poll_until(deadline, "GPU work to finish", is_none_left).is_ok()
    }
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.submissions.0.fetch_sub(1, SeqCst);
    }
}

impl Quiescence<'_> {
    /// Whether the streams have been idle for as long as they took to become so, and so the work which is held back should go on.
    pub fn is_spent(&self) -> bool {
        self.shut_at.elapsed() >= SHORTEST_HOLD.max(2 * self.took)
    }
}

impl Drop for Quiescence<'_> {
    fn drop(&mut self) {
        self.streams.is_shut.store(false, SeqCst);
    }
}
