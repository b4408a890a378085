//! The pinned pieces that copies to and from ordinary memory go through, and the bound on how many are in flight.

use std::collections::HashMap;
use std::time::Duration;

use super::spares::{Spares, rounded};
use super::{PinnedPiece, PinnedPool, Purpose, Shared};
use crate::driver::HostCaching;
use crate::error::{Error, Result};
use crate::size::KIB;
use crate::timeline::{Breadth, TimelineIndex};
use crate::wait::Deadline;

/// However low the bound, a chunk may be this large.
pub const SMALL_CHUNK: usize = 256 * KIB;

/// With no cap set, the bound is this fraction of the device's share of the host's memory.
pub const HOST_FRACTION: usize = 8;

/// Whose a chunk is.
#[derive(Clone, Copy)]
enum Account {
    Stream(TimelineIndex),
    /// A future keeps its chunk until it is polled, which may be never. So no other copy is to wait for those.
    Futures,
}

/// The staging whose copy is not known to have finished, or that has not been dropped.
#[derive(Default)]
pub struct InFlight {
    /// On all the streams' accounts.
    pub bytes: usize,
    chunks_on: HashMap<TimelineIndex, usize>,
    futures_bytes: usize,
}

/// One chunk's share of that.
pub struct Staged {
    account: Account,
    bytes: usize,
}

impl InFlight {
    fn begin(&mut self, account: Account, bytes: usize) -> Staged {
        match account {
            Account::Stream(timeline) => {
                self.bytes += bytes;
                *self.chunks_on.entry(timeline).or_default() += 1;
            }
            Account::Futures => self.futures_bytes += bytes,
        }
        Staged { account, bytes }
    }

    pub fn end(&mut self, Staged { account, bytes }: Staged) {
        match account {
            Account::Stream(timeline) => {
                self.bytes -= bytes;
                *self.chunks_on.entry(timeline).or_default() -= 1;
            }
            Account::Futures => self.futures_bytes -= bytes,
        }
    }

    fn is_idle(&self, timeline: TimelineIndex) -> bool {
        self.chunks_on.get(&timeline).is_none_or(|&chunks| chunks == 0)
    }
}

impl PinnedPool {
    /// A piece for the next chunk of `bytes` that the stream with this timeline is to copy, if the bound has room. It may be
    /// smaller than that. Only if the driver has no memory to pin does this wait.
    pub(crate) fn stage(
        &self,
        bytes: usize,
        timeline: TimelineIndex,
        deadline: Deadline,
    ) -> Result<Option<PinnedPiece>> {
        self.0.context.process().check()?;
        let (room, mut spares) = (self.0.room(), self.0.spares.lock());
        let bound = self.0.staging_bound(&spares).min(room.unwrap_or(usize::MAX));
        let (bytes, is_first) = (chunk_size(bytes, bound, &spares), spares.in_flight.is_idle(timeline));
        // Other streams may have filled the bound and then stalled, so a stream's first chunk can go past it.
        let allowed = if is_first { bound.saturating_add(self.0.default_bound) } else { bound };
        let has_room = spares.in_flight.bytes + bytes <= allowed;
        if !has_room && !is_first {
            return Ok(None);
        }
        let mut staged = spares.in_flight.begin(Account::Stream(timeline), if has_room { bytes } else { 0 });
        drop(spares);

        let taken = match (has_room, room) {
            (false, _) => Ok(None),
            (true, None) => self.take_as(bytes, HostCaching::Ordinary, Purpose::Blocking, deadline).map(Some),
            // Under a limit, room may come from a reserve or from other staging, so the caller does the waiting.
            (true, Some(_)) => self.take_at_once(bytes, Purpose::Blocking),
        };
        match taken {
            Ok(None) if is_first => {
                // A reserve lies outside the bound.
                self.0.spares.lock().in_flight.bytes -= std::mem::take(&mut staged.bytes);
                self.settle(staged, self.reserve_for_stream(bytes))
            }
            taken => self.settle(staged, taken),
        }
    }

    /// As `stage`, for a future, and it never waits. Futures have half of the limit, or of the default bound.
    pub(crate) fn stage_for_future(&self, bytes: usize) -> Result<Option<PinnedPiece>> {
        self.0.context.process().check()?;
        let share = self.0.default_bound.min(self.0.ledger.limit().unwrap_or(usize::MAX)) / 2;
        let room = self.0.room().unwrap_or(usize::MAX);
        let begin = || {
            let mut spares = self.0.spares.lock();
            let bytes = chunk_size(bytes, share.min(room), &spares);
            (spares.in_flight.futures_bytes + bytes <= share).then(|| spares.in_flight.begin(Account::Futures, bytes))
        };
        let begin_again = || {
            self.0.collect(Breadth::NARROW, true);
            begin()
        };
        let Some(staged) = begin().or_else(begin_again) else { return Ok(None) };
        let taken = self.take_at_once(staged.bytes, Purpose::Awaited);
        self.settle(staged, taken)
    }

    /// Learns which of the chunks in flight have been copied.
    pub(crate) fn collect_staging(&self) {
        self.0.collect(Breadth::ALL, true);
    }

    fn take_at_once(&self, bytes: usize, purpose: Purpose) -> Result<Option<PinnedPiece>> {
        match self.take_as(bytes, HostCaching::Ordinary, purpose, Deadline::after(Duration::ZERO)) {
            Err(Error::OutOfPinnedMemory { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Gives the share to the piece, or back if there is none.
    fn settle(&self, staged: Staged, taken: Result<Option<PinnedPiece>>) -> Result<Option<PinnedPiece>> {
        let Ok(Some(piece)) = taken else {
            self.0.spares.lock().in_flight.end(staged);
            return taken;
        };
        Ok(Some(PinnedPiece { staged: Some(staged), ..piece }))
    }
}

impl Shared {
    /// Whatever the limit.
    pub(super) fn staging_bound(&self, spares: &Spares) -> usize {
        spares.total_cap.unwrap_or(self.default_bound)
    }
}

/// Two fit in the `bound`, so that one is filled while the other is copied.
fn chunk_size(bytes: usize, bound: usize, spares: &Spares) -> usize {
    let largest = (bound / 2).min(spares.buffer_cap()).max(SMALL_CHUNK);
    rounded(bytes.min(1 << largest.ilog2()), usize::MAX)
}
