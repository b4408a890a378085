//! Atomics of 16 bits, and the updates that wrap or may refuse.

use tidegate_device::atomic::Number;
use tidegate_device::prelude::Ordering::{AcqRel, Acquire, Relaxed};
use tidegate_device::prelude::*;

/// How many operations `each_update` tries.
pub const UPDATES: usize = 10;

/// Each thread has a row of `out`, which starts as its first operand. It applies one operation to each element there, with its
/// second operand, and checks what that returns. The last two are sums in shared memory and on the stack.
#[kernel(max_threads = 64, instances(<u16>, <i16>, <f16>, <bf16>))]
pub fn each_update<T: Number>(x: &[[T; 2]], out: &[Atomic<T>]) {
    let (i, in_shared) = (thread::global_index(), shared![T; 64][thread::index_in_block()].atomic());
    let ([a, b], out) = (x[i], &out[i * UPDATES..][..UPDATES]);
    out.iter().for_each(|out| out.store(a, Relaxed));
    in_shared.store(a, Relaxed);
    let on_stack = Atomic::<T>::new(a);
    let found = [
        out[0].fetch_add(b, Relaxed),
        out[1].fetch_sub(b, AcqRel),
        out[2].fetch_min(b, Relaxed),
        out[3].fetch_max(b, Relaxed),
        out[4].swap(b, Relaxed),
        out[5].fetch_and(b, Relaxed),
        out[6].fetch_or(b, Relaxed),
        out[7].fetch_xor(b, Relaxed),
        in_shared.fetch_add(b, Relaxed),
        core::hint::black_box(&on_stack).fetch_add(b, Relaxed),
    ];
    assert!(found.iter().all(|found| bytemuck::bytes_of(found) == bytemuck::bytes_of(&a)));
    out[8].store(in_shared.load(Relaxed), Relaxed);
    out[9].store(on_stack.into_inner(), Relaxed);
}

/// Adds each element to one of the sums, in turn.
#[kernel(instances(<u16>, <i16>, <f16>, <bf16>))]
pub fn neighbouring_sums<T: Number>(x: &[T], sums: &[Atomic<T>]) {
    let i = thread::global_index();
    sums[i % sums.len()].fetch_add(x[i], Relaxed);
}

/// Each thread counts the first counter up and the second down, and keeps what they were.
#[kernel]
pub fn count_round(limit: u32, counters: &[Atomic<u32>], found: PerThread<[u32; 2]>) {
    *found.mine().unwrap().1 = [counters[0].fetch_inc(limit, Relaxed), counters[1].fetch_dec(limit, Relaxed)];
}

/// Each thread takes three from the stock if it can. It keeps what the stock was, and whether it could.
#[kernel]
pub fn take_three(stock: &Atomic<u32>, found: PerThread<[u32; 2]>) {
    *found.mine().unwrap().1 = match stock.fetch_update(AcqRel, Acquire, |left| left.checked_sub(3)) {
        Ok(left) => [left, 1],
        Err(left) => [left, 0],
    };
}
