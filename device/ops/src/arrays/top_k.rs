//! The first `k` items of each row in some order, without sorting the rest.
//!
//! A radix select finds the key of the last of them, a byte at a time from the highest. Each launch counts the next digit of the keys
//! that agree with what is known so far. One more launch then gathers the items, for a sort of just those.

use bytemuck::{Pod, Zeroable};
use tidegate_device::Order;
use tidegate_device::prelude::*;

use super::histogram::count_in_block;
use super::look_back::{Tree, tree_len};
use super::shares::{Share, Shares, THREADS, with_items_per_thread};
use super::sort::{Bits, DIGITS, Pairs, digit};

/// What one launch does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Search {
    pub order: Order,
    pub shares: Shares,
    /// From 1 to a row's length.
    pub k: usize,
    /// How many bytes earlier launches have counted.
    pub counted: usize,
}

/// What is known of a row's `k`th key.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cutoff {
    /// Its highest bytes.
    prefix: u64,
    /// How many of the keys that begin so are among the first `k`.
    wanted: u64,
}

/// What the launches pass on, for each byte of each row. The counts start as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub counts: &'a [Atomic<u64>],
    pub cutoffs: &'a [Cell<Cutoff>],
}

/// Counts the next byte.
#[inline(always)]
pub fn count_next<K: Bits>(search: Search, items: &[K], progress: Progress<'_>) {
    let (block, share, byte) = (Block::along_x(), search.shares.mine(), (size_of::<K>() - 1 - search.counted) as u32);
    let prefix = cutoff::<K>(block, search, &share, progress).prefix;
    let counts = &progress.counts[(share.row * size_of::<K>() + search.counted) * DIGITS..];
    count_in_block(block, &items[share.items], shared![u32; DIGITS], counts, |item, count| {
        if search.order.key(item) >> (8 * byte) >> 8 == prefix {
            count(digit(search.order, item, byte));
        }
    });
}

/// Writes each row's first `k` and their indices, once every byte is counted. Equal items stay in their order. A block has one tile, and each row
/// has its own part of `trees`.
#[inline(always)]
pub fn gather<K: Bits>(
    search: Search,
    items: &[K],
    progress: Progress<'_>,
    trees: &[Atomic<u64>],
    to: Pairs<'_, Cell<K>, Cell<u64>>,
) {
    let (block, share, Search { order, shares, k, .. }) = (Block::along_x(), search.shares.mine(), search);
    let words = &trees[share.row * tree_len::<[u64; 2]>(shares.per_row)..];
    let tree = Tree { words, blocks: shares.per_row, nth: share.nth };
    with_items_per_thread!(size_of::<K>(), N => {
        let items = &items[share.items.clone()];
        let mine: [K; N] = block.load(items, K::zeroed());
        let Cutoff { prefix, wanted } = cutoff::<K>(block, search, &share, progress);
        let (mut ahead, mut tied, last) = (0, 0, K::truncate(prefix));
        for nth in 0..N {
            let key = K::truncate(order.key(mine[nth]));
            (ahead, tied) = (ahead | u64::from(key < last) << nth, tied | u64::from(key == last) << nth);
        }
        let real = (1 << block.count::<N>(items.len())) - 1;
        let chosen = [ahead & real, tied & real];
        let add = |a: [u64; 2], b: [u64; 2]| [a[0] + b[0], a[1] + b[1]];
        let before = tree.exclusive_scan(block, chosen.map(|bits| bits.count_ones().into()), [0; 2], add);

        // Few threads have any, so those read them again.
        let (keys, indices) = (&to.keys[share.row * k..][..k], &to.values[share.row * k..][..k]);
        let write = |mut chosen: u64, mut place: usize| while chosen != 0 && place < k {
            let index = block.thread() * N + chosen.trailing_zeros() as usize;
            keys[place].set(items[index]);
            indices[place].set((share.nth * THREADS * N + index) as u64);
            (chosen, place) = (chosen & (chosen - 1), place + 1);
        };
        write(chosen[0], before[0] as usize);
        write(chosen[1], k - wanted as usize + before[1] as usize);
    });
}

/// Every block works out what the last launch's counts say, and the first of the row notes that for the next launch.
#[inline(always)]
fn cutoff<K>(block: Block<THREADS>, search: Search, share: &Share, progress: Progress<'_>) -> Cutoff {
    let nothing_known = Cutoff { prefix: 0, wanted: search.k as u64 };
    if search.counted == 0 {
        return nothing_known;
    }
    let (last_byte, found) = (share.row * size_of::<K>() + search.counted - 1, shared![Cutoff]);
    let known = if search.counted == 1 { nothing_known } else { progress.cutoffs[last_byte - 1].get() };
    let count = progress.counts[last_byte * DIGITS + block.thread()].load(Ordering::Relaxed);
    let ahead = block.exclusive_scan(count, 0, u64::wrapping_add).before;
    if ahead < known.wanted && known.wanted <= ahead + count {
        found.set(Cutoff { prefix: known.prefix << 8 | block.thread() as u64, wanted: known.wanted - ahead });
        if share.nth == 0 {
            progress.cutoffs[last_byte].set(found.get());
        }
    }
    thread::sync_threads();
    found.get()
}
