//! Sums, in the ways that people write them.

use tidegate_device::prelude::*;

use crate::THREADS;

fn my_element(x: &[u32]) -> u32 {
    x.get(thread::global_index()).copied().unwrap_or(0)
}

/// Each block's sum, by halving in shared memory. The twin has no barrier between the rounds.
#[kernel(instances(<false>, <true>))]
pub fn tree_sum<const BUG: bool>(x: &[u32], sums: &[Cell<u32>]) {
    let (partial, me) = (shared![u32; THREADS], thread::index_in_block());
    partial[me].set(my_element(x));
    thread::sync_threads();
    for half in (0..THREADS.ilog2()).rev().map(|power| 1 << power) {
        if me < half {
            partial[me].update(|sum| sum + partial[me + half].get());
        }
        if !BUG {
            thread::sync_threads();
        }
    }
    if me == 0 {
        sums[thread::block_idx_x() as usize].set(partial[0].get());
    }
}

/// Each block's sum, which one thread adds up. The twin's threads past the end return before the barrier.
#[kernel(instances(<false>, <true>))]
pub fn serial_sum<const BUG: bool>(x: &[u32], sums: &[Cell<u32>]) {
    if BUG && thread::global_index() >= x.len() {
        return;
    }
    let (elements, me) = (shared![u32; THREADS], thread::index_in_block());
    elements[me].set(my_element(x));
    thread::sync_threads();
    if me == 0 {
        sums[thread::block_idx_x() as usize].set(elements.iter().map(|element| element.get()).sum());
    }
}

/// Each warp's sum, by shuffles. The twin's lanes past the end return first.
#[kernel(instances(<false>, <true>))]
pub fn shuffle_sum<const BUG: bool>(x: &[u32], sums: &[Cell<u32>]) {
    if BUG && thread::global_index() >= x.len() {
        return;
    }
    let sum = [16, 8, 4, 2, 1].into_iter().fold(my_element(x), |sum, step| sum + Lanes::ALL.shuffle_down(sum, step));
    if lane_id() == 0 {
        sums[thread::global_index() / 32].set(sum);
    }
}

/// Each warp's sum, through shared memory. The twin trusts the lanes to run in step.
#[kernel(instances(<false>, <true>))]
pub fn lockstep_sum<const BUG: bool>(x: &[u32], sums: &[Cell<u32>]) {
    let (partial, lane) = (&shared![u32; THREADS / 32, 32][thread::index_in_block() / 32], lane_id() as usize);
    partial[lane].set(my_element(x));
    for half in [16, 8, 4, 2, 1] {
        if !BUG {
            Lanes::ALL.sync();
        }
        if lane < half {
            partial[lane].update(|sum| sum + partial[lane + half].get());
        }
    }
    if lane == 0 {
        sums[thread::global_index() / 32].set(partial[0].get());
    }
}

/// The total, in blocks of any size. The twin's mask names lanes that a partial warp lacks.
#[kernel(instances(<false>, <true>))]
pub fn partial_warp_sum<const BUG: bool>(x: &[u32], total: &[Cell<u32>]) {
    let sum = if BUG { Lanes::ALL } else { Lanes::present() }.sum(my_element(x));
    if lane_id() == 0 {
        total[0].atomic().fetch_add(sum, Ordering::Relaxed);
    }
}

/// The total, to which each block adds one element. The twin's additions are not atomic.
#[kernel(instances(<false>, <true>))]
pub fn atomic_sum<const BUG: bool>(x: &[u32], total: &[Cell<u32>]) {
    if BUG {
        total[0].update(|total| total + my_element(x));
    } else {
        total[0].atomic().fetch_add(my_element(x), Ordering::Relaxed);
    }
}

/// The total, which the last block to finish makes of every warp's sum. `out` is the total, a count of the finished
/// blocks, and room for those sums. The twin's count hands nothing over.
#[kernel(instances(<false>, <true>))]
pub fn last_block_sum<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (sum, sums) = (Lanes::ALL.sum(my_element(x)), &out[2..]);
    if lane_id() == 0 {
        sums[thread::global_index() / 32].set(sum);
    }
    thread::sync_threads();
    let order = if BUG { Ordering::Relaxed } else { Ordering::AcqRel };
    let is_last = thread::index_in_block() == 0 && out[1].atomic().fetch_add(1, order) == thread::grid_dim_x() - 1;
    if thread::sync_threads_or(is_last.into()) == 1 && thread::index_in_block() == 1 {
        out[0].set(sums.iter().map(|sum| sum.get()).sum());
    }
}

/// The total, under a spin lock. `out` is the total and the lock. The twin unlocks without releasing.
#[kernel(instances(<false>, <true>))]
pub fn locked_sum<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (sum, lock) = (Lanes::ALL.sum(my_element(x)), out[1].atomic());
    if lane_id() == 0 {
        crate::scans::spin_until(|| lock.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok());
        out[0].update(|total| total + sum);
        lock.store(0, if BUG { Ordering::Relaxed } else { Ordering::Release });
    }
}

/// The least element of each warp that has any. The twin also takes what it shuffles from lanes that have none.
#[kernel(instances(<false>, <true>))]
pub fn tail_min<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (i, lanes) = (thread::global_index(), Lanes::ALL.ballot(thread::global_index() < x.len()));
    let Some(&(mut least)) = x.get(i) else { return };
    for step in [16, 8, 4, 2, 1] {
        let other = lanes.shuffle_down(least, step);
        if BUG || lane_id() + step < lanes.count() {
            least = least.min(other);
        }
    }
    if lane_id() == 0 {
        out[i / 32].set(least);
    }
}

/// Four times the sum of each four elements' remainders by 8, on the tensor cores. In the twin, lanes that have no element give
/// their zeros to an `mma` of their own.
#[kernel(instances(<false>, <true>))]
pub fn edge_product<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let a = x.get(thread::global_index()).map(|&x| [f16::narrow((x % 8) as f32); 8]);
    let sums = match a {
        None if BUG => tidegate_device::mma([f16::ZERO; 8], [f16::ONE; 4], [0.0; 4]),
        _ => tidegate_device::mma(a.unwrap_or([f16::ZERO; 8]), [f16::ONE; 4], [0.0; 4]),
    };
    if lane_id().is_multiple_of(4) {
        out[thread::global_index() / 4].set(sums[0] as u32);
    }
}

/// The total, by halves. The twin does not stop at one element, which it cannot halve.
#[kernel(instances(<false>, <true>))]
pub fn recursive_sum<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    #[inline(never)]
    fn sum<const BUG: bool>(x: &[u32]) -> u32 {
        match core::hint::black_box(x) {
            [] => 0,
            [only] if !BUG => *only,
            _ => sum::<BUG>(&x[x.len() / 2..]) + sum::<BUG>(&x[..x.len() / 2]),
        }
    }
    if thread::first() {
        out[0].set(sum::<BUG>(x));
    }
}
