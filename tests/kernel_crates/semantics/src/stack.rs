//! Kernels that lean on the stack. Each gives for its thread what the function of the same name in `plain` does.

use core::hint::black_box;

use tidegate_device::prelude::*;

fn numbers<const N: usize>(seed: u64) -> [u32; N] {
    let (mut all, mut state) = ([0; N], seed);
    for number in &mut all {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        *number = (state >> 33) as u32;
    }
    all
}

fn digest(all: &[u32]) -> u64 {
    all.iter().fold(0, |sum: u64, &x| sum.wrapping_mul(31).wrapping_add(x.into()))
}

fn changed<const N: usize>(n: u32, seed: u64, change: impl FnOnce(&mut [u32])) -> u64 {
    let mut all = numbers::<N>(seed);
    change(&mut all[..n as usize]);
    digest(&all)
}

/// Each level has 128 bytes of its own.
#[inline(never)]
fn descend(depth: u32, seed: u64) -> u64 {
    let mine = numbers::<32>(seed);
    let below = if depth == 0 { seed } else { descend(depth - 1, seed ^ u64::from(mine[seed as usize % 32])) };
    below.rotate_left(5) ^ u64::from(mine[below as usize % 32])
}

fn through_pointer(depth: u32, seed: u64) -> u64 {
    assert_ne!(seed, u64::MAX);
    let next = black_box(through_pointer as fn(u32, u64) -> u64);
    if depth == 0 { seed } else { next(depth - 1, seed.wrapping_mul(3)).rotate_left(1) }
}

macro_rules! probes {
    ($($name:ident$([$($option:tt)*])?($n:ident, $seed:ident) = $body:expr;)*) => {
        pub mod plain {
            use super::*;
            $(pub fn $name($n: u32, $seed: u64) -> u64 { $body })*
        }
        $(
            #[kernel(max_threads = 64, $($($option)*)?)]
            pub fn $name(n: u32, out: PerThread<u64>) {
                out.for_each(|(i, out)| *out = plain::$name(n, i as u64));
            }
        )*
    };
}

probes! {
    recursion(n, seed) = descend(n, seed);
    deep_recursion[stack = 24 << 10](n, seed) = descend(n, seed);
    recursion_through_pointer(n, seed) = through_pointer(n, seed);
    panic_through_pointer(n, _seed) = black_box(through_pointer as fn(u32, u64) -> u64)(n, u64::MAX);
    large_local(n, seed) = digest(&numbers::<4096>(seed)[n as usize..]);
    large_frame_through_pointer(n, seed) = {
        let all: [fn(u64) -> u64; 2] = [|seed| digest(&numbers::<512>(seed)[seed as usize % 7..]), |seed| !seed];
        black_box(all)[n as usize % 2](seed)
    };
    sort_unstable(n, seed) = changed::<1280>(n, seed, <[u32]>::sort_unstable);
    sort_stable(n, seed) = changed::<1280>(n, seed, <[u32]>::sort);
    sort_by_float(n, seed) = changed::<1280>(n, seed, |all| all.sort_by(|&a, &b| (a as f32).sqrt().total_cmp(&(b as f32).sqrt())));
    select_nth(n, seed) = changed::<1280>(n, seed, |all| _ = all.select_nth_unstable(n as usize / 2));
    nested_formatting(n, seed) = {
        let text = format!("{:#?}", Some([(n, Ok::<_, ()>([seed as f64 / 7.0, 1e-300]))]));
        text.bytes().fold(0, |sum: u64, byte| sum.rotate_left(5) ^ u64::from(byte))
    };
}
