//! Histograms, a softmax, a paged cache, and kernels whose accesses the simulator cannot see.

use tidegate_device::atomic::BlockScope;
use tidegate_device::prelude::*;

use crate::THREADS;

/// The bins of the histograms.
pub const BINS: usize = 16;

/// Counts in shared memory, and adds those up. The twin takes shared memory to start as zeros.
#[kernel(instances(<false>, <true>))]
pub fn shared_histogram<const BUG: bool>(x: &[u32], counts: &[Cell<u32>]) {
    let (bins, me) = (shared![u32; BINS], thread::index_in_block());
    if me < BINS && !BUG {
        bins[me].set(0);
    }
    thread::sync_threads();
    bins[x[thread::global_index()] as usize % BINS].atomic().fetch_add(1, Ordering::Relaxed);
    thread::sync_threads();
    if me < BINS {
        counts[me].atomic().fetch_add(bins[me].get(), Ordering::Relaxed);
    }
}

/// Counts in device memory, once for each group of lanes that share a bin. The twin's atomics span only a block.
#[kernel(instances(<false>, <true>))]
pub fn global_histogram<const BUG: bool>(x: &[u32], counts: &[Cell<u32>]) {
    let bin = x[thread::global_index()] as usize % BINS;
    let (peers, count) = (Lanes::ALL.matching(bin as u64), counts[bin].atomic());
    if lane_id() == peers.mask().trailing_zeros() {
        if BUG {
            count.scoped::<BlockScope>().fetch_add(peers.count(), Ordering::Relaxed);
        } else {
            count.fetch_add(peers.count(), Ordering::Relaxed);
        }
    }
}

/// The softmax of each block's elements. The twin reuses the first reduction's memory too soon.
#[kernel(instances(<false>, <true>))]
pub fn softmax<const BUG: bool>(x: &[f32], out: &[Cell<f32>]) {
    let reduce = |value: f32, combine: fn(f32, f32) -> f32| {
        let (partial, value) = (shared![f32; THREADS / 32], Lanes::ALL.reduce(value, combine));
        if lane_id() == 0 {
            partial[thread::index_in_block() / 32].set(value);
        }
        thread::sync_threads();
        partial[1..].iter().fold(partial[0].get(), |all, one| combine(all, one.get()))
    };
    let i = thread::global_index();
    let weight = (x[i] - reduce(x[i], f32::max)).exp();
    if !BUG {
        thread::sync_threads();
    }
    out[i].set(weight / reduce(weight, |a, b| a + b));
}

/// Reverses each block's elements through dynamic shared memory. The twin is off by one.
#[kernel(instances(<false>, <true>))]
pub fn reverse<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (elements, me) = (tidegate_device::shared::dynamic::<u32>(), thread::index_in_block());
    elements[me].set(x[thread::global_index()]);
    thread::sync_threads();
    out[thread::global_index()].set(elements[elements.len() - me - usize::from(!BUG)].get());
}

/// Sums the pages that `table` names. The twin takes each one's place in the table for its number.
#[kernel(instances(<false>, <true>))]
pub fn sum_pages<const BUG: bool>(cache: Paged<u32>, table: &[u32], out: PerThread<u32>) {
    for (i, out) in out {
        *out = (0..table.len()).map(|entry| cache.page(if BUG { entry } else { table[entry] as usize })[i].get()).sum();
    }
}

/// The sum of each four elements. The twin adds to an output that nothing has written.
#[kernel(instances(<false>, <true>))]
pub fn row_sums<const BUG: bool>(x: &[u32], sums: PerThread<u32>) {
    for (row, sum) in sums {
        *sum = x[4 * row..][..4].iter().sum::<u32>().wrapping_add(if BUG { *sum } else { 0 });
    }
}

/// The sum of the first `used` of each four elements, where the rest is padding. The twin takes in the padding.
#[kernel(instances(<false>, <true>))]
pub fn padded_sums<const BUG: bool>(x: &[u32], used: usize, sums: PerThread<u32>) {
    for (row, sum) in sums {
        *sum = x[4 * row..][..if BUG { 4 } else { used }].iter().fold(0, |sum, &x| sum.wrapping_add(x));
    }
}

/// Doubles each element, through a raw pointer. The twin writes one past the end.
///
/// # Safety
/// `out` must be as long as `x`.
#[kernel(instances(<false>, <true>))]
pub unsafe fn raw_double<const BUG: bool>(x: &[u32], out: *mut u32) {
    let i = thread::global_index();
    if i < x.len() + usize::from(BUG) {
        // SAFETY: the index is in bounds, but in the twin, and no other thread has it.
        unsafe { out.add(i).write(2 * x[i % x.len()]) };
    }
}
