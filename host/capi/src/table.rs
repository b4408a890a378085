//! A concurrent map from ranges of addresses to values, searchable by any address inside.
//!
//! An ordered map would cost more than the allocation that it records, so this is a hash map. A range
//! is filed under its *anchor*: the one address in it with the most trailing zeros. Whoever knows the
//! range computes the anchor and probes once. Whoever knows only an address inside it has one
//! candidate for each number of trailing zeros, so probes at most 64 times however many ranges there
//! are, and in practice about log2 of the range's length.

#![forbid(unsafe_code)]

use std::hash::BuildHasher;

use hashbrown::HashTable;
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

pub struct Table<V>([Shard<V>; SHARDS]);

/// Aligned so that no two locks share a cache line.
#[repr(align(128))]
struct Shard<V>(QuickMutex<HashTable<V>>);

impl<V: Ranged> Table<V> {
    pub const fn new() -> Self {
        Self([const { Shard(QuickMutex::new(HashTable::new())) }; SHARDS])
    }

    /// Adds `value`. Values that overlap must be told apart by whoever looks for one.
    #[inline(always)]
    pub fn insert(&self, value: V) {
        let anchor = value.anchor();
        self.shard(anchor).insert_unique(hash(anchor), value, |value| hash(value.anchor()));
    }

    /// Takes out the `wanted` value that has this start and length, in one probe.
    #[inline(always)]
    pub fn remove(&self, start: u64, length: u64, wanted: impl Fn(&V) -> bool) -> Option<V> {
        self.remove_at(anchor_of(start, length), |value| value.start() == start && wanted(value))
    }

    /// As `remove`, for a value of any length.
    #[cold]
    pub fn search_and_remove(&self, start: u64, wanted: impl Fn(&V) -> bool) -> Option<V> {
        candidates(start).find_map(|anchor| self.remove_at(anchor, |value| value.start() == start && wanted(value)))
    }

    #[inline(always)]
    fn remove_at(&self, anchor: u64, is_it: impl Fn(&V) -> bool) -> Option<V> {
        self.shard(anchor).find_entry(hash(anchor), is_it).ok().map(|entry| entry.remove().0)
    }

    /// Calls `work`, under a lock, with the `wanted` value that covers `address`.
    pub fn with_covering<R>(
        &self,
        address: u64,
        wanted: impl Fn(&V) -> bool,
        mut work: impl FnMut(&mut V) -> R,
    ) -> Option<R> {
        let covers = |value: &V| address.wrapping_sub(value.start()) < value.length() && wanted(value);
        candidates(address).find_map(|anchor| self.shard(anchor).find_mut(hash(anchor), covers).map(&mut work))
    }

    /// Calls `work`, under a lock, with each value.
    #[cfg(target_os = "linux")]
    pub fn for_each(&self, mut work: impl FnMut(&V)) {
        self.0.iter().for_each(|shard| shard.0.lock().iter().for_each(&mut work));
    }

    #[inline]
    fn shard(&self, anchor: u64) -> QuickGuard<'_, HashTable<V>> {
        self.0[(anchor >> ZONE_BITS) as usize % SHARDS].0.lock()
    }
}

#[inline]
fn hash(anchor: u64) -> u64 {
    FxBuildHasher.hash_one(anchor)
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
                assert_eq!(table.with_covering(inside, |_| true, |it| it.clone()).as_ref(), Some(range));
            }
            assert_eq!(table.with_covering(range.start - 1, |_| true, |it| it.clone()), None);
            assert_eq!(table.with_covering(range.end, |_| true, |it| it.clone()), None);
        }
    }

    #[test]
    fn only_a_wanted_range_is_removed_and_only_by_its_start() {
        let table = Table::new();
        [256..1024, 256..257, 4096..8192].into_iter().for_each(|range| table.insert(range));
        let is_long = |range: &Range<u64>| range.length() > 1;
        assert_eq!([table.remove(512, 512, is_long), table.search_and_remove(512, is_long)], [None, None]);
        assert_eq!(table.remove(256, 1, is_long).or_else(|| table.search_and_remove(256, is_long)), Some(256..1024));
        assert_eq!([table.remove(256, 768, is_long), table.search_and_remove(256, is_long)], [None, None]);
        assert_eq!(table.remove(256, 1, |_| true), Some(256..257));
        assert_eq!(table.remove(4096, 4096, is_long), Some(4096..8192));
    }
}
