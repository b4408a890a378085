//! Indices, barriers, warps and atomics.

use tidegate_device::atomic::{BlockScope, Number, Scope, SystemScope, fence};
use tidegate_device::prelude::*;

/// Each thread's position in the launch along each axis, its two other numbers, and its lane.
#[kernel]
pub fn positions(out: PerThread<[u32; 6]>) {
    let [x, y, z] = thread::index_3d().to_array();
    *out.mine().unwrap().1 = [x, y, z, thread::index(), thread::index_in_block() as u32, lane_id()];
}

/// How many of the block's elements are odd, whether all are, and whether any is.
#[kernel]
pub fn count_at_barriers(x: &[u32], out: PerThread<[u32; 3]>) {
    let (i, out) = out.mine().unwrap();
    *out =
        [thread::sync_threads_count(x[i] % 2), thread::sync_threads_and(x[i] % 2), thread::sync_threads_or(x[i] % 2)];
}

/// The result of each operation of a whole warp.
#[kernel]
pub fn whole_warp(x: &[u64], out: PerThread<[u64; 11]>) {
    let ((i, out), warp) = (out.mine().unwrap(), Lanes::ALL);
    *out = [
        warp.shuffle(x[i], 5),
        warp.shuffle_up(x[i], 3),
        warp.shuffle_down(x[i], 3),
        warp.shuffle_xor(x[i] as u8, 9).into(),
        warp.ballot(x[i] % 2 == 1).mask().into(),
        warp.any(x[i].is_multiple_of(29)).into(),
        warp.all(!x[i].is_multiple_of(29)).into(),
        warp.matching(x[i] % 3).mask().into(),
        warp.sum(x[i]),
        warp.min(x[i]),
        warp.max(x[i]),
    ];
}

/// The sum of the elements of this warp that leave the same remainder by 3. The groups reduce side by side.
#[kernel]
pub fn split_warp(x: &[u64], out: PerThread<u64>) {
    let (i, out) = out.mine().unwrap();
    *out = Lanes::present().matching(x[i] % 3).sum(x[i]);
}

/// Applies each thread's element to `out`: added in three scopes, subtracted, the least, the greatest, and added by
/// comparing and exchanging. It takes one block.
#[kernel(instances(<u32>, <i32>, <u64>, <i64>, <f32>, <f64>))]
pub fn arithmetic<T: Number + core::ops::Add<Output = T>>(x: &[T], out: &[Atomic<T>]) {
    let (x, in_shared, on_stack) = (x[thread::global_index()], shared![T], Atomic::<T>::new(T::zeroed()));
    on_stack.fetch_add(x, Ordering::Relaxed);
    out[0].fetch_add(core::hint::black_box(&on_stack).load(Ordering::SeqCst), Ordering::SeqCst);
    out[1].scoped::<BlockScope>().fetch_add(x, Ordering::Release);
    out[2].scoped::<SystemScope>().fetch_add(x, Ordering::Acquire);
    out[3].fetch_sub(x, Ordering::AcqRel);
    out[4].fetch_min(x, Ordering::Relaxed);
    out[5].fetch_max(x, Ordering::Relaxed);
    let mut old = T::zeroed();
    while let Err(found) = out[6].compare_exchange(old, old + x, Ordering::Relaxed, Ordering::Relaxed) {
        old = found;
    }

    if thread::first() {
        in_shared.atomic().store(T::zeroed(), Ordering::Relaxed);
    }
    thread::sync_threads();
    in_shared.atomic().fetch_add(x, Ordering::Relaxed);
    thread::sync_threads();
    out[7].swap(in_shared.get(), Ordering::Relaxed);
}

/// Adds `x[1]` to `x[0]` atomically: in `out`, on the stack, and in shared memory. It takes one thread.
#[kernel(instances(<f32>, <f64>))]
pub fn add_in_each_memory<T: Number>(x: &[T], out: &[Atomic<T>]) {
    let (on_stack, in_shared) = (Atomic::<T>::new(x[0]), shared![T]);
    out[0].store(x[0], Ordering::Relaxed);
    in_shared.set(x[0]);
    out[0].fetch_add(x[1], Ordering::Relaxed);
    on_stack.fetch_add(x[1], Ordering::Relaxed);
    in_shared.atomic().fetch_add(x[1], Ordering::Relaxed);
    out[1].store(on_stack.load(Ordering::Relaxed), Ordering::Relaxed);
    out[2].store(in_shared.get(), Ordering::Relaxed);
}

/// ANDs, ORs and XORs each thread's element into `out`.
#[kernel]
pub fn bitwise(x: &[u64], out: &[Atomic<u64>]) {
    let x = x[thread::global_index()];
    out[0].fetch_and(x, Ordering::Relaxed);
    out[1].fetch_or(x, Ordering::Relaxed);
    out[2].fetch_xor(x, Ordering::Relaxed);
}

/// Each block adds one to what the block before wrote, in `out[2 * block]`, and sets the flag beside that. The data is
/// handed over by fences, in the block's scope if `is_narrow`, which is too narrow.
#[kernel]
pub fn relay(out: &[Cell<u32>], is_narrow: bool) {
    let (block, scope) = (thread::block_idx_x() as usize, if is_narrow { Scope::Block } else { Scope::Device });
    if thread::index_in_block() == 0 {
        let start = tidegate_device::misc::global_timer();
        while block > 0 && out[2 * block - 1].atomic().load(Ordering::Relaxed) == 0 {
            assert!(tidegate_device::misc::global_timer() - start < 5_000_000_000);
            thread::nanosleep(100);
        }
        fence(Ordering::Acquire, scope);
        out[2 * block].set(if block > 0 { out[2 * block - 2].get() + 1 } else { 1 });
    }
    thread::sync_threads();
    if thread::index_in_block() == 1 {
        fence(Ordering::Release, scope);
        out[2 * block + 1].atomic().store(1, Ordering::Relaxed);
    }
}

/// Waits at `rounds` barriers.
#[kernel]
pub fn barriers(rounds: u32) {
    (0..rounds).for_each(|_| thread::sync_threads());
}

/// Shuffles `rounds` times.
#[kernel]
pub fn shuffles(rounds: u32) {
    core::hint::black_box((0..rounds).fold(lane_id(), |value, _| Lanes::ALL.shuffle_xor(value, 1)));
}
