//! The launches of a sort. Keys come in each size, and values in pieces of one byte or four.

use tidegate_device::Order;
use tidegate_device::prelude::*;
use tidegate_ops_device::arrays::shares::{Shares, THREADS};
use tidegate_ops_device::arrays::sort::{self, ANY, Bits, Pairs, Pass, SHORT_SHAPES, Short, keys_per_thread};

/// Counts the digits of every pass.
#[kernel(max_threads = THREADS, unroll, instances(<u8>, <u16>, <u32>, <u64>))]
pub fn count_digits<K: Bits>(order: Order, shares: Shares, keys: &[K], counts: &[Atomic<u64>]) {
    sort::count_digits(order, shares, keys, counts);
}

macro_rules! define {
    ($($key:ty),*) => {
        /// Sorts by one byte. Keys alone, and values of one word, have instances of their own, which need fewer registers.
        #[kernel(
            max_threads = THREADS,
            min_blocks = if PIECES == 0 { 3 } else { 2 },
            unroll,
            instances($(<$key, u8, ANY>, <$key, u8, 0>, <$key, u32, ANY>, <$key, u32, 1>),*)
        )]
        pub fn sort_pass<K: Bits, P: Bits, const PIECES: u32>(
            pass: Pass,
            keys: &[K],
            values: &[P],
            counts: &[u64],
            states: &[Atomic<u64>],
            sorted_keys: &[Cell<K>],
            sorted_values: &[Cell<P>],
        ) {
            let (from, to) = (Pairs { keys, values }, Pairs { keys: sorted_keys, values: sorted_values });
            if const { size_of::<K>() <= 4 } {
                sort::pass::<K, P, u32, { keys_per_thread(4) }, PIECES>(pass, from, counts, states, to);
            } else {
                sort::pass::<K, P, u64, { keys_per_thread(8) }, PIECES>(pass, from, counts, states, to);
            }
        }

        /// Sorts rows that each fit in a block of the `SHAPE`th of the short shapes.
        #[kernel(
            max_threads = SHORT_SHAPES[SHAPE][0],
            unroll,
            instances($(<$key, u8, 0>, <$key, u8, 1>, <$key, u32, 0>, <$key, u32, 1>),*)
        )]
        pub fn sort_short<K: Bits, P: Bits, const SHAPE: usize>(
            short: Short,
            keys: &[K],
            values: &[P],
            sorted_keys: &[Cell<K>],
            sorted_values: &[Cell<P>],
        ) {
            let (from, to) = (Pairs { keys, values }, Pairs { keys: sorted_keys, values: sorted_values });
            if const { SHAPE == 0 } {
                sort::sort_short::<K, P, { SHORT_SHAPES[0][0] }, { SHORT_SHAPES[0][1] }>(short, from, to);
            } else {
                sort::sort_short::<K, P, { SHORT_SHAPES[1][0] }, { SHORT_SHAPES[1][1] }>(short, from, to);
            }
        }
    };
}
define!(u8, u16, u32, u64);
