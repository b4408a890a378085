//! A concurrent map from disjoint ranges of addresses to values, searchable by any address inside.
//!
//! An ordered map would cost more than the allocation that it records, so this is a hash map. A range
//! is filed under its *anchor*: the one address in it with the most trailing zeros. Whoever knows the
//! range computes the anchor and probes once. Whoever knows only an address inside it has one
//! candidate for each number of trailing zeros, so probes at most 64 times however many ranges there
//! are, and in practice about log2 of the range's length.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rustc_hash::FxBuildHasher;
use tidegate::__private::{QuickGuard, QuickMutex};

/// Threads that contend for the allocator get address ranges of their own, far apart. Sharding by
/// the gibibyte then gives them locks of their own, and keeps one thread's blocks in few maps.
const ZONE_BITS: u32 = 30;

/// A prime, so that zones spaced evenly fall in different shards.
const SHARDS: usize = 251;

/// A value that knows the addresses that it covers.
pub trait Ranged {
    /// The first address, which is never zero.
    fn start(&self) -> u64;
    /// How many addresses, which is never zero.
    fn length(&self) -> u64;

    /// The address inside it by which it is found soonest.
    #[inline]
    fn anchor(&self) -> u64 {
        anchor_of(self.start(), self.length())
    }
}

pub struct Table<V>([Padded<V>; SHARDS]);

/// Aligned so that no two locks share a cache line.
#[repr(align(128))]
struct Padded<V>(QuickMutex<Shard<V>>);

/// By anchor.
type Shard<V> = HashMap<u64, V, FxBuildHasher>;

impl<V: Ranged> Table<V> {
    pub const fn new() -> Self {
        Self([const { Padded(QuickMutex::new(HashMap::with_hasher(FxBuildHasher))) }; SHARDS])
    }

    /// Adds `value`, which must overlap no other.
    #[inline(always)]
    pub fn insert(&self, value: V) {
        let anchor = value.anchor();
        self.shard(anchor).entry(anchor).insert_entry(value);
    }

    /// Takes out the value that starts at `start`. The right `length` only makes this faster.
    #[inline(always)]
    pub fn remove(&self, start: u64, length: u64) -> Option<V> {
        let mut anchor = anchor_of(start, length);
        loop {
            if let Entry::Occupied(entry) = self.shard(anchor).entry(anchor)
                && entry.get().start() == start
            {
                return Some(entry.remove());
            }
            anchor = self.search(start)?;
        }
    }

    /// The anchor of the value that starts at `start`.
    #[cold]
    fn search(&self, start: u64) -> Option<u64> {
        candidates(start).find(|anchor| self.shard(*anchor).get(anchor).is_some_and(|value| value.start() == start))
    }

    /// Calls `visit`, under a lock, with the value that covers `address`.
    pub fn with_covering<R>(&self, address: u64, mut visit: impl FnMut(&mut V) -> R) -> Option<R> {
        let covers = |value: &&mut V| address.wrapping_sub(value.start()) < value.length();
        candidates(address).find_map(|anchor| self.shard(anchor).get_mut(&anchor).filter(covers).map(&mut visit))
    }

    #[inline]
    fn shard(&self, anchor: u64) -> QuickGuard<'_, Shard<V>> {
        self.0[(anchor >> ZONE_BITS) as usize % SHARDS].0.lock()
    }
}

/// The address in the range with the most trailing zeros. It is unique, because between two with as
/// many lies one with more. For a range that is empty or wraps, the result is arbitrary.
#[inline]
fn anchor_of(start: u64, length: u64) -> u64 {
    let before = start.wrapping_sub(1);
    let last = before.wrapping_add(length);
    let zeros = ((before ^ last) | 1).ilog2();
    last >> zeros << zeros
}

/// Every anchor that a range covering `address` can have. A range reaches no address with more trailing
/// zeros than its anchor, so all of it shares the anchor's bits above the lowest that is set.
fn candidates(address: u64) -> impl Iterator<Item = u64> {
    (address.trailing_zeros()..u64::BITS).map(move |zeros| ((address >> zeros) | 1) << zeros)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    impl Ranged for Range<u64> {
        fn start(&self) -> u64 {
            self.start
        }

        fn length(&self) -> u64 {
            self.end - self.start
        }
    }

    #[test]
    fn every_address_of_a_range_has_its_anchor_among_its_candidates() {
        for range in (1..70).flat_map(|start| (start + 1..140).map(move |end| start..end)) {
            let anchor = anchor_of(range.start, range.length());
            assert_eq!(Some(anchor), range.clone().max_by_key(|address| address.trailing_zeros()));
            assert!(range.into_iter().all(|address| candidates(address).any(|candidate| candidate == anchor)));
        }
    }

    #[test]
    fn ranges_of_any_length_are_found_from_inside_and_not_from_the_gaps() {
        let (table, mut random, mut end) = (Table::new(), fastrand::Rng::with_seed(1), 0x7f00_0000_0000);
        let mut next_range = || {
            let (start, bits) = (end + random.u64(1..512), random.u32(0..36));
            end = start + random.u64(1..=1 << bits);
            start..end
        };
        let ranges: Vec<_> = (0..5000).map(|_| next_range()).collect();
        ranges.iter().for_each(|range| table.insert(range.clone()));

        for range in &ranges {
            for inside in [range.start, range.start.midpoint(range.end), range.end - 1] {
                assert_eq!(table.with_covering(inside, |it| it.clone()).as_ref(), Some(range));
            }
            assert_eq!(table.with_covering(range.start - 1, |it| it.clone()), None);
            assert_eq!(table.with_covering(range.end, |it| it.clone()), None);
        }
    }

    #[test]
    fn a_range_is_removed_by_its_start_alone_whatever_length_is_given() {
        let table = Table::new();
        table.insert(4096..8192);
        for length in [0, 1, 768, 4000, u64::MAX] {
            table.insert(256..1024);
            assert_eq!(table.remove(512, length), None);
            assert_eq!(table.remove(256, length), Some(256..1024));
            assert_eq!(table.remove(256, length), None);
        }
        assert_eq!(table.with_covering(4096, |it| it.clone()), Some(4096..8192));
    }
}
