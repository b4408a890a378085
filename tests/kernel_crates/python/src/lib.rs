//! A kernel for each kind of parameter and of bug that Python meets. The tutorial's come along, as any dependency's do.

#![expect(missing_docs, reason = "each is what its name says")]

use tidegate_device::prelude::*;
pub use tutorial_kernels;

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Line {
    slope: f32,
    offset: i32,
}

#[kernel]
pub fn answer(out: &Cell<u32>) {
    out.set(if cfg!(feature = "other") { 7 } else { 42 });
}

/// Copies each value's bits.
#[kernel]
pub fn values(a: i8, b: usize, c: f16, d: f64, e: bool, f: [u16; 3], g: Line, out: &[Cell<i64>]) {
    let all = [a as i64, b as i64, c.to_bits().into(), d.to_bits() as i64, e.into(), f[2].into(), g.offset.into()];
    out.iter().zip(all).for_each(|(out, value)| out.set(value));
}

#[kernel]
pub fn on_lines(x: f32, lines: &[Line], out: PerThread<f32>) {
    out.for_each(|(i, out)| *out = lines[i].slope * x + lines[i].offset as f32);
}

#[kernel]
pub fn sum_fours(fours: &[Wide<f32>], sums: PerThread<f32>) {
    sums.for_each(|(i, sum)| *sum = fours[i].get().iter().sum());
}

#[kernel]
pub fn count_flags(flags: &[u8], count: &Atomic<i32>) {
    count.fetch_add(flags.get(thread::index() as usize).map_or(0, |&flag| flag.into()), Ordering::Relaxed);
}

#[kernel(instances(<f32, 1>, <i64, 1>, <i64, 2>, <bf16, 1>))]
pub fn add<T: Pod + core::ops::Add<Output = T>, const TIMES: usize>(x: &[T], y: &[T], out: PerThread<T>) {
    out.for_each(|(i, out)| *out = (0..TIMES).fold(x[i], |sum, _| sum + y[i]));
}

/// Each block writes its position and its size.
#[kernel]
pub fn shape(out: &[Cell<[u32; 2]>]) {
    let block = thread::block_idx_x()
        + thread::grid_dim_x() * (thread::block_idx_y() + thread::grid_dim_y() * thread::block_idx_z());
    if thread::index_in_block() == 0 {
        out[block as usize].set([thread::block_idx_z(), thread::block_dim_x() * thread::block_dim_y()]);
    }
}

/// Each block's first thread writes its place in the order that they ran.
#[kernel]
pub fn arrive(next: &Atomic<i32>, places: PerThread<i32>) {
    places.for_each(|(_, place)| *place = next.fetch_add(1, Ordering::Relaxed));
}

/// Each block reads what the next has written.
#[kernel]
pub fn pass_around(numbers: &[Cell<i32>]) {
    let me = thread::block_idx_x() as usize;
    numbers[me].set(me as i32);
    thread::sync_grid();
    let next = numbers[(me + 1) % numbers.len()].get();
    thread::sync_grid();
    numbers[me].set(next);
}

/// Spins for so many cycles, and then copies.
#[kernel]
pub fn copy_late(cycles: u64, from: &[f32], to: PerThread<f32>) {
    let start = tidegate_device::misc::clock();
    while tidegate_device::misc::clock() - start < cycles {}
    to.for_each(|(i, to)| *to = from[i]);
}

#[kernel]
pub fn positive(x: &[f32]) {
    assert!(x[thread::index() as usize] > 0.0, "it is not positive"); // The tests look for this line.
}

#[kernel]
pub fn from_absent_lane(out: PerThread<u32>) {
    out.for_each(|(_, out)| *out = Lanes::present().shuffle(1, 31));
}

/// # Safety
/// `to` must have more than `index` elements.
#[kernel]
pub unsafe fn poke(to: *mut i32, index: usize) {
    // SAFETY: the contract is the same.
    unsafe { to.add(index).write(1) }
}

#[kernel]
pub fn first_page(cache: ReadPaged<f32>, out: &Cell<f32>) {
    out.set(cache.page(0)[0]);
}

#[kernel]
pub fn idle(_count: u32) {}
