//! A block's radix sort. Each pass ranks the tile by one digit, the lowest first, and scatters it.

use core::array::from_fn;

use bytemuck::Pod;

use super::Block;
use crate::{Lanes, SortKey, backend, thread};

/// What [`Block::rank`] gives a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranks<const N: usize> {
    /// Where each of its items belongs.
    pub places: [u32; N],
    /// How many of the tile's items have the digit that is this thread's number.
    pub count: u32,
    /// How many have a lower one.
    pub start: u32,
}

/// The sorts are stable. Fill a short tile with what sorts last.
///
/// They take shared memory for one tile of keys, one of values if those have another type, 32 bytes for each thread, and 128 more.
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
            let places = self.rank::<N>(from_fn(|nth| ((order(keys[nth]) & mask) >> shift) as u32)).places;
            keys = self.scatter(keys, places);
            if has_values {
                values = self.scatter(values, places);
            }
            shift += Self::DIGIT_BITS;
        }
        (self.unstripe(keys), if has_values { self.unstripe(values) } else { values })
    }

    /// Finds where each item of a [striped](Self::striped) tile belongs, in a stable sort by the lowest
    /// [`DIGIT_BITS`](Self::DIGIT_BITS) of `digits`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn rank<const N: usize>(self, digits: [u32; N]) -> Ranks<N> {
        // Each warp has a counter for each digit. Other warps use it only between the two barriers.
        let counters = crate::shared![u32; THREADS, 8].as_flattened();
        let counter = |warp: usize, digit: usize| &counters[warp * Self::DIGITS + digit % Self::DIGITS];
        Lanes::ALL.sync();
        for nth in 0..Self::DIGITS / 32 {
            counter(self.warp(), nth * 32 + self.lane()).set(0);
        }

        // Until the end, each has its digit in its top byte, and its place among the warp's items with that digit. That saves a register.
        let mut places = [0; N];
        unrolled::<N>(
            #[inline(always)]
            |nth| {
                let counter = counter(self.warp(), digits[nth] as usize);
                let alike = Lanes::from_mask(backend::match_low_bits(digits[nth], Self::DIGIT_BITS));
                let alike_below = (alike & Lanes::below()).count();
                Lanes::ALL.sync();
                let counted = counter.get();
                Lanes::ALL.sync();
                if alike_below == 0 {
                    counter.set(counted + alike.count());
                }
                places[nth] = (digits[nth] << 24) + counted + alike_below;
            },
        );
        thread::sync_threads();

        let (digit, has_digit) = (self.thread(), self.thread() < Self::DIGITS);
        let count = if has_digit { (0..Self::WARPS).map(|warp| counter(warp, digit).get()).sum() } else { 0 };
        let start = self.exclusive_scan(count, 0, u32::wrapping_add).before;
        if has_digit {
            let mut place = start;
            for warp in 0..Self::WARPS {
                let in_warp = counter(warp, digit).get();
                counter(warp, digit).set(place);
                place += in_warp;
            }
        }
        thread::sync_threads();

        for nth in 0..N {
            places[nth] = places[nth] % (1 << 24) + counter(self.warp(), (places[nth] >> 24) as usize).get();
        }
        Ranks { places, count, start }
    }
}

/// Takes `N` steps. LLVM would not unroll a loop of such long ones, and so would move the arrays that they index to the stack.
#[inline(always)]
fn unrolled<const N: usize>(mut step: impl FnMut(usize)) {
    macro_rules! steps {
        ($($nth:literal)*) => {$(
            if const { $nth < N } {
                step($nth);
            }
        )*};
    }
    steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    (32..N).for_each(step);
}
