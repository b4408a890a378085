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
pub fn slow_step(nanos: u64, step: usize, factors: &[u32], x: Late<&Cell<u32>>, times: Late<&[Cell<[u64; 2]>]>) {
    overlap::let_next_begin();
    let (began, factor) = (misc::global_timer(), factors[step]);
    let waited = overlap::wait_for_earlier();
    let (x, times) = (x.open(waited), times.open(waited));
    let old = x.get();
    dawdle(nanos);
    x.set(old.wrapping_mul(factor) ^ 1);
    times[step].set([began, misc::global_timer()]);
}

fn dawdle(nanos: u64) {
    let start = misc::global_timer();
    while misc::global_timer() - start < nanos {}
}

/// Reads `from` as early as it may, and is slow to write one more than its square.
#[kernel]
pub fn slow_square(nanos: u64, from: &u32, to: Late<PerThread<u32>>) {
    overlap::let_next_begin();
    let early = core::hint::black_box(*from);
    let to = to.open(overlap::wait_for_earlier());
    dawdle(nanos);
    to.for_each(|(_, to)| *to = early.wrapping_mul(early).wrapping_add(1));
}

/// Notes how many launches came before, by a static that it reads early and is slow to raise.
#[kernel]
pub fn count_in_static(step: usize, counts: Late<&[Cell<u32>]>) {
    static LAUNCHES: Atomic<u32> = Atomic::new(0);
    overlap::let_next_begin();
    let earlier = LAUNCHES.load(Ordering::Relaxed);
    counts.open(overlap::wait_for_earlier())[step].set(earlier);
    dawdle(300_000);
    LAUNCHES.store(earlier + 1, Ordering::Relaxed);
}
