//! What a thread knows to have happened: a vector clock over all the threads of a launch.
//!
//! Clocks are handed on whole and grow a little each time, so one is an immutable trie that shares its unchanged parts.
//! Copying is a count, and joining costs only what differs.

use std::rc::Rc;

use crate::backend::position::{BlockNumber, Thread};

/// Rises with each release and barrier of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

/// Beyond this many entries, a clock takes all earlier blocks as known. That can hide a race, but never makes one up,
/// and keeps memory from following the grid.
const MOST_ENTRIES: usize = 1 << 14;

/// Whose accesses an entry speaks of: one thread's, or with none, its whole block's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// Its time is the number of a block, before which every block is known.
    const HORIZON: Self = Self(u64::MAX);

    pub fn of(block: BlockNumber, thread: Option<Thread>) -> Self {
        Self(u64::from(thread.map_or(0, |thread| thread.0 + 1)) << 32 | u64::from(block.0))
    }

    fn digit(self, depth: u32) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (62 - 2 * depth)) as usize % 4
    }
}

#[derive(Clone, Default)]
pub enum Clock {
    #[default]
    Empty,
    /// What the key did before this time.
    One(Key, Time),
    /// How many entries there are, and those with each next digit.
    Many(Rc<(usize, [Clock; 4])>),
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    /// Whether it knows of what `thread` of `block` did at `time`.
    pub fn covers(&self, block: BlockNumber, thread: Thread, time: Time) -> bool {
        let is_past = |key| self.get(key) > time;
        is_past(Key::of(block, Some(thread)))
            || is_past(Key::of(block, None))
            || self.get(Key::HORIZON).0 > block.0.into()
    }

    /// Learns all that `other` knows. `block` is the one that is running.
    pub fn join(&mut self, other: &Self, block: BlockNumber) {
        *self = self.joined(other, 0);
        if self.len() > MOST_ENTRIES {
            let threads = (0..1024).map(|thread| Some(Thread(thread))).chain([None]);
            let kept = threads.map(|thread| Key::of(block, thread)).map(|key| (key, self.get(key)));
            let kept = kept.filter(|&(_, time)| time > Time(0)).map(|(key, time)| Self::One(key, time));
            *self = kept.fold(Self::One(Key::HORIZON, Time(block.0.into())), |clock, entry| clock.joined(&entry, 0));
        }
    }

    fn get(&self, key: Key) -> Time {
        let (mut node, mut depth) = (self, 0);
        loop {
            match node {
                Self::Many(many) => (node, depth) = (&many.1[key.digit(depth)], depth + 1),
                Self::One(found, time) if *found == key => return *time,
                _ => return Time(0),
            }
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::One(..) => 1,
            Self::Many(many) => many.0,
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
            Self::Many(many) => &many.1[digit],
            Self::One(key, _) if key.digit(depth) == digit => self,
            _ => const { &Self::Empty },
        }
    }

    fn joined(&self, other: &Self, depth: u32) -> Self {
        match (self, other) {
            (Self::Empty, only) | (only, Self::Empty) => only.clone(),
            (Self::One(key, ours), Self::One(same, theirs)) if key == same => Self::One(*key, *ours.max(theirs)),
            _ if self.is_same(other) => self.clone(),
            _ => {
                let children: [_; 4] =
                    std::array::from_fn(|digit| self.child(digit, depth).joined(other.child(digit, depth), depth + 1));
                let has_them = |side: &&Self| matches!(side, Self::Many(many) if many.1.iter().zip(&children).all(|(a, b)| a.is_same(b)));
                let unchanged = [other, self].into_iter().find(has_them).cloned();
                unchanged.unwrap_or_else(|| Self::Many(Rc::new((children.iter().map(Self::len).sum(), children))))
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
        let mut clocks = vec![(Clock::Empty, HashMap::new()); 8];
        for _ in 0..3000 {
            let (block, thread, time) = (random.u32(..20), random.u16(..20), random.u64(1..100));
            let entry = Clock::One(Key::of(BlockNumber(block), Some(Thread(thread))), Time(time));
            let (other, theirs) = if random.bool() {
                clocks[random.usize(..8)].clone()
            } else {
                (entry, [((block, thread), time)].into())
            };
            let (clock, ours) = &mut clocks[random.usize(..8)];
            clock.join(&other, BlockNumber(0));
            theirs
                .into_iter()
                .for_each(|(key, time)| _ = ours.insert(key, ours.get(&key).map_or(time, |&known| time.max(known))));
            assert_eq!(clock.len(), ours.len());
            let known = ours.get(&(block, thread)).is_some_and(|&known| known > 50);
            assert_eq!(clock.covers(BlockNumber(block), Thread(thread), Time(50)), known);
        }
    }

    #[test]
    fn a_clock_that_passes_through_a_long_grid_stays_small_and_forgets_nothing() {
        let mut clock = Clock::Empty;
        for (block, thread) in
            (0..200).flat_map(|block| (0..256).map(move |thread| (BlockNumber(block), Thread(thread))))
        {
            clock.join(&Clock::One(Key::of(block, Some(thread)), Time(1)), block);
            assert!(clock.len() <= MOST_ENTRIES && clock.covers(BlockNumber(block.0 / 2), Thread(0), Time(0)));
            assert!(!clock.covers(block, Thread(thread.0 + 1), Time(0)));
        }
    }
}
