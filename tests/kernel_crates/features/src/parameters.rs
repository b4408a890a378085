//! Every kind of parameter, generic kernels, panics, printing and the heap.

use core::ops::Mul;

use tidegate_device::prelude::*;

/// `y = a x + y`.
#[kernel]
pub fn saxpy(a: f32, x: &[f32], y: PerThread<f32>) {
    for (i, y) in y {
        *y += a * x[i];
    }
}

/// `y = y + 1`.
#[kernel]
pub fn add_one(y: PerThread<u32>) {
    y.into_iter().for_each(|(_, y)| *y += 1);
}

/// Sets each element of `firsts` to the first of its page.
#[kernel]
pub fn first_of_each(cache: ReadPaged<u32>, numbers: &[u32], firsts: PerThread<u32>) {
    firsts.into_iter().for_each(|(i, first)| *first = cache.page(numbers[i] as usize)[0]);
}

/// Adds one to the first element of each of these pages.
#[kernel]
pub fn bump_each(cache: Paged<u32>, numbers: &[u32]) {
    if let Some(&number) = numbers.get(thread::global_index()) {
        cache.page_mut(number as usize)[0].update(|first| first + 1);
    }
}

/// Sets each element to 1,000 times the index that its chunk begins at, plus that chunk's length.
#[kernel]
pub fn label_chunks(out: PerThreadChunks<u32, 3>) {
    for (first, chunk) in out {
        chunk.fill((1000 * first + chunk.len()) as u32);
    }
}

/// A struct that is passed by value.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pair(pub u32, pub f32);

type Alias<'a> = &'a [u16];

/// Writes each of its other arguments.
#[kernel]
pub fn echo<'a>(
    byte: u8,
    flag: bool,
    (): (),
    Pair(whole, fraction): Pair,
    short: i16,
    huge: u128,
    array: [u8; 3],
    one: &'a u64,
    alias: Alias<'a>,
    seen: &[ReadCell<u32>],
    out: &[Cell<u64>],
    count: &Cell<u32>,
) {
    let plain =
        [byte.into(), flag.into(), whole.into(), fraction as u64, short as u64, (huge >> 64) as u64, array[2].into()];
    let all = plain.into_iter().chain([*one, alias.len() as u64, alias[1].into(), seen[1].get().into()]);
    count.set(out.iter().zip(all).map(|(out, value)| out.set(value)).count() as u32);
}

/// Multiplies by `factor`, and reverses each `N` elements.
#[kernel(max_threads = N, min_blocks = 2, instances(<f32, 64>, <u64, 32>))]
pub fn scale_reversed<T, const N: usize>(factor: T, numbers: PerThread<T>)
where
    T: Pod + Mul<Output = T>,
{
    let (tile, me, (_, number)) = (shared![T; N], thread::index_in_block(), numbers.mine().unwrap());
    tile[me].set(*number * factor);
    thread::sync_threads();
    *number = tile[N - 1 - me].get();
}

/// Sets page `to` to the sum of the pages in `table`.
#[kernel]
pub fn sum_pages(cache: Paged<f32>, table: &[u32], to: usize) {
    let i = thread::global_index();
    if i < cache.page_len() {
        cache.page_mut(to)[i].set(table.iter().map(|&page| cache.page(page as usize)[i].get()).sum());
    }
}

/// The line at which `reject` panics.
pub const PANIC_LINE: u32 = line!() + 4;

#[inline(never)]
fn reject(value: u32) -> u32 {
    assert!(value != 13, "{value} is unlucky");
    value + 1
}

/// Panics, in a function that is not inlined, where it finds 13.
#[kernel]
pub fn unlucky(x: &[u32], out: PerThread<u32>) {
    out.for_each(|(i, out)| *out = reject(x[i]));
}

/// The same under another name.
#[kernel]
pub fn unlucky_too(x: &[u32], out: PerThread<u32>) {
    out.for_each(|(i, out)| *out = 2 * reject(x[i]));
}

/// Prints a short line and a long one.
#[kernel]
pub fn greet(number: f32) {
    if thread::global_index() == 3 {
        println!("thread {} says 100% of {number:.2}", thread::thread_idx());
        println!("{:->300}", "end");
    }
}

/// Uses the heap, with an alignment that `malloc` lacks, and compares bytes.
#[kernel]
pub fn use_heap(digits: &[u8], out: PerThread<u32>) {
    #[repr(align(256))]
    struct Aligned(usize);
    for (i, out) in out {
        let boxed = core::hint::black_box(Box::new(Aligned(i)));
        let is_aligned = (&raw const *boxed).addr().is_multiple_of(256);
        *out = u32::from(format!("{}", boxed.0).as_bytes() == digits) + 2 * u32::from(is_aligned);
    }
}
