//! The accounts of one kind of memory: its limit, and what is held and live from every source. A device has one ledger
//! for its own memory, and one for pinned memory.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::observer::Observer;
use super::turnstile::Turnstile;
use crate::error::Result;
use crate::primitives::Ordering::{Relaxed, SeqCst};
use crate::primitives::{AtomicU64, AtomicUsize, Padded};

/// How many arenas keep an exact figure in the ledger. The others share one, and report seldom.
pub const EXACT_ARENAS: usize = 2;

const NO_LIMIT: usize = usize::MAX;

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
    /// What the buffers that have not been dropped asked for.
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
}

/// The arenas' figures and the peak of live bytes are `Relaxed`: they are statistics, and order nothing.
#[derive(Default)]
pub struct Ledger {
    pub turnstile: Turnstile,
    pub observer: OnceCell<&'static dyn Observer>,
    limit: AtomicUsize,
    headroom: AtomicUsize,
    held: AtomicUsize,
    peak_held: AtomicUsize,
    /// The highest that a reset has taken out of the statistics.
    earlier_peak_live: AtomicUsize,
    /// All the bytes that have ever set out on their way back to the driver, and those that are no longer on it.
    departed: AtomicU64,
    arrived: AtomicU64,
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
    pub fn new() -> Arc<Self> {
        Arc::new(Self { limit: AtomicUsize::new(NO_LIMIT), ..Self::default() })
    }

    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(SeqCst)).filter(|&limit| limit != NO_LIMIT)
    }

    pub fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(NO_LIMIT), SeqCst);
        self.is_overdrawn();
    }

    /// Whether more is held than the limit allows. The fast paths are shut from a call that says so until one that does not.
    pub fn is_overdrawn(&self) -> bool {
        loop {
            let is_overdrawn = self.shortfall(0) > 0;
            self.turnstile.set_overdrawn(is_overdrawn);
            // The limit may have moved meanwhile, and its own verdict have been overwritten.
            if is_overdrawn == (self.shortfall(0) > 0) {
                return is_overdrawn;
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
            self.is_overdrawn();
        }
        Ok(get()?.map(|memory| {
            self.peak_held.fetch_max(before + bytes, SeqCst);
            (memory, held)
        }))
    }

    /// The part of what is held that is on its way back to the driver.
    pub fn leaving(&self) -> usize {
        let arrived = self.arrived.load(SeqCst);
        (self.departed.load(SeqCst) - arrived) as usize
    }

    pub fn departures(&self) -> Departures {
        Departures(self.departed.load(SeqCst))
    }

    /// Whether as much has gone as had set out by then.
    pub fn have_arrived(&self, departures: Departures) -> bool {
        self.arrived.load(SeqCst) >= departures.0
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
        }
    }

    /// The peak of the live bytes that the cache is sized by. A reset of the statistics forgets only as much of it as has
    /// been given back, so that reading them does not make pages move.
    pub fn peak_to_hold_for(&self) -> usize {
        self.live.0.peak.load(Relaxed).max(self.earlier_peak_live.load(SeqCst))
    }

    pub fn reset_peaks(&self) {
        let held = self.held.load(SeqCst);
        self.earlier_peak_live.store(self.peak_to_hold_for().min(held), SeqCst);
        self.live.0.peak.store(self.reported_live(), Relaxed);
        self.peak_held.store(held, SeqCst);
    }
}

/// The bytes that had set out on their way back to the driver by some moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Departures(u64);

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

    /// Notes that the memory has been handed to the janitor, so that it is worth waiting for.
    #[must_use]
    pub fn leaving(mut self) -> Self {
        if !std::mem::replace(&mut self.is_leaving, true) {
            self.ledger.departed.fetch_add(self.bytes as u64, SeqCst);
        }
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
    pub fn absorb(&mut self, other: Self) {
        self.bytes += std::mem::take(&mut other.staying().bytes);
    }

    /// Undoes `leaving`.
    #[must_use]
    pub fn staying(mut self) -> Self {
        if std::mem::take(&mut self.is_leaving) {
            self.ledger.arrived.fetch_add(self.bytes as u64, SeqCst);
        }
        self
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // In this order, so that whoever finds nothing leaving also finds the room.
        self.ledger.held.fetch_sub(self.bytes, SeqCst);
        if self.is_leaving {
            self.ledger.arrived.fetch_add(self.bytes as u64, SeqCst);
        }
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
