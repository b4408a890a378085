//! The launches that find each row's first `k`.

use tidegate_device::prelude::*;
use tidegate_ops_device::arrays::shares::THREADS;
use tidegate_ops_device::arrays::sort::{Bits, Pairs};
use tidegate_ops_device::arrays::top_k::{self, Cutoff, Progress, Search};

/// Counts the next byte.
#[kernel(max_threads = THREADS, unroll, instances(<u8>, <u16>, <u32>, <u64>))]
pub fn top_k_count<K: Bits>(search: Search, items: &[K], counts: &[Atomic<u64>], cutoffs: &[Cell<Cutoff>]) {
    top_k::count_next(search, items, Progress { counts, cutoffs });
}

/// Writes them, and their indices.
#[kernel(
    max_threads = THREADS,
    min_blocks = tidegate_ops_device::arrays::shares::min_blocks(size_of::<K>()),
    unroll,
    instances(<u8>, <u16>, <u32>, <u64>)
)]
pub fn top_k_gather<K: Bits>(
    search: Search,
    items: &[K],
    counts: &[Atomic<u64>],
    cutoffs: &[Cell<Cutoff>],
    trees: &[Atomic<u64>],
    found: &[Cell<K>],
    indices: &[Cell<u64>],
) {
    top_k::gather(search, items, Progress { counts, cutoffs }, trees, Pairs { keys: found, values: indices });
}
