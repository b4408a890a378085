//! A block's radix sort. Each pass sorts the tile by one digit, the lowest first. It counts the digits, and then each item takes
//! the next place for its digit.

use core::sync::atomic::Ordering;

use bytemuck::Pod;

use super::shared_tile::SharedTile;
use super::{Block, unrolled};
use crate::atomic::BlockScope;
use crate::warp::lane_id;
use crate::{Cell, Lanes, SortKey, backend, thread};

/// What [`Block::sort_by_digit`] gives a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sorted<T, const N: usize> {
    /// Its items of the sorted tile, which is striped.
    pub items: [T; N],
    /// Where each item that it gave has gone. With these, [`Block::scatter`] moves a value as its key moved.
    pub places: [u32; N],
    /// How many of the tile's items have the digit that is this thread's number.
    pub count: u32,
    /// How many have a lower one.
    pub start: u32,
}

/// The sorts are stable. Fill a short tile with what sorts last.
///
/// They take shared memory for one tile of keys, one of values unless those can use the same, 32 bytes for each thread, and 128 more.
impl<const THREADS: usize> Block<THREADS> {
    /// The bits of a digit: 8, or fewer if the block lacks a thread for each such digit.
    pub const DIGIT_BITS: u32 = if THREADS < 256 { THREADS.ilog2() } else { 8 };
    const DIGITS: usize = 1 << Self::DIGIT_BITS;

    /// Sorts a tile, with the least first.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn sort<K: SortKey, const N: usize>(self, keys: [K; N]) -> [K; N] {
        self.sort_pairs(keys, [(); N]).0
    }

    /// As [`sort`](Self::sort), and each value moves with its key.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn sort_pairs<K: SortKey, V: Pod, const N: usize>(self, keys: [K; N], values: [V; N]) -> ([K; N], [V; N]) {
        self.sort_pairs_by(keys, values, 8 * size_of::<K>() as u32, |key| K::ASCENDING.key(key))
    }

    /// Sorts by the lowest `bits` of what `order` makes of each key. Fewer bits take fewer passes, and values of `()` cost nothing.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn sort_pairs_by<K: Pod, V: Pod, const N: usize>(
        self,
        keys: [K; N],
        values: [V; N],
        bits: u32,
        order: impl Fn(K) -> u64,
    ) -> ([K; N], [V; N]) {
        assert!(matches!(bits, 1..=64), "a sort is by 1 to 64 bits");
        let (mask, has_values) = (u64::MAX >> (64 - bits), size_of::<V>() > 0);
        let (mut keys, mut values) = (self.stripe(keys), if has_values { self.stripe(values) } else { values });
        let mut shift = 0;
        while shift < bits {
            let sorted = self.sort_by_digit(keys, |key| order(key) & mask, shift, |_| {});
            keys = sorted.items;
            if has_values {
                values = self.scatter(values, sorted.places);
            }
            shift += Self::DIGIT_BITS;
        }
        (self.unstripe(keys), if has_values { self.unstripe(values) } else { values })
    }

    /// One pass of a radix sort: sorts a [striped](Self::striped) tile by the [`DIGIT_BITS`](Self::DIGIT_BITS) of each item's `key` that
    /// begin at bit `shift`, which is the same in every thread.
    ///
    /// Before the longer part of the work, each thread calls `counted` with its [`count`](Sorted::count), which other blocks may be
    /// waiting for. That must not use the block.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn sort_by_digit<T: Pod, const N: usize>(
        self,
        items: [T; N],
        key: impl Fn(T) -> u64,
        shift: u32,
        counted: impl FnOnce(u32),
    ) -> Sorted<T, N> {
        // Each warp has a counter for each digit. Other warps use it only between the first barrier and the items' move.
        let counters = crate::shared![u32; THREADS, 8].as_flattened().as_chunks::<256>().0;
        let counter = |warp: usize, digit: usize| &counters[warp][digit % Self::DIGITS];
        for nth in 0..Self::DIGITS / 32 {
            counter(self.warp(), nth * 32 + self.lane()).set(0);
        }
        Lanes::ALL.sync();
        for nth in 0..N {
            let counter = counter(self.warp(), key(items[nth]).wrapping_shr(shift) as usize);
            counter.atomic().scoped::<BlockScope>().fetch_add(1, Ordering::Relaxed);
        }
        thread::sync_threads();

        // A thread turns its digit's counts into the places where each warp's items begin.
        let (digit, has_digit) = (self.thread(), self.thread() < Self::DIGITS);
        let count = if has_digit { (0..Self::WARPS).map(|warp| counter(warp, digit).get()).sum() } else { 0 };
        counted(count);
        let start = self.exclusive_scan(count, 0, u32::wrapping_add).before;
        if has_digit {
            let mut place = start;
            for warp in 0..Self::WARPS {
                let in_warp = counter(warp, digit).get();
                counter(warp, digit).set(place);
                place += in_warp;
            }
        }

        // If the compilers saw that this is the same, they would keep each item's digit and counter in registers since the count.
        let (shift, mut places) = (Lanes::ALL.shuffle(shift, 0), [0; N]);
        let tile = SharedTile::of(self).across_block(
            #[inline(always)]
            |tile| {
                unrolled::<N>(
                    #[inline(always)]
                    |nth| {
                        let digit = key(items[nth]).wrapping_shr(shift) as u32;
                        places[nth] = Self::take_place(counter(self.warp(), digit as usize), digit);
                        tile.set(places[nth], items[nth]);
                    },
                );
            },
        );
        Sorted { items: tile.read_striped(), places, count, start }
    }

    /// The lanes that have the same `digit` take its `next` places, in their order.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn take_place(next: &Cell<u32>, digit: u32) -> u32 {
        let alike = Lanes::from_mask(backend::match_low_bits(digit, Self::DIGIT_BITS));
        Lanes::ALL.sync();
        let place = next.get() + (alike & Lanes::below()).count();
        Lanes::ALL.sync();
        if alike.mask() & u32::MAX << 1 << lane_id() == 0 {
            next.set(place + 1);
        }
        place
    }
}
