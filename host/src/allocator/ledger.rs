//! The accounts of one kind of memory: its limit, and what is held and live from every source. A device has one ledger
//! for its own memory, and one for pinned memory.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::observer::Observer;
use crate::error::Result;
use crate::primitives::Ordering::{Relaxed, SeqCst};
use crate::primitives::{AtomicU64, AtomicUsize, Padded};

/// How many arenas keep an exact figure in the ledger. The others share one, and report seldom.
pub const EXACT_ARENAS: usize = 2;

const NO_LIMIT: usize = usize::MAX;

/// The reasons for which the fast paths are closed.
const HAS_WAITERS: usize = 1;
const OVER_LIMIT: usize = 2;

/// A device's memory, in bytes, from every source that its limit covers.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let buffer = device.stream()?.alloc::<f32>(1000)?;
/// assert_eq!(device.memory_stats().live_bytes, 4000);
/// drop(buffer);
/// assert_eq!(device.memory_stats().peak_live_bytes, 4000);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What the buffers that have not been dropped asked for, unless they are asleep.
    pub live_bytes: usize,
    /// What tidegate has from the driver: the live, the pending and the cached.
    pub held_bytes: usize,
    /// Free memory that work not yet known to have finished may still use.
    pub pending_bytes: usize,
    /// The most that was live at once. It is exact unless threads have contended for the allocator,
    /// and then within 8 MiB for each of them.
    pub peak_live_bytes: usize,
    /// The most that was held at once.
    pub peak_held_bytes: usize,
    /// The most that may be held, if a limit is set.
    pub limit_bytes: Option<usize>,
    /// How much of the device is left free for other libraries.
    pub headroom_bytes: usize,
    /// What the buffers of sleeping [groups](crate::MemoryGroup) asked for. It is neither live nor held.
    pub sleeping_bytes: usize,
}

/// The arenas' figures and the peak of live bytes are `Relaxed`: they are statistics, and order nothing.
#[derive(Default)]
pub struct Ledger {
    /// The reasons why no request may take a fast path. It is seldom written, so that each can afford to read it.
    closed: Padded<AtomicUsize>,
    pub observer: OnceCell<&'static dyn Observer>,
    limit: AtomicUsize,
    headroom: AtomicUsize,
    held: AtomicUsize,
    peak_held: AtomicUsize,
    /// The peak of live bytes before the last reset, for `remembered_peak`.
    earlier_peak_live: AtomicUsize,
    /// The bytes of all the deferred frees that have ever begun, and of those that have ended or been called off.
    frees_begun: AtomicU64,
    frees_ended: AtomicU64,
    live: Padded<Live>,
}

#[derive(Default)]
struct Live {
    /// Each is written only under its arena's lock, so that it needs no atomic update.
    in_exact_arenas: [AtomicUsize; EXACT_ARENAS],
    in_other_arenas: AtomicUsize,
    elsewhere: AtomicUsize,
    peak: AtomicUsize,
}

impl Ledger {
    pub fn new(limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { limit: AtomicUsize::new(limit.unwrap_or(NO_LIMIT)), ..Self::default() })
    }

    /// Whether cached memory may be taken with no regard to the limit or the waitlist. A fast path must ask with its cache's
    /// lock held. A waiting request takes that lock too, and so sees all that was taken before it closed them.
    #[inline(always)]
    pub fn is_fast_path_open(&self) -> bool {
        self.closed.0.load(SeqCst) == 0
    }

    pub fn has_waiters(&self) -> bool {
        self.closed.0.load(SeqCst) & HAS_WAITERS != 0
    }

    pub fn set_has_waiters(&self, has_waiters: bool) {
        self.set_closed(HAS_WAITERS, has_waiters);
    }

    fn set_closed(&self, reason: usize, applies: bool) {
        if (self.closed.0.load(SeqCst) & reason != 0) != applies {
            _ = if applies { self.closed.0.fetch_or(reason, SeqCst) } else { self.closed.0.fetch_and(!reason, SeqCst) };
        }
    }

    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(SeqCst)).filter(|&limit| limit != NO_LIMIT)
    }

    /// Returns whether more than that is held.
    pub fn set_limit(&self, limit: Option<usize>) -> bool {
        self.limit.store(limit.unwrap_or(NO_LIMIT), SeqCst);
        self.check_over_limit()
    }

    /// Whether more is held than the limit allows. The fast paths are closed from a call that says so until one that does not.
    pub fn check_over_limit(&self) -> bool {
        loop {
            let is_over = self.shortfall(0) > 0;
            self.set_closed(OVER_LIMIT, is_over);
            // Another thread may have moved the limit meanwhile, and this one have overwritten its answer.
            if is_over == (self.shortfall(0) > 0) {
                return is_over;
            }
        }
    }

    pub fn headroom(&self) -> usize {
        self.headroom.load(SeqCst)
    }

    pub fn set_headroom(&self, bytes: usize) {
        self.headroom.store(bytes, SeqCst);
    }

    pub fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    /// How much must be given back before `bytes` more may be held.
    pub fn shortfall(&self, bytes: usize) -> usize {
        self.held.load(SeqCst).saturating_add(bytes).saturating_sub(self.limit.load(SeqCst))
    }

    /// What is held past the limit, and is not yet leaving.
    pub fn excess(&self) -> usize {
        self.shortfall(0).saturating_sub(self.leaving())
    }

    /// Calls `get` for `bytes` of memory, if the limit has room for them.
    pub fn hold<T>(
        self: &Arc<Self>,
        bytes: usize,
        get: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<(T, Held)>> {
        let within_limit =
            |held: usize| held.checked_add(bytes).filter(|&sum| bytes == 0 || sum <= self.limit.load(SeqCst));
        let Ok(before) = self.held.fetch_update(SeqCst, SeqCst, within_limit) else { return Ok(None) };
        let held = Held { ledger: self.clone(), bytes, is_leaving: false };
        // The limit may have been lowered meanwhile, by a thread that did not see these bytes.
        if self.shortfall(0) > 0 {
            self.check_over_limit();
        }
        Ok(get()?.map(|memory| {
            self.peak_held.fetch_max(before + bytes, SeqCst);
            (memory, held)
        }))
    }

    /// The part of what is held that is on its way back to the driver.
    pub fn leaving(&self) -> usize {
        let ended = self.frees_ended.load(SeqCst);
        (self.frees_begun.load(SeqCst) - ended) as usize
    }

    pub fn frees_begun(&self) -> FreesBegun {
        FreesBegun(self.frees_begun.load(SeqCst))
    }

    /// Whether as many bytes have been freed as had begun to be.
    pub fn have_ended(&self, frees: FreesBegun) -> bool {
        self.frees_ended.load(SeqCst) >= frees.0
    }

    /// The live bytes that are not in an arena.
    pub fn live_elsewhere(&self) -> usize {
        self.live.0.elsewhere.load(SeqCst)
    }

    /// Notes that an arena's live bytes are now `live`, where it last reported `before`.
    #[inline]
    pub fn report_arena(&self, arena: usize, before: usize, live: usize) {
        match self.live.0.in_exact_arenas.get(arena) {
            Some(figure) => figure.store(live, Relaxed),
            None => _ = self.live.0.in_other_arenas.fetch_add(live.wrapping_sub(before), Relaxed),
        }
        if live > before {
            self.raise_peak_live(self.reported_live());
        }
    }

    /// Counts a buffer that is not in an arena as live, until the result is dropped.
    pub fn count_live(self: &Arc<Self>, bytes: usize) -> LiveBytes {
        self.live.0.elsewhere.fetch_add(bytes, SeqCst);
        self.raise_peak_live(self.reported_live());
        LiveBytes { ledger: self.clone(), bytes }
    }

    #[inline]
    fn reported_live(&self) -> usize {
        let Live { in_exact_arenas: [large, small], in_other_arenas, elsewhere, .. } = &self.live.0;
        large.load(Relaxed) + small.load(Relaxed) + in_other_arenas.load(Relaxed) + elsewhere.load(Relaxed)
    }

    #[inline]
    fn raise_peak_live(&self, live: usize) {
        if live > self.live.0.peak.load(Relaxed) {
            self.live.0.peak.fetch_max(live, Relaxed);
        }
    }

    /// The statistics, given the arenas' exact figures.
    pub fn stats(&self, live_in_arenas: usize, pending_in_arenas: usize) -> MemoryStats {
        let live_bytes = live_in_arenas + self.live_elsewhere();
        self.raise_peak_live(live_bytes);
        MemoryStats {
            live_bytes,
            held_bytes: self.held.load(SeqCst),
            pending_bytes: pending_in_arenas + self.leaving(),
            peak_live_bytes: self.live.0.peak.load(Relaxed),
            peak_held_bytes: self.peak_held.load(SeqCst),
            limit_bytes: self.limit(),
            headroom_bytes: self.headroom(),
            sleeping_bytes: 0,
        }
    }

    /// The peak of the live bytes that the cache is sized by. A reset of the statistics forgets only as much of it as has
    /// been given back, so that reading them does not make pages move.
    pub fn remembered_peak(&self) -> usize {
        self.live.0.peak.load(Relaxed).max(self.earlier_peak_live.load(SeqCst))
    }

    pub fn reset_peaks(&self) {
        let held = self.held.load(SeqCst);
        self.earlier_peak_live.store(self.remembered_peak().min(held), SeqCst);
        self.live.0.peak.store(self.reported_live(), Relaxed);
        self.peak_held.store(held, SeqCst);
    }
}

/// The bytes of the deferred frees that had begun by some moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FreesBegun(u64);

/// Bytes that count against the limit until this is dropped.
pub struct Held {
    ledger: Arc<Ledger>,
    bytes: usize,
    is_leaving: bool,
}

impl Held {
    pub fn nothing(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: ledger.clone(), bytes: 0, is_leaving: false }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Notes that the memory has been handed to the reclaimer, so that it is worth waiting for, or that it has been taken back.
    pub fn set_leaving(&mut self, is_leaving: bool) {
        if std::mem::replace(&mut self.is_leaving, is_leaving) != is_leaving {
            let Ledger { frees_begun, frees_ended, .. } = &*self.ledger;
            if is_leaving { frees_begun } else { frees_ended }.fetch_add(self.bytes as u64, SeqCst);
        }
    }

    #[must_use]
    pub fn leaving(mut self) -> Self {
        self.set_leaving(true);
        self
    }

    /// Moves up to `bytes` into a token of their own.
    #[must_use]
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes, is_leaving: self.is_leaving }
    }

    /// Takes over the bytes of `other`, which are then no longer leaving.
    pub fn absorb(&mut self, mut other: Self) {
        other.set_leaving(false);
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // In this order, so that whoever finds nothing leaving also finds the bytes no longer held.
        self.ledger.held.fetch_sub(self.bytes, SeqCst);
        self.set_leaving(false);
    }
}

/// Bytes that count as live until this is dropped, which must be after their memory is cached or leaving.
pub struct LiveBytes {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Drop for LiveBytes {
    fn drop(&mut self) {
        self.ledger.live.0.elsewhere.fetch_sub(self.bytes, SeqCst);
    }
}
