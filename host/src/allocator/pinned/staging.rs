//! The pinned pieces that copies to and from ordinary memory go through, and the bound on how many are in flight.

use std::collections::HashMap;
use std::time::Duration;

use super::spares::{Class, Moment, Pinning, rounded};
use super::{PinnedPiece, PinnedPool};
use crate::driver::HostCaching;
use crate::error::{Error, Result};
use crate::size::KIB;
use crate::timeline::{Breadth, TimelineIndex};
use crate::wait::{Deadline, poll_until};

/// However low the bound, a chunk may be this large. It is also the size of a reserve.
const SMALL_CHUNK: usize = 256 * KIB;

/// The staging whose copy is not known to have finished.
#[derive(Default)]
pub struct InFlight {
    pub bytes: usize,
    chunks_on: HashMap<TimelineIndex, usize>,
}

/// One chunk's share of that.
pub struct Staged {
    timeline: TimelineIndex,
    bytes: usize,
}

impl InFlight {
    fn begin(&mut self, timeline: TimelineIndex, bytes: usize) -> Staged {
        self.bytes += bytes;
        *self.chunks_on.entry(timeline).or_default() += 1;
        Staged { timeline, bytes }
    }

    pub fn end(&mut self, Staged { timeline, bytes }: Staged) {
        self.bytes -= bytes;
        *self.chunks_on.entry(timeline).or_default() -= 1;
    }

    fn is_idle(&self, timeline: TimelineIndex) -> bool {
        self.chunks_on.get(&timeline).is_none_or(|&chunks| chunks == 0)
    }
}

impl PinnedPool {
    /// A piece for the next chunk of `bytes` that the stream with this timeline is to copy. It may be smaller than that.
    ///
    /// This waits while the staging in flight fills a cap or a limit that the user has set, unless the stream has none.
    pub(crate) fn stage(&self, bytes: usize, timeline: TimelineIndex, deadline: Deadline) -> Result<PinnedPiece> {
        self.0.context.process().check()?;
        let mut found = self.try_to_stage(bytes, timeline, deadline)?;
        if found.is_none() {
            poll_until(deadline, "room for staging", || {
                self.0.collect(Breadth::ALL, true);
                found = self.try_to_stage(bytes, timeline, deadline)?;
                Ok(found.is_some())
            })?;
        }
        Ok(found.expect("the wait ends with a piece"))
    }

    /// As `stage`, for a future, and it never waits. A future keeps its chunk until it is polled, which may be never, so that
    /// counts as a buffer in use: no other copy is to wait for it.
    pub(crate) fn stage_at_once(&self, bytes: usize) -> Result<PinnedPiece> {
        let room = self.0.room();
        let largest = (room.unwrap_or(usize::MAX) / 2).max(SMALL_CHUNK);
        match self.take(bytes.min(1 << largest.ilog2()), HostCaching::Ordinary, Deadline::after(Duration::ZERO)) {
            Err(Error::OutOfPinnedMemory { .. }) if room.is_some() => self.take_reserve(),
            outcome => outcome,
        }
    }

    fn try_to_stage(&self, bytes: usize, timeline: TimelineIndex, deadline: Deadline) -> Result<Option<PinnedPiece>> {
        let (room, mut spares) = (self.0.room(), self.0.spares.lock());
        let bound = room.unwrap_or(usize::MAX).min(spares.total_cap.unwrap_or(usize::MAX));
        // With two chunks in flight, one is filled while the other is copied.
        let largest = (bound / 2).min(spares.buffer_cap()).max(SMALL_CHUNK);
        let bytes = rounded(bytes.min(1 << largest.ilog2()), usize::MAX);
        let is_first = spares.in_flight.is_idle(timeline);
        if !is_first && spares.in_flight.bytes + bytes > bound {
            return Ok(None);
        }
        let staged = spares.in_flight.begin(timeline, bytes);
        drop(spares);

        // Under a limit, room may come from a reserve or from other staging, so the caller does the waiting.
        let deadline = if room.is_some() { Deadline::after(Duration::ZERO) } else { deadline };
        let outcome = match self.take_as(bytes, HostCaching::Ordinary, true, deadline) {
            Err(Error::OutOfPinnedMemory { .. }) if room.is_some() && is_first => self.take_reserve().map(Some),
            Err(Error::OutOfPinnedMemory { .. }) if room.is_some() => Ok(None),
            outcome => outcome.map(Some),
        };
        let Ok(Some(piece)) = outcome else {
            self.0.spares.lock().in_flight.end(staged);
            return outcome;
        };
        Ok(Some(PinnedPiece { staged: Some(staged), ..piece }))
    }

    /// There are as many as streams have needed at once, so that one which is stalled keeps no other from copying.
    fn take_reserve(&self) -> Result<PinnedPiece> {
        let class = Class { bytes: SMALL_CHUNK, caching: HostCaching::Ordinary, is_reserve: true };
        let pin = || {
            let driver = self.0.context.driver();
            let pinned = self.0.reserves.hold(class.bytes, || driver.allocate_host(class.bytes, class.caching))?;
            pinned
                .map(|(mapping, held)| Pinning { class, mapping, held })
                .ok_or_else(|| self.out_of_memory(class.bytes))
        };
        self.0.collect(Breadth::ALL, true);
        let idle = self.0.spares.lock().take(class, true);
        Ok(self.piece(idle.map_or_else(pin, Ok)?, 0, Moment::default()))
    }
}
