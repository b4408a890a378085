//! Things that wait for work to end, filed so that finding those whose wait is over costs nothing for the rest.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::line::TimelineIndex;
use super::point::{Point, Tick};
use super::points::Points;

/// How many timelines in a row a sweep may ask about in vain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breadth(usize);

impl Breadth {
    pub const NARROW: Self = Self(8);
    pub const ALL: Self = Self(usize::MAX);

    /// For a caller that must otherwise get `bytes` from the driver. The dearer that is, the more looking is worth.
    pub fn to_save(bytes: usize) -> Self {
        Self(Self::NARROW.0 + bytes / (16 << 20))
    }
}

/// Keys of type `K`, each waiting for some points.
pub struct Backlog<K> {
    /// What each key waits for, and how many of those points are still in `lines`.
    waiting: BTreeMap<K, (Points, usize)>,
    lines: HashMap<TimelineIndex, BTreeMap<(Tick, K), Point>>,
    /// Each of `lines` once, in the order that they are due to be asked about.
    turns: VecDeque<TimelineIndex>,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self { waiting: BTreeMap::new(), lines: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<K: Copy + Ord> Backlog<K> {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Makes `key` wait for `after`, and for nothing else. Returns false if that is over already.
    pub fn file(&mut self, key: K, mut after: Points) -> bool {
        self.withdraw(key);
        after.retain(|point| !point.is_over());
        for point in after.iter() {
            let line = self.lines.entry(point.timeline()).or_insert_with(|| {
                // New work is likelier to end soon than work that has been found unfinished.
                self.turns.push_front(point.timeline());
                BTreeMap::new()
            });
            line.insert((point.tick, key), point);
        }
        let count = after.iter().count();
        count > 0 && self.waiting.insert(key, (after, count)).is_none()
    }

    /// Returns whether the key was waiting.
    pub fn withdraw(&mut self, key: K) -> bool {
        let Some((after, _)) = self.waiting.remove(&key) else { return false };
        for point in after.iter() {
            self.lines.get_mut(&point.timeline()).map(|line| line.remove(&(point.tick, key)));
        }
        true
    }

    /// A few of the timelines that are waited for, the latest to be asked about first.
    pub fn some_timelines(&self) -> impl Iterator<Item = TimelineIndex> {
        self.turns.iter().rev().take(Breadth::NARROW.0).copied()
    }

    /// The last that is waited for on each timeline.
    pub fn latest_points(&self) -> impl Iterator<Item = Point> {
        self.turns.iter().filter_map(|timeline| self.lines[timeline].values().next_back().copied())
    }

    /// Takes out the keys whose wait the sweep has found to be over, and gives it more to ask about if that is worth it.
    pub fn harvest(&mut self, sweep: &mut Sweep) -> Vec<K> {
        let (mut ready, mut has_gained) = (Vec::new(), sweep.left.is_none());
        for asked in sweep.asking.drain(..) {
            let Some(line) = self.lines.get_mut(&asked.timeline()) else { continue };
            while let Some(entry) = line.first_entry().filter(|entry| entry.get().is_over()) {
                let ((_, key), _) = entry.remove_entry();
                let (_, left) = self.waiting.get_mut(&key).expect("a filed key is waiting");
                (*left, has_gained) = (*left - 1, true);
                if *left == 0 {
                    self.waiting.remove(&key);
                    ready.push(key);
                }
            }
        }
        let left = sweep.left.get_or_insert(self.turns.len());
        while has_gained
            && *left > 0
            && sweep.asking.len() < sweep.breadth.0
            && let Some(timeline) = self.turns.pop_front()
        {
            *left -= 1;
            match self.lines[&timeline].last_key_value() {
                Some((_, &latest)) => {
                    sweep.asking.push(latest);
                    self.turns.push_back(timeline);
                }
                None => _ = self.lines.remove(&timeline),
            }
        }
        ready
    }
}

/// One look through a backlog.
pub struct Sweep {
    breadth: Breadth,
    asking: Vec<Point>,
    /// How many timelines have not had their turn. It is set by the first harvest.
    left: Option<usize>,
}

impl Sweep {
    /// By turns, calls `harvest`, which is to lock a backlog and harvest it, and asks the driver about the work that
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
