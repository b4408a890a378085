//! Finding the pinned chunk that part of a copy to or from ordinary memory goes through.
//!
//! The chunks in flight have a bound, and a copy waits at most for the work that it must follow anyway. So with no room under
//! the bound or the limit, it falls back on a reserve. A reserve that is queued behind a stalled stream stays taken, so the
//! last ones serve only copies that can start at once, on a stream of the pool's own where nothing can stall them.

use std::sync::Arc;

use super::cache::{Cache, PinnedMemory};
use super::class::{Class, PAGE, Reserve, SMALL_CHUNK, rounded};
use super::in_flight::{Account, Staged};
use super::pool::{PinnedPiece, PinnedPool, Purpose};
use crate::allocator::out_of_memory::{Demand, Kind, MemorySpace};
use crate::driver::{HostCaching, Priority};
use crate::error::{Error, Result};
use crate::timeline::{Breadth, Queue, TimelineIndex};
use crate::wait::{Deadline, Signal, poll_for};

/// # Chunks within the bound
impl PinnedPool {
    /// A piece for the next chunk of `bytes` that the stream with this timeline is to copy, if the bound has room. It may be
    /// smaller than that. Only if the driver has no memory to pin does this wait.
    pub(crate) fn stage(
        &self,
        bytes: usize,
        timeline: TimelineIndex,
        deadline: Deadline,
    ) -> Result<Option<PinnedPiece>> {
        let (available, mut cache) = (self.0.available(), self.0.cache.lock());
        let bound = cache.total_cap.unwrap_or(self.0.default_bound).min(available.unwrap_or(usize::MAX));
        let (bytes, is_first) = (chunk_size(bytes, bound, &cache), cache.in_flight.has_none_on(timeline));
        // Other streams may have filled the bound and then stalled, so a stream's first chunk can go past it.
        let allowed = if is_first { bound.saturating_add(self.0.default_bound) } else { bound };
        let has_room = cache.in_flight.bytes + bytes <= allowed;
        if !has_room && !is_first {
            return Ok(None);
        }
        let mut staged = cache.in_flight.begin(Account::Stream(timeline), if has_room { bytes } else { 0 });
        drop(cache);

        let taken = match (has_room, available) {
            (false, _) => Ok(None),
            (true, None) => self.take_for(Purpose::Blocking, bytes, HostCaching::Ordinary, deadline).map(Some),
            // Under a limit, room may come from a reserve or from other staging, so the caller does the waiting.
            (true, Some(_)) => self.take_at_once(bytes, Purpose::Blocking),
        };
        match taken {
            Ok(None) if is_first => {
                // A reserve lies outside the bound.
                self.0.cache.lock().in_flight.bytes -= std::mem::take(&mut staged.bytes);
                self.attach(staged, self.reserve_for_stream(bytes))
            }
            taken => self.attach(staged, taken),
        }
    }

    /// As `stage`, for a future, and it never waits. Futures have half of the limit, or of the default bound.
    pub(crate) fn stage_for_future(&self, bytes: usize) -> Result<Option<PinnedPiece>> {
        let share = self.0.default_bound.min(self.0.ledger.limit().unwrap_or(usize::MAX)) / 2;
        let available = self.0.available().unwrap_or(usize::MAX);
        let begin = || {
            let mut cache = self.0.cache.lock();
            let bytes = chunk_size(bytes, share.min(available), &cache);
            (cache.in_flight.futures_bytes + bytes <= share).then(|| cache.in_flight.begin(Account::Futures, bytes))
        };
        let begin_again = || {
            self.0.collect(Breadth::NARROW, true);
            begin()
        };
        let Some(staged) = begin().or_else(begin_again) else { return Ok(None) };
        let taken = self.take_at_once(staged.bytes, Purpose::Awaited);
        self.attach(staged, taken)
    }

    /// Learns which of the chunks in flight have been copied.
    pub(crate) fn collect_staging(&self) {
        self.0.collect(Breadth::ALL, true);
    }

    fn take_at_once(&self, bytes: usize, purpose: Purpose) -> Result<Option<PinnedPiece>> {
        match self.take_for(purpose, bytes, HostCaching::Ordinary, Deadline::now()) {
            Err(Error::OutOfPinnedMemory { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Gives the share to the piece, or back if there is none.
    fn attach(&self, staged: Staged, taken: Result<Option<PinnedPiece>>) -> Result<Option<PinnedPiece>> {
        let Ok(Some(mut piece)) = taken else {
            self.0.cache.lock().in_flight.end(staged);
            return taken;
        };
        piece.staged = Some(staged);
        Ok(Some(piece))
    }
}

/// # Reserves
impl PinnedPool {
    /// The pool's own stream. A copy may be queued there only once all the work that it must follow has finished.
    pub(crate) fn own_queue(&self) -> Result<Arc<Queue>> {
        let create = || Queue::create(&self.0.context, Priority::Normal).map(Arc::new);
        self.0.own_queue.get_or_try_init(create).cloned()
    }

    /// A reserve for a thread's copy on the pool's stream. Threads get them in the order that they came.
    pub(crate) fn reserve_for_thread(&self, deadline: Deadline) -> Result<PinnedPiece> {
        let demand = Demand { bytes: SMALL_CHUNK, kind: Some(Kind::Pinned { is_write_combined: false }) };
        let signal = Arc::<Signal>::default();
        let entry = self.0.reserve_waitlist.join(demand, None, signal.clone().into());
        signal.watch(deadline, "room for staging", || Ok(()), || entry.is_first().then_some(()))?;
        poll_for(deadline, "room for staging", || self.take_reserve(Reserve::Blocking))
    }

    /// A reserve for a future's copy on the pool's stream, if one is idle.
    pub(crate) fn reserve_for_future(&self) -> Result<Option<PinnedPiece>> {
        self.take_reserve(Reserve::Awaited)
    }

    /// A reserve for the first chunk of `bytes` on any stream, unless they are all taken.
    fn reserve_for_stream(&self, bytes: usize) -> Result<Option<PinnedPiece>> {
        let page = if bytes <= PAGE { self.take_reserve(Reserve::Page)? } else { None };
        page.map_or_else(|| self.take_reserve(Reserve::Chunk), |page| Ok(Some(page)))
    }

    /// None if all of this kind are taken.
    fn take_reserve(&self, reserve: Reserve) -> Result<Option<PinnedPiece>> {
        let class = Class { bytes: reserve.bytes(), caching: HostCaching::Ordinary, reserve: Some(reserve) };
        let take_idle = |breadth| {
            self.0.collect(breadth, true);
            self.0.cache.lock().take(class, true)
        };
        let pin = || match self.0.context.driver().allocate_host(class.bytes, class.caching)? {
            None => Err(self.0.refusal(class.bytes)),
            mapping => Ok(mapping),
        };
        let memory = match take_idle(Breadth::NARROW) {
            None => match self.0.reserves[reserve as usize].hold(class.bytes, pin)? {
                Some((mapping, held)) => Some(PinnedMemory { class, mapping, held }),
                None => take_idle(Breadth::ALL),
            },
            idle => idle,
        };
        Ok(memory.map(|memory| PinnedPiece::uncounted(self, memory)))
    }
}

/// Two fit in the `bound`, so that one is filled while the other is copied.
fn chunk_size(bytes: usize, bound: usize, cache: &Cache) -> usize {
    let largest = (bound / 2).min(cache.buffer_cap()).max(SMALL_CHUNK);
    rounded(bytes.min(1 << largest.ilog2()), usize::MAX)
}
