//! Running sums, and what is built on them. Each takes whole blocks of elements.

use tidegate_device::misc::global_timer;
use tidegate_device::prelude::*;

use crate::THREADS;

/// Waits for `done`. On a GPU it gives up after five seconds, and the simulator has a limit of its own.
pub(crate) fn spin_until(done: impl Fn() -> bool) {
    let start = global_timer();
    while !done() {
        assert!(!cfg!(target_arch = "nvptx64") || global_timer() - start < 5_000_000_000);
    }
}

/// Each block's inclusive scan, by Hillis and Steele's doubling. The twin overwrites what others have yet to read.
#[kernel(instances(<false>, <true>))]
pub fn doubling_scan<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (sums, me) = (shared![u32; THREADS], thread::index_in_block());
    sums[me].set(x[thread::global_index()]);
    for step in (0..THREADS.ilog2()).map(|power| 1 << power) {
        thread::sync_threads();
        let earlier = me.checked_sub(step).map_or(0, |earlier| sums[earlier].get());
        if !BUG {
            thread::sync_threads();
        }
        sums[me].update(|sum| sum + earlier);
    }
    out[thread::global_index()].set(sums[me].get());
}

/// Each block's inclusive scan, up a tree and down again. The twin has a barrier inside a branch.
#[kernel(instances(<false>, <true>))]
pub fn tree_scan<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (sums, me) = (shared![u32; THREADS], thread::index_in_block());
    sums[me].set(x[thread::global_index()]);
    let steps = (0..THREADS.ilog2()).map(|power| 1 << power);
    for (step, offset) in steps.clone().map(|step| (step, 0)).chain(steps.rev().map(|step| (step, step))) {
        let place = 2 * step * (me + 1) - 1 + offset;
        if !BUG || place < THREADS {
            thread::sync_threads();
        }
        if place < THREADS {
            sums[place].update(|sum| sum + sums[place - step].get());
        }
    }
    thread::sync_threads();
    out[thread::global_index()].set(sums[me].get());
}

#[inline(always)]
fn scan_warp<const BUG: bool>(mut sum: u32) -> u32 {
    for step in [1, 2, 4, 8, 16] {
        let has_earlier = lane_id() >= step;
        let earlier = if !BUG || has_earlier { Lanes::ALL.shuffle_up(sum, step) } else { 0 };
        sum += if has_earlier { earlier } else { 0 };
    }
    sum
}

/// Each warp's inclusive scan. The twin shuffles only in the lanes that need the result.
#[kernel(instances(<false>, <true>))]
pub fn warp_scan<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    out[thread::global_index()].set(scan_warp::<BUG>(x[thread::global_index()]));
}

/// The whole inclusive scan in one pass, in which each warp waits for the one before. `out` is the scan, and then a
/// flag for each warp. The twin waits for its own.
#[kernel(instances(<false>, <true>))]
pub fn chained_scan<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (i, (out, is_done)) = (thread::global_index(), out.split_at(x.len()));
    let (warp, sum) = (i / 32, scan_warp::<false>(x[i]));
    let mut carry = 0;
    if warp > 0 && lane_id() == 0 {
        spin_until(|| is_done[if BUG { warp } else { warp - 1 }].atomic().load(Ordering::Acquire) == 1);
        carry = out[i - 1].get();
    }
    out[i].set(sum + Lanes::ALL.shuffle(carry, 0));
    Lanes::ALL.sync();
    if lane_id() == 0 {
        is_done[warp].atomic().store(1, Ordering::Release);
    }
}

/// Moves each warp's odd elements to the front of its part of `out`. The twin ranks a lane among the even ones.
#[kernel(instances(<false>, <true>))]
pub fn compact<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (i, lower) = (thread::global_index(), Lanes::from_mask((1 << lane_id()) - 1));
    let odd = Lanes::ALL.ballot(x[i] % 2 == 1);
    if x[i] % 2 == 1 {
        let rank = (if BUG { !odd } else { odd } & lower).count();
        out[i / 32 * 32 + rank as usize].set(x[i]);
    }
}

/// Sorts each block's elements. The twin has a barrier only between the stages, not between their steps.
#[kernel(instances(<false>, <true>))]
pub fn bitonic_sort<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (keys, me) = (shared![u32; THREADS], thread::index_in_block());
    keys[me].set(x[thread::global_index()]);
    for stage in 1..=THREADS.ilog2() {
        for step in (0..stage).rev() {
            if !BUG || step == stage - 1 {
                thread::sync_threads();
            }
            let other = me ^ 1 << step;
            if me < other && (keys[me].get() > keys[other].get()) == (me >> stage & 1 == 0) {
                let mine = keys[me].get();
                keys[me].set(keys[other].get());
                keys[other].set(mine);
            }
        }
    }
    thread::sync_threads();
    out[thread::global_index()].set(keys[me].get());
}
