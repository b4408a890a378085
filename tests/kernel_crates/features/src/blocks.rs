//! What a warp or a block does together. Each kernel does it twice in a row, with no barrier of its own.

use core::array::from_fn;

use tidegate_device::SortKey;
use tidegate_device::prelude::*;

/// The map `a * x + b`.
pub type Map = [u32; 2];

/// The map that changes nothing.
pub const IDENTITY: Map = [1, 0];

/// One map and then another, which is not the same as the other way round.
pub fn compose([a, b]: Map, [c, d]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

/// Each lane of `mask` gets the reduction, the inclusive scan and the exclusive scan.
#[kernel]
pub fn warp_scans(mask: u32, maps: &[Map], out: PerThread<[Map; 3]>) {
    let ((i, out), lanes) = (out.mine().unwrap(), Lanes::from_mask(mask));
    if mask >> lane_id() & 1 == 1 {
        let map = maps[i];
        *out = [
            lanes.reduce(map, compose),
            lanes.inclusive_scan(map, compose),
            lanes.exclusive_scan(map, IDENTITY, compose),
        ];
    }
}

/// The same for a block, and then the exclusive scan's total.
#[kernel(max_threads = THREADS, instances(<32>, <96>, <1024>))]
pub fn block_scans<const THREADS: usize>(maps: &[Map], out: PerThread<[Map; 4]>) {
    let ((_, out), block) = (out.mine().unwrap(), Block::<THREADS>::get());
    let map = maps[thread::block_idx_x() as usize * THREADS + block.thread()];
    let (all, inclusive) = (block.reduce(map, compose), block.inclusive_scan(map, compose));
    let exclusive = block.exclusive_scan(map, IDENTITY, compose);
    *out = [all, inclusive, exclusive.before, exclusive.total];
}

/// Loads a tile and stores it with each thread's items reversed, and then again as it is, striped. Then it loads that, and
/// writes each thread's items plainly to `seen`.
#[kernel(max_threads = 64, unroll, instances(<u8, 1>, <u8, 16>, <u16, 32>, <u32, 4>, <u32, 32>, <u64, 5>, <u64, 8>, <u128, 3>))]
pub fn reverse_items<T: Pod, const N: usize>(fill: T, from: &[T], to: &[Cell<T>], seen: &[Cell<T>]) {
    let block = Block::<64>::along_x();
    let items: [T; N] = block.load(from, fill);
    block.store::<T, N>(from_fn(|nth| items[N - 1 - nth]), to);
    block.store_striped::<T, N>(block.load_striped(to, fill), to);
    let items: [T; N] = block.load(to, fill);
    (0..N).for_each(|nth| seen[block.thread() * N + nth].set(items[nth]));
}

/// Sorts a tile of keys alone, and then with their indices.
#[kernel(max_threads = THREADS, unroll, instances(<f32, 32, 1>, <i16, 96, 4>, <u64, 256, 3>, <i8, 1024, 2>))]
pub fn block_sorts<K: SortKey, const THREADS: usize, const N: usize>(
    keys: &[K],
    alone: &[Cell<K>],
    indices: &[Cell<u32>],
) {
    let block = Block::<THREADS>::get();
    let keys: [K; N] = block.load(keys, K::ASCENDING.number(u64::MAX));
    block.store(block.sort(keys), alone);
    block.store(block.sort_pairs(keys, from_fn(|nth| (block.thread() * N + nth) as u32)).1, indices);
}

/// Sorts a tile by its lowest `bits` alone.
#[kernel(max_threads = 128, unroll)]
pub fn sort_by_low_bits(bits: u32, keys: &[Cell<u32>]) {
    let block = Block::<128>::get();
    block.store(block.sort_pairs_by(block.load::<u32, 3>(keys, 0), [(); 3], bits, u64::from).0, keys);
}

/// Sorts a tile by its low byte and by its high one. For each, it writes the items, their places, and for each digit what it was
/// told of the count, the count and the start.
#[kernel(max_threads = 256, unroll)]
pub fn sorts_by_digits(items: &[u16], sorted: &[Cell<u16>], places: &[Cell<u32>], digits: &[Cell<[u32; 3]>]) {
    let block = Block::<256>::get();
    let items = block.load_striped::<u16, 2>(items, 0);
    for byte in 0..2 {
        let mut told = 0;
        let by_byte = block.sort_by_digit(items, u64::from, 8 * byte as u32, |count| told = count);
        block.store_striped(by_byte.items, &sorted[512 * byte..]);
        block.store_striped(by_byte.places, &places[512 * byte..]);
        digits[256 * byte + block.thread()].set([told, by_byte.count, by_byte.start]);
    }
}

/// Takes a tile of `words` through every exchange, in an order in which each of their barriers is needed. In all, it
/// reverses them.
#[kernel(max_threads = 64)]
pub fn exchanges(words: &[Cell<u32>]) {
    let block = Block::<64>::along_x();
    let [first, again]: [[u32; 8]; 2] = [block.load(words, 0), block.load(words, 0)];
    block.store::<u32, 8>(from_fn(|nth| first[nth] & again[nth]), words);
    let striped: [u32; 8] = block.load_striped(words, 0);
    let floats = block.stripe(block.unstripe(striped).map(f32::from_bits));
    let reversed = block.scatter(floats.map(f32::to_bits), from_fn(|nth| 511 - block.striped::<8>(nth) as u32));
    block.store(block.unstripe(reversed), words);
    block.store_striped(reversed, words);
}
