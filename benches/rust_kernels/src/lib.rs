//! Six kernels in safe Rust. `../peers/kernels.cu` has the same algorithms in CUDA C.

#![forbid(unsafe_code)]

use tidegate_device::fast;
use tidegate_device::prelude::*;

/// The threads in a block of every kernel but the product.
pub const THREADS: usize = 256;
/// The side of a tile of the product, and of its blocks.
pub const TILE: usize = 32;

/// `c = a + b`, with a thread for each element.
#[kernel]
pub fn vector_add(a: &[f32], b: &[f32], c: PerThread<f32>) {
    if let Some((i, c)) = c.mine() {
        *c = a[i] + b[i];
    }
}

/// Adds all of `x` to `total`.
#[kernel(max_threads = THREADS)]
pub fn reduce(x: &[f32], total: &Atomic<f32>) {
    let (x, mut i, mut sum) = (x.as_wide(), thread::global_index(), 0.0);
    while let Some(four) = x.get(i) {
        let [a, b, c, d] = four.get();
        sum += (a + b) + (c + d);
        i += thread::global_count();
    }
    let sum = reduce_block(shared![f32; THREADS / 32], sum, |a, b| a + b);
    if thread::thread_idx_x() == 0 {
        total.fetch_add(sum, Ordering::Relaxed);
    }
}

/// `c = a b`, for square matrices whose side `n` is a multiple of the tile's.
#[kernel(max_threads = TILE * TILE, min_blocks = 2)]
pub fn tiled_product(a: &[f32], b: &[f32], c: &[Cell<f32>], n: usize) {
    let (tile_a, tile_b) = (shared![f32; TILE, TILE], shared![f32; TILE, TILE]);
    let (x, y) = (thread::thread_idx_x() as usize, thread::thread_idx_y() as usize);
    let (row, column) = (thread::block_idx_y() as usize * TILE + y, thread::block_idx_x() as usize * TILE + x);
    let mut sum = 0.0;
    for start in (0..n / TILE).map(|tile| tile * TILE) {
        let (from_a, from_b) = (a[row * n + start + x], b[(start + y) * n + column]);
        tile_a[y][x].set(from_a);
        tile_b[y][x].set(from_b);
        thread::sync_threads();
        for k in 0..TILE {
            sum += tile_a[y][k].get() * tile_b[k][x].get();
        }
        thread::sync_threads();
    }
    c[row * n + column].set(sum);
}

/// Adds to each of 256 `counts` how often that byte occurs.
#[kernel(max_threads = THREADS)]
pub fn histogram(bytes: &[u8], counts: &[Atomic<u32>]) {
    let (bins, me) = (shared![u32; 256], thread::thread_idx_x() as usize);
    bins[me].set(0);
    thread::sync_threads();
    let (bytes, mut i) = (bytes.as_wide(), thread::global_index());
    while let Some(sixteen) = bytes.get(i) {
        for &byte in &sixteen.get() {
            bins[byte as usize].atomic().fetch_add(1, Ordering::Relaxed);
        }
        i += thread::global_count();
    }
    thread::sync_threads();
    counts[me].fetch_add(bins[me].get(), Ordering::Relaxed);
}

/// The softmax of each row of `width`, with a block for each.
#[kernel(max_threads = THREADS)]
pub fn softmax(x: &[f32], y: &[Cell<f32>], width: usize) {
    let (row, me) = (thread::block_idx_x() as usize, thread::thread_idx_x() as usize);
    let (x, y) = (x[row * width..][..width].as_wide(), y[row * width..][..width].as_wide());
    let (mut most, mut sum) = (f32::NEG_INFINITY, 0.0);
    for_each_step(me, THREADS, x.len(), |i| most = x[i].get().into_iter().fold(most, f32::max));
    let most = reduce_block(shared![f32; THREADS / 32], most, f32::max);
    for_each_step(me, THREADS, x.len(), |i| sum = x[i].get().into_iter().fold(sum, |sum, x| sum + fast::exp(x - most)));
    let scale = 1.0 / reduce_block(shared![f32; THREADS / 32], sum, |a, b| a + b);
    for_each_step(me, THREADS, x.len(), |i| y[i].set(Wide::new(x[i].get().map(|x| fast::exp(x - most) * scale))));
}

/// From a loop of this form, the compiler drops the checks on `i`, and so can unroll it.
#[inline(always)]
fn for_each_step(mut i: usize, step: usize, end: usize, mut visit: impl FnMut(usize)) {
    while i < end {
        visit(i);
        i += step;
    }
}

/// `y = matrix x`, with a warp for each row.
#[kernel(max_threads = THREADS, min_blocks = 4)]
pub fn matrix_vector(matrix: &[bf16], x: &[bf16], y: &[Cell<f32>]) {
    let (row, lane) = (thread::global_index() / 32, thread::thread_idx_x() as usize % 32);
    let (weights, x) = (matrix[row * x.len()..][..x.len()].as_wide(), x.as_wide());
    let mut sum = 0.0;
    for_each_step(lane, 32, x.len(), |i| {
        let (weights, x) = (weights[i].get(), x[i].get());
        for k in 0..8 {
            sum += weights[k].widen() * x[k].widen();
        }
    });
    let sum = Lanes::ALL.sum(sum);
    if lane == 0 {
        y[row].set(sum);
    }
}

/// Gives every thread of the block the combination of all their values.
#[inline(always)]
fn reduce_block(partial: &[Cell<f32>; THREADS / 32], value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let value = Lanes::ALL.reduce(value, &combine);
    if lane_id() == 0 {
        partial[thread::thread_idx_x() as usize / 32].set(value);
    }
    thread::sync_threads();
    partial[1..].iter().fold(partial[0].get(), |all, one| combine(all, one.get()))
}
