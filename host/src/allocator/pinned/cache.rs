//! The pinned pieces that no buffer has: which can serve, and which must go. Nothing here calls the driver.

use std::collections::{BTreeMap, BTreeSet};

use super::class::{Class, rounded};
use super::in_flight::{InFlight, Staged};
use crate::allocator::ledger::Held;
use crate::driver::HostMapping;
use crate::size::{GIB, MIB};
use crate::timeline::{Backlog, Points, Sweep};

const DEFAULT_BUFFER_CAP: usize = 128 * MIB;
const DEFAULT_TOTAL_CAP: usize = GIB;

/// Numbers the requests and the drops, in order. A cached piece is known by the number of its drop.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial(u64);

pub struct PinnedMemory {
    pub class: Class,
    pub mapping: HostMapping,
    pub held: Held,
}

struct Cached {
    memory: PinnedMemory,
    after: Points,
    staged: Option<Staged>,
}

/// A piece that is to be unpinned after some work. Until then staging can have it back, because unpinning waits for
/// every stream.
pub struct Eviction(pub Serial, pub Points);

#[derive(Default)]
pub struct Cache {
    pub buffer_cap: Option<usize>,
    pub total_cap: Option<usize>,
    pub kept_bytes: usize,
    /// The part of those with no work on them.
    pub idle_bytes: usize,
    pub in_flight: InFlight,
    latest: Serial,
    all: BTreeMap<Serial, Cached>,
    /// Those that count against the caps: not the evicted, nor the reserves.
    kept: BTreeSet<Serial>,
    /// Those with no work on them, by class and by whether they are kept.
    idle: BTreeSet<(Class, bool, Serial)>,
    busy: Backlog<Serial>,
    last_asked: BTreeMap<Class, Serial>,
}

impl Cache {
    pub fn buffer_cap(&self) -> usize {
        self.buffer_cap.unwrap_or(DEFAULT_BUFFER_CAP)
    }

    pub fn total_cap(&self) -> usize {
        self.total_cap.unwrap_or(DEFAULT_TOTAL_CAP)
    }

    /// Notes a request, and returns the number of the last one for its class, or its own if there was none.
    pub fn note_request(&mut self, class: Class) -> Serial {
        self.latest.0 += 1;
        let is_standard = class.bytes <= self.buffer_cap() && class.bytes == rounded(class.bytes, usize::MAX);
        is_standard.then(|| self.last_asked.insert(class, self.latest)).flatten().unwrap_or(self.latest)
    }

    /// The idle piece that was dropped last, which the CPU's caches are likeliest to have.
    pub fn take(&mut self, class: Class, may_take_evicted: bool) -> Option<PinnedMemory> {
        let &(.., serial) =
            self.idle.range((class, !may_take_evicted, Serial(0))..=(class, true, self.latest)).next_back()?;
        let mut memory = self.remove(serial)?;
        memory.held.set_leaving(false);
        Some(memory)
    }

    /// Takes in a dropped piece. If that exceeds the total cap, it evicts pieces of other classes that have been unused since
    /// this class was `last_asked` for, or else this piece. So a new size displaces stale ones, and a loop over more
    /// sizes than the cap allows still finds most of them.
    pub fn put(
        &mut self,
        memory: PinnedMemory,
        after: Points,
        staged: Option<Staged>,
        last_asked: Serial,
    ) -> Vec<Eviction> {
        self.latest.0 += 1;
        let (serial, class) = (self.latest, memory.class);
        let is_busy = self.busy.file(serial, &after);
        self.all.insert(serial, Cached { memory, after, staged });
        if class.reserve.is_none() {
            self.kept.insert(serial);
            self.kept_bytes += class.bytes;
        }
        if !is_busy {
            self.note_idle(serial);
        }
        if class.reserve.is_some() || class.bytes <= self.buffer_cap() && self.kept_bytes <= self.total_cap() {
            return Vec::new();
        }
        let excess = self.kept_bytes.saturating_sub(self.total_cap());
        let stale = self.oldest(excess, self.kept.range(..last_asked).take_while(|old| self.class_of(**old) != class));
        let stale_bytes: usize = stale.iter().map(|&old| self.class_of(old).bytes).sum();
        self.evict(if class.bytes <= self.buffer_cap() && stale_bytes >= excess { stale } else { vec![serial] })
    }

    /// Evicts the pieces that have gone unused longest, until `bytes` have gone or none is left.
    pub fn evict_oldest(&mut self, bytes: usize) -> Vec<Eviction> {
        self.evict(self.oldest(bytes, self.kept.iter()))
    }

    pub fn evict_past_caps(&mut self) -> Vec<Eviction> {
        let too_large = self.kept.iter().copied().filter(|&serial| self.class_of(serial).bytes > self.buffer_cap());
        let mut evictions = self.evict(too_large.collect());
        evictions.extend(self.evict_oldest(self.kept_bytes.saturating_sub(self.total_cap())));
        evictions
    }

    /// The reserves go too, and the requests so far are forgotten.
    pub fn evict_all(&mut self) -> Vec<Eviction> {
        self.last_asked.clear();
        self.evict(self.all.keys().copied().collect())
    }

    pub fn keeps(&self, class: Class) -> bool {
        self.kept.iter().any(|&serial| self.class_of(serial) == class)
    }

    pub fn unfinished(&self) -> Points {
        self.busy.latest_points().collect()
    }

    /// Forgets a piece whose work is over, unless it has been taken.
    pub fn remove(&mut self, serial: Serial) -> Option<PinnedMemory> {
        let Cached { memory, staged, .. } = self.all.remove(&serial)?;
        let was_kept = self.kept.remove(&serial);
        self.kept_bytes -= if was_kept { memory.class.bytes } else { 0 };
        if !self.idle.remove(&(memory.class, was_kept, serial)) {
            self.busy.withdraw(serial);
        } else if was_kept {
            self.idle_bytes -= memory.class.bytes;
        }
        staged.into_iter().for_each(|staged| self.in_flight.end(staged));
        Some(memory)
    }

    pub fn harvest(&mut self, sweep: &mut Sweep) {
        self.busy.harvest(sweep).into_iter().for_each(|serial| self.note_idle(serial));
    }

    fn note_idle(&mut self, serial: Serial) {
        let cached = self.all.get_mut(&serial).expect("a busy piece is listed");
        let (class, is_kept) = (cached.memory.class, self.kept.contains(&serial));
        self.idle.insert((class, is_kept, serial));
        self.idle_bytes += if is_kept { class.bytes } else { 0 };
        cached.staged.take().into_iter().for_each(|staged| self.in_flight.end(staged));
    }

    fn class_of(&self, serial: Serial) -> Class {
        self.all[&serial].memory.class
    }

    /// The first of `serials`, until they come to `bytes`.
    fn oldest<'a>(&self, mut bytes: usize, serials: impl Iterator<Item = &'a Serial>) -> Vec<Serial> {
        let is_wanted = |serial: &Serial| {
            let left = bytes.saturating_sub(self.class_of(*serial).bytes);
            std::mem::replace(&mut bytes, left) > 0
        };
        serials.copied().take_while(is_wanted).collect()
    }

    fn evict(&mut self, serials: Vec<Serial>) -> Vec<Eviction> {
        let evict = |serial| {
            let Cached { memory, after, .. } = self.all.get_mut(&serial).expect("a kept piece is listed");
            if self.kept.remove(&serial) {
                self.kept_bytes -= memory.class.bytes;
            }
            if self.idle.remove(&(memory.class, true, serial)) {
                self.idle.insert((memory.class, false, serial));
                self.idle_bytes -= memory.class.bytes;
            }
            memory.held.set_leaving(true);
            Eviction(serial, after.clone())
        };
        serials.into_iter().map(evict).collect()
    }
}
