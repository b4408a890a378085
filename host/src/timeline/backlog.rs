//! Things that wait for work to end, filed by timeline and tick.
//!
//! The cost follows the work that finishes, not the work that is waiting. A sweep asks about a few timelines, in rotation, and
//! goes on only while that gains something. All of them are asked only before a request is refused, and now and then by
//! the reclaimer.

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::collections::{VecDeque, hash_map};
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::point::{Point, Tick, TimelineIndex};
use super::points::Points;

/// How many timelines in a row a sweep may ask about in vain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breadth(usize);

impl Breadth {
    pub const NARROW: Self = Self(8);
    pub const ALL: Self = Self(usize::MAX);

    /// For a caller that must otherwise get `bytes` from the driver. The costlier that is, the more looking is worth.
    pub fn to_save(bytes: usize) -> Self {
        Self(Self::NARROW.0 + bytes / (16 << 20))
    }
}

/// Keys of type `K`, each waiting for some points.
pub struct Backlog<K> {
    waiting: Waiting<K>,
    heaps: FxHashMap<TimelineIndex, Heap<K>>,
    /// Each of `heaps` once, in the order that they are due to be asked about.
    rotation: VecDeque<TimelineIndex>,
    filings: u64,
}

type Waiting<K> = FxHashMap<K, Filing>;

/// A key's latest filing.
struct Filing {
    /// Its entries have this number, and older ones are stale.
    number: u64,
    /// How many of its entries are still in their heaps.
    left: usize,
}

/// The waits on one timeline. A key that is withdrawn or filed anew leaves stale entries, which go when they are met.
struct Heap<K> {
    entries: BinaryHeap<Reverse<Entry<K>>>,
    /// No entry is for a later point.
    latest: Point,
    /// How many entries were left when the stale ones were last thrown out.
    after_pruning: usize,
}

/// The order of the fields is the order in which entries come out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry<K> {
    tick: Tick,
    filing: u64,
    key: K,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self { waiting: Waiting::default(), heaps: FxHashMap::default(), rotation: VecDeque::new(), filings: 0 }
    }
}

impl<K: Copy + Ord + Hash> Backlog<K> {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Makes `key` wait for `after`, and for nothing else. Returns false if that is over already.
    pub fn file(&mut self, key: K, after: &Points) -> bool {
        self.filings += 1;
        let mut filing = Filing { number: self.filings, left: 0 };
        for point in after.iter().filter(|point| !point.is_over()) {
            let heap = self.heaps.entry(point.timeline()).or_insert_with(|| {
                // New work is likelier to end soon than work that has been found unfinished.
                self.rotation.push_front(point.timeline());
                Heap { entries: BinaryHeap::new(), latest: point, after_pruning: 0 }
            });
            heap.add(Entry { tick: point.tick, filing: filing.number, key }, &self.waiting);
            filing.left += 1;
        }
        let is_waiting = filing.left > 0;
        _ = if is_waiting { self.waiting.insert(key, filing) } else { self.waiting.remove(&key) };
        is_waiting
    }

    /// Returns whether the key was waiting.
    pub fn withdraw(&mut self, key: K) -> bool {
        self.waiting.remove(&key).is_some()
    }

    /// A few of the timelines that are waited for, the latest to be asked about first.
    pub fn some_timelines(&self) -> impl Iterator<Item = TimelineIndex> {
        self.rotation.iter().rev().take(Breadth::NARROW.0).copied()
    }

    /// The last that has been waited for on each timeline.
    pub fn latest_points(&self) -> impl Iterator<Item = Point> {
        self.rotation.iter().map(|timeline| self.heaps[timeline].latest)
    }

    /// Takes out the keys whose wait the sweep has found to be over, and gives it more to ask about if that is worth it.
    pub fn harvest(&mut self, sweep: &mut Sweep) -> Vec<K> {
        let (mut ready, mut has_gained) = (Vec::new(), sweep.left.is_none());
        for asked in sweep.asking.drain(..) {
            let Some(heap) = self.heaps.get_mut(&asked.timeline()) else { continue };
            while let Some(entry) = heap.take_first_if(|entry| Point { tick: entry.tick, ..asked }.is_over()) {
                if let hash_map::Entry::Occupied(mut filing) = self.waiting.entry(entry.key)
                    && filing.get().number == entry.filing
                {
                    has_gained = true;
                    filing.get_mut().left -= 1;
                    if filing.get().left == 0 {
                        ready.push(filing.remove_entry().0);
                    }
                }
            }
        }
        let left = sweep.left.get_or_insert(self.rotation.len());
        while has_gained
            && *left > 0
            && sweep.asking.len() < sweep.breadth.0
            && let Some(timeline) = self.rotation.pop_front()
        {
            *left -= 1;
            let heap = self.heaps.get_mut(&timeline).expect("each timeline in the rotation has a heap");
            while heap.take_first_if(|entry| !entry.is_valid(&self.waiting)).is_some() {}
            if heap.entries.is_empty() {
                self.heaps.remove(&timeline);
            } else {
                sweep.asking.push(heap.latest);
                self.rotation.push_back(timeline);
            }
        }
        ready
    }
}

impl<K: Ord + Hash> Heap<K> {
    fn add(&mut self, entry: Entry<K>, waiting: &Waiting<K>) {
        const FEW: usize = 128;
        if self.entries.len() > FEW.max(2 * self.after_pruning) {
            self.entries.retain(|Reverse(entry)| entry.is_valid(waiting));
            self.after_pruning = self.entries.len();
        }
        self.latest.tick = self.latest.tick.max(entry.tick);
        self.entries.push(Reverse(entry));
    }

    fn take_first_if(&mut self, is_taken: impl FnOnce(&Entry<K>) -> bool) -> Option<Entry<K>> {
        self.entries.peek_mut().filter(|first| is_taken(&first.0)).map(|first| PeekMut::pop(first).0)
    }
}

impl<K: Eq + Hash> Entry<K> {
    fn is_valid(&self, waiting: &Waiting<K>) -> bool {
        waiting.get(&self.key).is_some_and(|filing| filing.number == self.filing)
    }
}

/// One look through a backlog.
pub struct Sweep {
    breadth: Breadth,
    asking: Vec<Point>,
    /// How many timelines have not been asked about. It is set by the first harvest.
    left: Option<usize>,
}

impl Sweep {
    /// Alternately calls `harvest`, which is to lock a backlog and harvest it, and asks the driver about the work that
    /// `matters`, with no lock held.
    pub fn run(breadth: Breadth, matters: impl Fn(Point) -> bool, mut harvest: impl FnMut(&mut Self)) {
        let mut sweep = Self { breadth, asking: Vec::new(), left: None };
        harvest(&mut sweep);
        while !sweep.asking.is_empty() {
            sweep.asking.iter().copied().filter(|&point| matters(point)).for_each(Point::refresh);
            harvest(&mut sweep);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::point::Counters;
    use super::*;

    #[test]
    fn a_key_comes_out_once_for_its_last_filing_and_stale_entries_do_not_pile_up() {
        let (counters, mut backlog) = (&*Box::leak(Box::<Counters>::default()), Backlog::default());
        let points: Vec<_> = (0..10_000).map(|_| counters.tick()).collect();
        for (point, key) in points.iter().zip((0..10).cycle()) {
            assert!(backlog.file(key, &Points::from(*point)));
        }
        assert!(backlog.heaps[&counters.index()].entries.len() < 200);
        assert!(backlog.withdraw(7));

        let mut ready_at = |point: Point| {
            let mut ready = Vec::new();
            point.note_finished();
            Sweep::run(Breadth::ALL, |_| false, |sweep| ready.extend(backlog.harvest(sweep)));
            ready
        };
        assert_eq!(ready_at(points[9_989]), [0; 0]);
        assert_eq!(ready_at(points[9_994]), [0, 1, 2, 3, 4]);
        assert_eq!(ready_at(points[9_999]), [5, 6, 8, 9]);
        assert!(backlog.is_empty());
    }
}
