//! The pinned pieces that no buffer has: which can serve, and which must go. Nothing here calls the driver.

use std::collections::{BTreeMap, BTreeSet};

use super::reserves::Reserve;
use super::staging::{InFlight, Staged};
use crate::allocator::ledger::Held;
use crate::driver::{HostCaching, HostMapping};
use crate::size::{GIB, KIB, MIB};
use crate::timeline::{Backlog, Points, Sweep};

pub const PAGE: usize = 4 * KIB;

const DEFAULT_BUFFER_CAP: usize = 128 * MIB;
const DEFAULT_TOTAL_CAP: usize = GIB;

/// Pieces of one class can stand in for one another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub bytes: usize,
    pub caching: HostCaching,
    /// Set for what staging falls back on. No cap or limit counts that.
    pub reserve: Option<Reserve>,
}

/// A place in the order of requests and drops. A spare is known by the moment of its drop.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(u64);

pub struct Pinning {
    pub class: Class,
    pub mapping: HostMapping,
    pub held: Held,
}

struct Spare {
    pinning: Pinning,
    after: Points,
    staged: Option<Staged>,
}

/// A spare that is to be unpinned after some work. Until then staging can have it back, because unpinning waits for
/// every stream.
pub struct Eviction(pub Moment, pub Points);

#[derive(Default)]
pub struct Spares {
    pub buffer_cap: Option<usize>,
    pub total_cap: Option<usize>,
    pub kept_bytes: usize,
    /// The part of those with no work on them.
    pub idle_bytes: usize,
    pub in_flight: InFlight,
    now: Moment,
    all: BTreeMap<Moment, Spare>,
    /// Those that count against the caps: not the evicted, nor the reserves.
    kept: BTreeSet<Moment>,
    /// Those with no work on them. Of each class the kept come last.
    idle: BTreeSet<(Class, bool, Moment)>,
    busy: Backlog<Moment>,
    last_asked: BTreeMap<Class, Moment>,
}

impl Spares {
    pub fn buffer_cap(&self) -> usize {
        self.buffer_cap.unwrap_or(DEFAULT_BUFFER_CAP)
    }

    pub fn total_cap(&self) -> usize {
        self.total_cap.unwrap_or(DEFAULT_TOTAL_CAP)
    }

    /// Notes a request, and returns the moment of the one before for its class, or now if there was none.
    pub fn note_request(&mut self, class: Class) -> Moment {
        self.now.0 += 1;
        let is_standard = class.bytes <= self.buffer_cap() && class.bytes == rounded(class.bytes, usize::MAX);
        is_standard.then(|| self.last_asked.insert(class, self.now)).flatten().unwrap_or(self.now)
    }

    /// The idle piece that was dropped last, which the CPU's caches are likeliest to have.
    pub fn take(&mut self, class: Class, may_rescue: bool) -> Option<Pinning> {
        let &(.., moment) = self.idle.range((class, !may_rescue, Moment(0))..=(class, true, self.now)).next_back()?;
        self.remove(moment).map(|pinning| Pinning { held: pinning.held.staying(), ..pinning })
    }

    /// Takes in a dropped piece. To keep it under the cap, pieces of other classes go that have not been used since its
    /// own was `last_asked` for. So a new size displaces stale ones, and a cycle larger than the cap keeps most of itself.
    pub fn put(
        &mut self,
        pinning: Pinning,
        after: Points,
        staged: Option<Staged>,
        last_asked: Moment,
    ) -> Vec<Eviction> {
        self.now.0 += 1;
        let (moment, class) = (self.now, pinning.class);
        let is_busy = self.busy.file(moment, &after);
        self.all.insert(moment, Spare { pinning, after, staged });
        if class.reserve.is_none() {
            self.kept.insert(moment);
            self.kept_bytes += class.bytes;
        }
        if !is_busy {
            self.note_idle(moment);
        }
        if class.reserve.is_some() || class.bytes <= self.buffer_cap() && self.kept_bytes <= self.total_cap() {
            return Vec::new();
        }
        let excess = self.kept_bytes.saturating_sub(self.total_cap());
        let stale = self.oldest(excess, self.kept.range(..last_asked).take_while(|old| self.class_of(**old) != class));
        let stale_bytes: usize = stale.iter().map(|&old| self.class_of(old).bytes).sum();
        self.evict(if class.bytes <= self.buffer_cap() && stale_bytes >= excess { stale } else { vec![moment] })
    }

    /// Evicts the pieces that have gone unused longest, until `bytes` have gone or none is left.
    pub fn evict_oldest(&mut self, bytes: usize) -> Vec<Eviction> {
        self.evict(self.oldest(bytes, self.kept.iter()))
    }

    pub fn evict_past_caps(&mut self) -> Vec<Eviction> {
        let too_large = self.kept.iter().copied().filter(|&moment| self.class_of(moment).bytes > self.buffer_cap());
        let mut evictions = self.evict(too_large.collect());
        evictions.extend(self.evict_oldest(self.kept_bytes.saturating_sub(self.total_cap())));
        evictions
    }

    /// The reserves go too, and every size is new again.
    pub fn evict_all(&mut self) -> Vec<Eviction> {
        self.last_asked.clear();
        self.evict(self.all.keys().copied().collect())
    }

    pub fn keeps(&self, class: Class) -> bool {
        self.kept.iter().any(|&moment| self.class_of(moment) == class)
    }

    pub fn unfinished(&self) -> Points {
        self.busy.latest_points().collect()
    }

    /// Forgets a spare whose work is over, unless it has been taken.
    pub fn remove(&mut self, moment: Moment) -> Option<Pinning> {
        let Spare { pinning, staged, .. } = self.all.remove(&moment)?;
        let was_kept = self.kept.remove(&moment);
        self.kept_bytes -= if was_kept { pinning.class.bytes } else { 0 };
        if !self.idle.remove(&(pinning.class, was_kept, moment)) {
            self.busy.withdraw(moment);
        } else if was_kept {
            self.idle_bytes -= pinning.class.bytes;
        }
        staged.into_iter().for_each(|staged| self.in_flight.end(staged));
        Some(pinning)
    }

    pub fn harvest(&mut self, sweep: &mut Sweep) {
        self.busy.harvest(sweep).into_iter().for_each(|moment| self.note_idle(moment));
    }

    fn note_idle(&mut self, moment: Moment) {
        let spare = self.all.get_mut(&moment).expect("a busy spare is listed");
        let (class, is_kept) = (spare.pinning.class, self.kept.contains(&moment));
        self.idle.insert((class, is_kept, moment));
        self.idle_bytes += if is_kept { class.bytes } else { 0 };
        spare.staged.take().into_iter().for_each(|staged| self.in_flight.end(staged));
    }

    fn class_of(&self, moment: Moment) -> Class {
        self.all[&moment].pinning.class
    }

    /// The first of `spares`, until they come to `bytes`.
    fn oldest<'a>(&self, mut bytes: usize, spares: impl Iterator<Item = &'a Moment>) -> Vec<Moment> {
        let is_wanted = |moment: &Moment| {
            let left = bytes.saturating_sub(self.class_of(*moment).bytes);
            std::mem::replace(&mut bytes, left) > 0
        };
        spares.copied().take_while(is_wanted).collect()
    }

    fn evict(&mut self, spares: Vec<Moment>) -> Vec<Eviction> {
        let evict = |moment| {
            let Spare { pinning, after, .. } = self.all.get_mut(&moment).expect("a kept spare is listed");
            if self.kept.remove(&moment) {
                self.kept_bytes -= pinning.class.bytes;
            }
            if self.idle.remove(&(pinning.class, true, moment)) {
                self.idle.insert((pinning.class, false, moment));
                self.idle_bytes -= pinning.class.bytes;
            }
            pinning.held = pinning.held.split_off(usize::MAX).leaving();
            Eviction(moment, after.clone())
        };
        spares.into_iter().map(evict).collect()
    }
}

/// Eight classes to each power of two, none finer than a page, and none past the cap.
pub fn rounded(bytes: usize, cap: usize) -> usize {
    let whole_pages = bytes.next_multiple_of(PAGE);
    let step = PAGE.max((1 << bytes.ilog2()) / 8);
    bytes.next_multiple_of(step).min(cap / PAGE * PAGE).max(whole_pages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_at_most_a_page_or_an_eighth() {
        for bytes in (1..200 * MIB).step_by(4093) {
            let class = rounded(bytes, 128 * MIB);
            let allowed = if bytes > 128 * MIB { PAGE } else { PAGE.max(bytes / 8) };
            assert!((bytes..=bytes + allowed).contains(&class), "{bytes} became {class}");
        }
    }
}
