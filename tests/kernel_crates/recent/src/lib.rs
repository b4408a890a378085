//! Kernels whose code differs between older cards and recent ones. They are built for each, and a recent card runs both.

#![forbid(unsafe_code)]

use core::array::from_fn;

use tidegate_device::prelude::*;
use tidegate_device::{misc, mma, overlap};

/// Each warp adds to its own `c` the products of its `steps` pairs of `a` and `b`. All are stored row by row.
#[kernel(instances(<f16>, <bf16>))]
pub fn products<T: Half>(steps: usize, a: &[T], b: &[T], c: &[Cell<f32>]) {
    let (warp, lane) = (thread::global_index() / 32, lane_id() as usize);
    let (g, t) = (lane / 4, lane % 4 * 2);
    let mine: [_; 4] = from_fn(|i| &c[warp * 128 + (g + i / 2 * 8) * 8 + t + i % 2]);
    let mut sums = mine.map(|sum| sum.get());
    for step in warp * steps..(warp + 1) * steps {
        let a = from_fn(|i| a[step * 256 + (g + i / 2 % 2 * 8) * 16 + t + i / 4 * 8 + i % 2]);
        sums = mma(a, from_fn(|i| b[step * 128 + (t + i / 2 * 8 + i % 2) * 8 + g]), sums);
    }
    (0..4).for_each(|i| mine[i].set(sums[i]));
}

/// Dawdles for `nanos` between reading `x` and writing it, and notes when it began and when it ended.
#[kernel]
pub fn slow_step(nanos: u64, step: usize, factors: &[u32], x: &Cell<u32>, times: &[Cell<[u64; 2]>]) {
    overlap::let_next_begin();
    let (began, factor) = (misc::global_timer(), factors[step]);
    overlap::wait_for_earlier();
    let (old, start) = (x.get(), misc::global_timer());
    while misc::global_timer() - start < nanos {}
    x.set(old.wrapping_mul(factor) ^ 1);
    times[step].set([began, misc::global_timer()]);
}
