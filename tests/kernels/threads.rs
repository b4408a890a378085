//! Indices, barriers, warps and atomics, which are the same on every device.

use std::fmt::Debug;
use std::ops::Add;

use test_kernels::features::{KERNELS, convergence, threads as kernels};
use tidegate::{LaunchConfig, Module, Result, Stream};
use tidegate_device::atomic::Number;

use crate::helpers::{map, on_module};

fn numbers(count: usize) -> Vec<u64> {
    (0..count as u64).map(|seed| fastrand::Rng::with_seed(seed).u64(..1 << 50)).collect()
}

#[test]
fn each_thread_knows_its_place_in_three_dimensions() {
    on_module(KERNELS, |module, stream| {
        let mut out = stream.alloc(10 * 12 * 8)?;
        stream.launch(&module.get(kernels::positions)?, LaunchConfig::new([2, 3, 4], [5, 4, 2]), (&mut out,))?;
        let expected = (0..10 * 12 * 8).map(|i| [i % 10, i / 10 % 12, i / 120]).map(|[x, y, z]| {
            let (block, thread) = ((z / 2 * 3 + y / 4) * 2 + x / 5, (z % 2 * 4 + y % 4) * 5 + x % 5);
            [x, y, z, block * 40 + thread, thread, thread % 32]
        });
        assert_eq!(stream.download(&out)?, Vec::from_iter(expected));
        Ok(())
    });
}

#[test]
fn a_barrier_counts_its_threads_predicates() {
    on_module(KERNELS, |module, stream| {
        let x = [[1; 70], [2; 70], std::array::from_fn(|i| i as u32)].concat();
        let found =
            map(&stream, module.get(kernels::count_at_barriers)?, LaunchConfig::new(3, 70), &x, &[[9; 3]; 210])?;
        assert_eq!(found, [[[70, 1, 1]; 70], [[0, 0, 0]; 70], [[35, 0, 1]; 70]].concat());
        Ok(())
    });
}

#[test]
fn a_warp_shuffles_votes_and_reduces() {
    on_module(KERNELS, |module, stream| {
        let x = numbers(256);
        let found = map(&stream, module.get(kernels::whole_warp)?, LaunchConfig::new(2, 128), &x, &[[0; 11]; 256])?;
        for (i, found) in found.into_iter().enumerate() {
            let (warp, lane) = (&x[i / 32 * 32..][..32], i % 32);
            let mask = |has: &dyn Fn(u64) -> bool| warp.iter().rev().fold(0, |mask, &x| mask << 1 | u64::from(has(x)));
            let any = u64::from(mask(&|x| x % 29 == 0) != 0);
            let shuffled = [
                warp[5],
                warp[lane.checked_sub(3).unwrap_or(lane)],
                *warp.get(lane + 3).unwrap_or(&x[i]),
                warp[lane ^ 9] & 255,
            ];
            let voted = [mask(&|x| x % 2 == 1), any, 1 - any, mask(&|other| other % 3 == x[i] % 3)];
            let reduced = [warp.iter().sum(), *warp.iter().min().unwrap(), *warp.iter().max().unwrap()];
            assert_eq!(found[..], [&shuffled[..], &voted, &reduced].concat(), "thread {i}");
        }
        Ok(())
    });
}

#[test]
fn groups_of_lanes_reduce_side_by_side_in_whole_and_partial_warps() {
    on_module(KERNELS, |module, stream| {
        let x = numbers(45);
        let found = map(&stream, module.get(kernels::split_warp)?, LaunchConfig::new(1, 45), &x, &[0; 45])?;
        let expected =
            x.chunks(32).flat_map(|warp| warp.iter().map(|x| warp.iter().filter(|&y| y % 3 == x % 3).sum::<u64>()));
        assert_eq!(found, Vec::from_iter(expected));
        Ok(())
    });
}

#[test]
fn atomics_of_every_type_work_in_every_scope_and_kind_of_memory() {
    fn check<T>(module: &Module, stream: &Stream, number: fn(i32) -> T, least: i32) -> Result<()>
    where
        T: Number + Add<Output = T> + PartialEq + Debug,
    {
        let (x, sum): (Vec<_>, i32) = ((least..least + 100).map(number).collect(), (least..least + 100).sum());
        let start = [0, 0, 0, 10_000, 50, 50, 0, 0].map(number);
        let found = map(stream, module.get(kernels::arithmetic::<T>)?, LaunchConfig::new(1, 100), &x, &start)?;
        assert_eq!(found, [sum, sum, sum, 10_000 - sum, least, least + 99, sum, sum].map(number));
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check(&module, &stream, |x| x as u32, 7)?;
        check(&module, &stream, |x| (x as u64) << 30, 7)?;
        check(&module, &stream, |x| x, -7)?;
        check(&module, &stream, |x| i64::from(x) << 30, -7)?;
        check(&module, &stream, |x| x as f32 / 4.0, -7)?;
        check(&module, &stream, |x| f64::from(x) / 4.0, -7)?;
        let x = [7 << 40, 6 << 40, 12 << 40];
        let found = map(&stream, module.get(kernels::bitwise)?, LaunchConfig::new(3, 1), &x, &[!0, 0, 0])?;
        assert_eq!(found, [4 << 40, 15 << 40, 13 << 40]);
        Ok(())
    });
}

#[test]
fn an_atomic_sum_of_f32_flushes_subnormals_except_in_shared_memory() {
    on_module(KERNELS, |module, stream| {
        let one = LaunchConfig::new(1, 1);
        let least = f32::MIN_POSITIVE;
        let subnormal_operands = [([least / 2.0, least], least), ([least, least / 2.0], least)];
        let subnormal_sums = [([1.5 * least, -least], 0.0), ([least, -1.5 * least], -0.0)];
        for (x, flushed) in subnormal_operands.into_iter().chain(subnormal_sums) {
            let found = map(&stream, module.get(kernels::add_in_each_memory::<f32>)?, one, &x, &[1.0; 3])?;
            let bits = Vec::from_iter(found.into_iter().map(f32::to_bits));
            assert_eq!(bits, [flushed, flushed, x[0] + x[1]].map(f32::to_bits));
        }
        let x = [f64::MIN_POSITIVE / 4.0; 2];
        assert_eq!(
            map(&stream, module.get(kernels::add_in_each_memory::<f64>)?, one, &x, &[1.0; 3])?,
            [x[0] + x[1]; 3]
        );
        Ok(())
    });
}

#[test]
fn fences_hand_data_from_block_to_block() {
    on_module(KERNELS, |module, stream| {
        let mut out = stream.alloc_zeroed(2 * 500)?;
        stream.launch(&module.get(kernels::relay)?, LaunchConfig::new(500, 40), (&mut out, false))?;
        assert!(stream.download(&out)?.into_iter().eq((1..=500).flat_map(|block| [block, 1])));
        Ok(())
    });
}

#[test]
fn the_shapes_that_tempt_a_compiler_give_the_right_result() {
    use convergence::*;
    on_module(KERNELS, |module, stream| {
        let x = Vec::from_iter(100..164);
        let expected = Vec::from_iter((0..64).map(|i| i % 2 * (99 + i)));
        for kernel in
            [barrier, called_barrier, counting_barrier, warp_sync, shuffle, barrier_in_loop, barrier_with_argument]
        {
            assert_eq!(map(&stream, module.get(kernel)?, LaunchConfig::new(1, 64), &x, &[0; 64])?, expected);
        }
        Ok(())
    });
}

/// Two in the PTX would mean that the threads of a block or a warp part, and wait in different places.
#[test]
#[cfg(feature = "cuda")]
fn no_barrier_or_warp_operation_is_duplicated_in_the_ptx() {
    let shapes = [
        ("barrier", "bar.sync"),
        ("called_barrier", "far_barrier"),
        ("counting_barrier", "bar.red"),
        ("warp_sync", "bar.warp.sync"),
        ("shuffle", "shfl.sync"),
        ("barrier_in_loop", "bar.sync"),
        ("barrier_with_argument", "far_barrier"),
    ];
    for (kernel, operation) in shapes {
        let entries = KERNELS.ptx().split(".entry ").filter(|it| it.starts_with(&format!("{kernel}(")));
        let counts = entries.map(|entry| entry.split("\n}").next().unwrap().matches(operation).count());
        assert_eq!(Vec::from_iter(counts), [1, 1], "`{operation}` in `{kernel}`, for each architecture");
    }
}
