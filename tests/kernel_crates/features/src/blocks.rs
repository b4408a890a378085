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

/// Loads a tile and stores it with each thread's items reversed. Then it loads that, and writes each thread's items plainly to `seen`.
#[kernel(max_threads = 64, instances(<u8, 1>, <u32, 4>, <u64, 5>))]
pub fn reverse_items<T: Pod, const N: usize>(fill: T, from: &[T], to: &[Cell<T>], seen: &[Cell<T>]) {
    let block = Block::<64>::along_x();
    let items: [T; N] = block.load(from, fill);
    block.store::<T, N>(from_fn(|nth| items[N - 1 - nth]), to);
    thread::sync_threads();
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

/// Gives each of a tile's digits its place, by its low byte and by its high one.
#[kernel(max_threads = 256, unroll)]
pub fn block_ranks(digits: &[u16], by_low: &[Cell<u32>], by_high: &[Cell<u32>]) {
    let block = Block::<256>::get();
    let digits = block.load_striped::<u16, 2>(digits, 0).map(u32::from);
    block.store_striped(block.rank(digits).places, by_low);
    block.store_striped(block.rank(digits.map(|digit| digit >> 8)).places, by_high);
}
