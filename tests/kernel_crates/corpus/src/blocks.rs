//! Kernels whose blocks work together. Three of the twins break no rule of the memory model, and only give a wrong result.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use tidegate_device::prelude::*;

use crate::THREADS;
use crate::scans::spin_until;

fn block() -> usize {
    thread::block_idx_x() as usize
}

/// Gives the block's first thread the sum of its elements.
fn block_sum(x: &[u32]) -> Option<u32> {
    let (of_warps, sum) = (shared![u32; THREADS / 32], Lanes::ALL.sum(x[thread::global_index()]));
    if lane_id() == 0 {
        of_warps[thread::index_in_block() / 32].set(sum);
    }
    thread::sync_threads();
    (thread::index_in_block() == 0).then(|| of_warps.iter().map(|sum| sum.get()).sum())
}

/// `out` is the total, a running total, and a count. The last block to finish copies one total to the other. The twin takes the
/// block with the highest number for that.
#[kernel(instances(<false>, <true>))]
pub fn ticket_sum<const BUG: bool>(x: &[u32], out: &[Atomic<u32>]) {
    let Some(sum) = block_sum(x) else { return };
    out[1].fetch_add(sum, Relaxed);
    let ticket = out[2].fetch_add(1, AcqRel);
    if if BUG { thread::block_idx_x() } else { ticket } == thread::grid_dim_x() - 1 {
        out[0].store(out[1].load(Relaxed), Relaxed);
    }
}

/// The flags of a block's word in [`look_back()`]: it has the block's own sum, or that of all the blocks up to it.
pub const AGGREGATE: u32 = 1 << 30;
/// See [`AGGREGATE`].
pub const PREFIX: u32 = 2 << 30;

/// The running total of the blocks, by a decoupled look-back. The twin stops at the first sum that it finds.
#[kernel(instances(<false>, <true>))]
pub fn look_back<const BUG: bool>(x: &[u32], out: &[Atomic<u32>]) {
    let Some(mut sum) = block_sum(x) else { return };
    out[block()].store(AGGREGATE | sum, Release);
    for earlier in out[..block()].iter().rev() {
        spin_until(|| earlier.load(Relaxed) != 0);
        let word = earlier.load(Acquire);
        sum += word % AGGREGATE;
        if BUG || word >= PREFIX {
            break;
        }
    }
    out[block()].store(PREFIX | sum, Release);
}

/// The greatest element. The twin loads it, and then stores a greater one.
#[kernel(instances(<false>, <true>))]
pub fn atomic_max<const BUG: bool>(x: &[u32], out: &[Atomic<u32>]) {
    let mine = x[thread::global_index()];
    if !BUG {
        out[0].fetch_max(mine, Relaxed);
    } else if out[0].load(Relaxed) < mine {
        out[0].store(mine, Relaxed);
    }
}

/// `out` is the total, a count, and each block's first element, which the last block to finish adds up. In the twin, one thread
/// writes and fences, and another counts.
#[kernel(instances(<false>, <true>))]
pub fn fenced_sum<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (me, firsts) = (thread::index_in_block(), &out[2..]);
    if me == 0 {
        firsts[block()].set(x[thread::global_index()]);
        BUG.then(thread::device_fence);
    }
    thread::sync_threads();
    if me == 1 && out[1].atomic().fetch_add(1, if BUG { Acquire } else { AcqRel }) == thread::grid_dim_x() - 1 {
        out[0].set(firsts.iter().map(|first| first.get()).sum());
    }
}

/// Adds up the blocks' first elements, for which the last block waits until all have added theirs. `out` is the total, a running
/// total, and a count. In the twin every block waits, so all must be resident at once.
#[kernel(instances(<false>, <true>))]
pub fn grid_barrier<const BUG: bool>(x: &[u32], out: &[Atomic<u32>]) {
    if thread::index_in_block() == 0 {
        out[1].fetch_add(x[thread::global_index()], Relaxed);
        out[2].fetch_add(1, Release);
        if BUG || thread::block_idx_x() == thread::grid_dim_x() - 1 {
            spin_until(|| out[2].load(Acquire) == thread::grid_dim_x());
            out[0].store(out[1].load(Relaxed), Relaxed);
        }
    }
}
