//! Things that wait for work to end, filed so that finding those whose wait is over costs nothing for the rest.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::line::TimelineIndex;
use super::point::Point;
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
    waiting: Waiting<K>,
    lines: FxHashMap<TimelineIndex, Line<K>>,
    /// Each of `lines` once, in the order that they are due to be asked about.
    turns: VecDeque<TimelineIndex>,
    filings: u64,
}

type Waiting<K> = FxHashMap<K, Wait>;

struct Wait {
    filing: u64,
    /// How many of its tickets are still in their lines.
    left: usize,
}

/// The waits on one timeline. A key that is withdrawn or filed anew leaves void tickets, which go when they are met.
struct Line<K> {
    tickets: BinaryHeap<Ticket<K>>,
    /// No ticket is for a later point.
    latest: Point,
    /// How many tickets were left when the void ones were last thrown out.
    weeded: usize,
}

struct Ticket<K> {
    point: Point,
    key: K,
    filing: u64,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self { waiting: Waiting::default(), lines: FxHashMap::default(), turns: VecDeque::new(), filings: 0 }
    }
}

impl<K: Copy + Eq + Hash> Backlog<K> {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Makes `key` wait for `after`, and for nothing else. Returns false if that is over already.
    pub fn file(&mut self, key: K, after: &Points) -> bool {
        self.filings += 1;
        let mut wait = Wait { filing: self.filings, left: 0 };
        for point in after.iter().filter(|point| !point.is_over()) {
            let line = self.lines.entry(point.timeline()).or_insert_with(|| {
                // New work is likelier to end soon than work that has been found unfinished.
                self.turns.push_front(point.timeline());
                Line { tickets: BinaryHeap::new(), latest: point, weeded: 0 }
            });
            line.add(Ticket { point, key, filing: wait.filing }, &self.waiting);
            wait.left += 1;
        }
        let is_waiting = wait.left > 0;
        _ = if is_waiting { self.waiting.insert(key, wait) } else { self.waiting.remove(&key) };
        is_waiting
    }

    /// Returns whether the key was waiting.
    pub fn withdraw(&mut self, key: K) -> bool {
        self.waiting.remove(&key).is_some()
    }

    /// A few of the timelines that are waited for, the latest to be asked about first.
    pub fn some_timelines(&self) -> impl Iterator<Item = TimelineIndex> {
        self.turns.iter().rev().take(Breadth::NARROW.0).copied()
    }

    /// The last that has been waited for on each timeline.
    pub fn latest_points(&self) -> impl Iterator<Item = Point> {
        self.turns.iter().map(|timeline| self.lines[timeline].latest)
    }

    /// Takes out the keys whose wait the sweep has found to be over, and gives it more to ask about if that is worth it.
    pub fn harvest(&mut self, sweep: &mut Sweep) -> Vec<K> {
        let (mut ready, mut has_gained) = (Vec::new(), sweep.left.is_none());
        for asked in sweep.asking.drain(..) {
            let Some(line) = self.lines.get_mut(&asked.timeline()) else { continue };
            while let Some(ticket) = line.take_first_if(|ticket| ticket.point.is_over()) {
                if let Entry::Occupied(mut wait) = self.waiting.entry(ticket.key)
                    && wait.get().filing == ticket.filing
                {
                    has_gained = true;
                    wait.get_mut().left -= 1;
                    if wait.get().left == 0 {
                        ready.push(wait.remove_entry().0);
                    }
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
            let line = self.lines.get_mut(&timeline).expect("a turn is a line's");
            while line.take_first_if(|ticket| !ticket.is_valid(&self.waiting)).is_some() {}
            if line.tickets.is_empty() {
                self.lines.remove(&timeline);
            } else {
                sweep.asking.push(line.latest);
                self.turns.push_back(timeline);
            }
        }
        ready
    }
}

impl<K: Eq + Hash> Line<K> {
    fn add(&mut self, ticket: Ticket<K>, waiting: &Waiting<K>) {
        const FEW: usize = 128;
        if self.tickets.len() > FEW.max(2 * self.weeded) {
            self.tickets.retain(|ticket| ticket.is_valid(waiting));
            self.weeded = self.tickets.len();
        }
        self.latest.tick = self.latest.tick.max(ticket.point.tick);
        self.tickets.push(ticket);
    }

    fn take_first_if(&mut self, is_taken: impl FnOnce(&Ticket<K>) -> bool) -> Option<Ticket<K>> {
        self.tickets.peek().is_some_and(is_taken).then(|| self.tickets.pop())?
    }
}

impl<K: Eq + Hash> Ticket<K> {
    fn is_valid(&self, waiting: &Waiting<K>) -> bool {
        waiting.get(&self.key).is_some_and(|wait| wait.filing == self.filing)
    }
}

/// The earliest is the greatest, and so the first in its line.
impl<K> Ord for Ticket<K> {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.point.tick, other.filing).cmp(&(self.point.tick, self.filing))
    }
}

impl<K> PartialOrd for Ticket<K> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<K> PartialEq for Ticket<K> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<K> Eq for Ticket<K> {}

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

#[cfg(test)]
mod tests {
    use super::super::line::Timeline;
    use super::*;

    #[test]
    fn a_key_comes_out_once_for_its_last_filing_and_void_tickets_do_not_pile_up() {
        let (line, mut backlog) = (&*Box::leak(Box::<Timeline>::default()), Backlog::default());
        let points: Vec<_> = (0..10_000).map(|_| line.tick()).collect();
        for (point, key) in points.iter().zip((0..10).cycle()) {
            assert!(backlog.file(key, &Points::from(*point)));
        }
        assert!(backlog.lines[&line.index()].tickets.len() < 200);
        assert!(backlog.withdraw(7));

        let mut ready_at = |point: Point| {
            let mut ready = Vec::new();
            line.note_finished(point.tick);
            Sweep::run(Breadth::ALL, |_| false, |sweep| ready.extend(backlog.harvest(sweep)));
            ready
        };
        assert_eq!(ready_at(points[9_989]), [0; 0]);
        assert_eq!(ready_at(points[9_994]), [0, 1, 2, 3, 4]);
        assert_eq!(ready_at(points[9_999]), [5, 6, 8, 9]);
        assert!(backlog.is_empty());
    }
}
