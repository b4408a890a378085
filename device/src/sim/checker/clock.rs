//! What a thread knows to have happened: a vector clock over all the threads of a launch.
//!
//! Clocks are handed on whole and grow a little each time, so one is an immutable trie that shares its unchanged parts.
//! Copying is a count, and joining costs only what differs.

use std::rc::Rc;

use crate::backend::position::{BlockNumber, Thread};

/// Rises with each release and barrier of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

/// Beyond this many entries, a clock takes all that came before its latest as known. That can hide a race, but never makes
/// one up, and keeps memory from following the grid.
const MOST_ENTRIES: usize = 1 << 14;

/// Bounds the branches that joins visit, and so their time and their memory, where many words carry clocks that share little.
/// While it is spent, a join takes no entries at all.
pub struct Budget(i64);

impl Budget {
    const MOST: i64 = 1 << 19;
    const FOR_EACH_JOIN: i64 = 4;
}

impl Default for Budget {
    fn default() -> Self {
        Self(Self::MOST)
    }
}

/// Whose accesses an entry speaks of: one thread's, or with none, its whole block's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    pub fn of(block: BlockNumber, thread: Option<Thread>) -> Self {
        Self(u64::from(thread.map_or(0, |thread| thread.0 + 1)) << 32 | u64::from(block.0))
    }

    fn digit(self, depth: u32) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (62 - 2 * depth)) as usize % 4
    }
}

#[derive(Clone, Default)]
pub struct Clock {
    /// Everything before this time is known, and every entry is later.
    horizon: Time,
    entries: Trie,
}

#[derive(Clone, Default)]
enum Trie {
    #[default]
    Empty,
    /// What the key did before this time.
    One(Key, Time),
    Many(Rc<Branch>),
}

struct Branch {
    len: usize,
    latest: Time,
    /// The entries with each next digit.
    children: [Trie; 4],
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.horizon == Time(0) && self.entries.len() == 0
    }

    /// Whether one is a copy of the other.
    pub fn is_same(&self, other: &Self) -> bool {
        self.horizon == other.horizon && self.entries.is_same(&other.entries)
    }

    /// Whether it knows of what `thread` of `block` did at `time`.
    pub fn covers(&self, block: BlockNumber, thread: Thread, time: Time) -> bool {
        self.has(Key::of(block, Some(thread)), time) || self.has(Key::of(block, None), time)
    }

    /// The same, for just one key.
    pub fn has(&self, key: Key, time: Time) -> bool {
        self.horizon > time || self.entries.get(key) > time
    }

    /// Learns of what `key` did before `time`.
    pub fn learn(&mut self, key: Key, time: Time) {
        if time > self.horizon {
            self.entries = self.entries.joined(&Trie::One(key, time), 0, &mut Budget(0));
            *self = self.within(MOST_ENTRIES);
        }
    }

    /// Learns all that `other` knows.
    pub fn join(&mut self, other: &Self, budget: &mut Budget) {
        budget.0 = Budget::MOST.min(budget.0 + Budget::FOR_EACH_JOIN);
        if other.is_empty() || self.is_same(other) {
            return;
        }
        let [ours, theirs] = [&*self, other].map(|it| it.within(if budget.0 > 0 { MOST_ENTRIES } else { 0 }));
        let horizon = ours.horizon.max(theirs.horizon);
        let [ours, theirs] =
            [ours, theirs].map(|it| if it.horizon < horizon { it.entries.after(horizon) } else { it.entries });
        *self = Self { horizon, entries: ours.joined(&theirs, 0, budget) }.within(MOST_ENTRIES);
    }

    fn within(&self, entries: usize) -> Self {
        if self.entries.len() <= entries {
            self.clone()
        } else {
            Self { horizon: self.entries.latest(), entries: Trie::Empty }
        }
    }
}

impl Trie {
    fn of(children: [Self; 4]) -> Self {
        let (len, latest) =
            (children.iter().map(Self::len).sum(), children.iter().map(Self::latest).fold(Time(0), Time::max));
        Self::Many(Rc::new(Branch { len, latest, children }))
    }

    fn get(&self, key: Key) -> Time {
        let (mut node, mut depth) = (self, 0);
        loop {
            match node {
                Self::Many(branch) => (node, depth) = (&branch.children[key.digit(depth)], depth + 1),
                Self::One(found, time) if *found == key => return *time,
                _ => return Time(0),
            }
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::One(..) => 1,
            Self::Many(branch) => branch.len,
        }
    }

    fn latest(&self) -> Time {
        match self {
            Self::Empty => Time(0),
            Self::One(_, time) => *time,
            Self::Many(branch) => branch.latest,
        }
    }

    /// The entries that are later than `time`.
    fn after(&self, time: Time) -> Self {
        match self {
            _ if self.latest() <= time => Self::Empty,
            Self::Many(branch) => Self::of(branch.children.each_ref().map(|child| child.after(time))),
            _ => self.clone(),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Empty, Self::Empty) => true,
            (Self::One(key, time), Self::One(other_key, other_time)) => key == other_key && time == other_time,
            (Self::Many(ours), Self::Many(theirs)) => Rc::ptr_eq(ours, theirs),
            _ => false,
        }
    }

    fn child(&self, digit: usize, depth: u32) -> &Self {
        match self {
            Self::Many(branch) => &branch.children[digit],
            Self::One(key, _) if key.digit(depth) == digit => self,
            _ => const { &Self::Empty },
        }
    }

    fn joined(&self, other: &Self, depth: u32, budget: &mut Budget) -> Self {
        match (self, other) {
            (Self::Empty, only) | (only, Self::Empty) => only.clone(),
            (Self::One(key, ours), Self::One(same, theirs)) if key == same => Self::One(*key, *ours.max(theirs)),
            _ if self.is_same(other) => self.clone(),
            _ => {
                budget.0 -= 1;
                let children: [_; 4] = std::array::from_fn(|digit| {
                    self.child(digit, depth).joined(other.child(digit, depth), depth + 1, budget)
                });
                let has_them = |side: &&Self| matches!(side, Self::Many(it) if it.children.iter().zip(&children).all(|(a, b)| a.is_same(b)));
                let unchanged = [other, self].into_iter().find(has_them).cloned();
                unchanged.unwrap_or_else(|| Self::of(children))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn joined_clocks_agree_with_maps() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut clocks = vec![(Clock::default(), HashMap::new()); 8];
        for _ in 0..3000 {
            let (block, thread, time) = (random.u32(..20), random.u16(..20), random.u64(1..100));
            let mut entry = Clock::default();
            entry.learn(Key::of(BlockNumber(block), Some(Thread(thread))), Time(time));
            let (other, theirs) = if random.bool() {
                clocks[random.usize(..8)].clone()
            } else {
                (entry, [((block, thread), time)].into())
            };
            let (clock, ours) = &mut clocks[random.usize(..8)];
            clock.join(&other, &mut Budget::default());
            theirs
                .into_iter()
                .for_each(|(key, time)| _ = ours.insert(key, ours.get(&key).map_or(time, |&known| time.max(known))));
            assert_eq!(clock.entries.len(), ours.len());
            let known = ours.get(&(block, thread)).is_some_and(|&known| known > 50);
            assert_eq!(clock.covers(BlockNumber(block), Thread(thread), Time(50)), known);
        }
    }

    #[test]
    fn a_clock_that_passes_through_a_long_grid_stays_small_and_forgets_nothing() {
        let (mut clock, mut stale) = (Clock::default(), Clock::default());
        let place = |number: u64| (BlockNumber(number as u32 / 256), Thread(number as u16 % 256));
        let knows = |clock: &Clock, number, time| clock.covers(place(number).0, place(number).1, Time(time));
        for number in 0..50_000 {
            clock.learn(Key::of(place(number).0, Some(place(number).1)), Time(number + 1));
            if number % 1000 == 0 {
                let kept = std::mem::replace(&mut stale, clock.clone());
                clock.join(&kept, &mut Budget::default());
            }
            assert!(clock.entries.len() <= MOST_ENTRIES && knows(&clock, number / 2, number / 2));
            assert!(knows(&clock, number, number) && !knows(&clock, number + 1, number + 1));
        }
    }
}
