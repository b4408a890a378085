//! A group's live pieces, and the freed ones that it keeps for reuse. Nothing here takes a lock or calls the driver.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::allocator::ledger::{Ledger, LiveBytes};
use crate::driver::Extent;
use crate::id::DeviceAddress;
use crate::size::MIB;
use crate::timeline::{Point, Points, Queue};

/// Every piece's address and size are multiples of this, which is what PyTorch's kernels count on.
const ALIGNMENT: usize = 512;

/// However small a group is, it may keep this much for reuse.
const LEAST_SLACK: usize = 32 * MIB;

/// The size of the piece that serves a request for `bytes`.
pub fn size_for(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

#[derive(Default)]
pub struct Pieces {
    /// The bytes that each asked for. They count as live in the ledger unless the group is asleep.
    live: BTreeMap<DeviceAddress, (usize, Option<LiveBytes>)>,
    /// By size and address, each with the unfinished work on it.
    cached: BTreeMap<(usize, DeviceAddress), Points>,
    live_bytes: usize,
    peak_live_bytes: usize,
    cached_bytes: usize,
    is_asleep: bool,
}

impl Pieces {
    /// Makes the piece at `start` live.
    pub fn add(&mut self, ledger: &Arc<Ledger>, start: DeviceAddress, bytes: usize) {
        self.live.insert(start, (bytes, Some(ledger.count_live(bytes))));
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
    }

    /// Gives a growable piece another length. It is live unless that is zero, and is never cached.
    pub fn resize(&mut self, ledger: &Arc<Ledger>, Extent { start, bytes }: Extent) {
        self.live_bytes -= self.live.remove(&start).map_or(0, |(before, _)| before);
        if bytes > 0 {
            self.add(ledger, start, bytes);
        }
    }

    /// Caches a live piece, which is in use until `after` has finished.
    pub fn free(&mut self, start: DeviceAddress, after: Points) {
        let (bytes, _until_cached) = self.live.remove(&start).expect("a piece is freed once");
        self.cached.insert((size_for(bytes), start), if self.is_asleep { Points::default() } else { after });
        self.live_bytes -= bytes;
        self.cached_bytes += size_for(bytes);
    }

    /// Takes a cached piece that serves a request for `bytes` on `queue` at once, with the work on it.
    pub fn reuse(&mut self, queue: &Queue, bytes: usize) -> Option<(DeviceAddress, Points)> {
        let size = size_for(bytes);
        let same_size = (size, DeviceAddress::NULL)..(size + 1, DeviceAddress::NULL);
        let ((_, start), work) = self.cached.extract_if(same_size, |_, work| queue.follows_all(work)).next()?;
        self.cached_bytes -= size;
        Some((start, work))
    }

    /// Whether a new piece of `bytes` would bring the group to more than half as much again as its peak of live bytes.
    pub fn has_too_much_for(&self, bytes: usize) -> bool {
        let live = self.live_bytes.saturating_add(bytes);
        let peak = self.peak_live_bytes.max(live);
        self.cached_bytes > peak - live + LEAST_SLACK.max(peak / 2)
    }

    /// Takes the cached pieces whose work is known to be over.
    pub fn take_idle(&mut self) -> Vec<Extent> {
        self.take_cached(|work| work.iter().all(Point::is_over))
    }

    /// Takes the cached pieces whose work is `chosen`.
    pub fn take_cached(&mut self, chosen: impl Fn(&Points) -> bool) -> Vec<Extent> {
        let taken = self.cached.extract_if(.., |_, work| chosen(work));
        taken.map(|((bytes, start), _)| Extent { start, bytes }).inspect(|it| self.cached_bytes -= it.bytes).collect()
    }

    /// The work on cached pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.cached.values().flat_map(Points::iter).filter(|point| !point.is_over()).collect()
    }

    /// The bytes of the cached pieces that have such work.
    pub fn pending_bytes(&self) -> usize {
        self.cached.iter().filter(|(_, work)| !work.are_finished()).map(|((size, _), _)| size).sum()
    }

    /// What the live pieces asked for, asleep or awake.
    pub fn live_bytes(&self) -> usize {
        self.live_bytes
    }

    pub fn sleeping_bytes(&self) -> usize {
        if self.is_asleep { self.live_bytes } else { 0 }
    }

    pub fn set_asleep(&mut self, ledger: &Arc<Ledger>, is_asleep: bool) {
        if std::mem::replace(&mut self.is_asleep, is_asleep) != is_asleep {
            self.live.values_mut().for_each(|(bytes, live)| *live = (!is_asleep).then(|| ledger.count_live(*bytes)));
        }
    }

    /// The bytes that the live pieces asked for, lowest first.
    pub fn live(&self) -> Vec<Extent> {
        self.live.iter().map(|(&start, &(bytes, _))| Extent { start, bytes }).collect()
    }
}
