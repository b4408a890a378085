//! What the simulated device makes of cooperative launches, and reports of the barrier across the grid.

use std::time::Duration;

use test_kernels::features::grid::{add_one_late, rotate, rotate_late};
use tidegate::{KernelBug, LaunchConfig, Module, Result, Stream};
use tidegate_device::prelude::*;

use crate::launching::{passes, plain, report_of, run, time_of};
use crate::support::KIB;

/// Three blocks of two threads, which go wrong in the way that `$how` says.
macro_rules! cooperate {
    ($kernel:expr, $how:expr, $seed:expr) => {
        run(plain().seed($seed).step_limit(20_000), |module, stream| {
            let config = LaunchConfig::new(3, 2).cooperative();
            stream.launch(&module.get($kernel)?, config, ($how, &mut stream.alloc_zeroed(6)?))
        })
    };
}

/// Of four barriers, the one with the number `missing` is left out.
#[kernel]
fn pass_on(missing: u32, x: &[Cell<u32>]) {
    let (me, sync) = (thread::global_index(), |number| (number != missing).then(thread::sync_grid));
    for round in 0..2 {
        x[me].set(round);
        sync(2 * round);
        x[(me + 2) % x.len()].get();
        sync(2 * round + 1);
    }
}

#[test]
fn a_missing_barrier_is_a_race_under_every_seed_even_between_two_others() {
    for seed in 0..30 {
        cooperate!(pass_on, u32::MAX, seed).unwrap();
        for missing in 0..3 {
            report_of(cooperate!(pass_on, missing, seed), KernelBug::Race, "`thread::sync_grid()`");
        }
    }
}

/// Block 1 makes only `calls` of the two.
#[kernel]
fn leave_early(calls: u32, _: &[Cell<u32>]) {
    for _ in 0..if thread::block_idx_x() == 1 { calls } else { 2 } {
        thread::sync_grid();
    }
}

#[test]
fn a_block_that_ends_before_a_barrier_is_named() {
    for seed in 0..20 {
        cooperate!(leave_early, 2, seed).unwrap();
        for calls in 0..2 {
            let words = format!("a block ends after {calls} of the grid's barriers");
            let report = report_of(cooperate!(leave_early, calls, seed), KernelBug::DivergentBarrier, &words);
            assert!(report.threads[0].id.block == [1, 0, 0] && report.threads[1].at.is_some(), "{report}");
        }
    }
}

/// In block 2, this thread returns, or with none, all wait for ever.
#[kernel]
fn stay_away(returning: usize, flags: &[Atomic<u32>]) {
    if thread::block_idx_x() == 2 {
        if thread::index_in_block() == returning {
            return;
        }
        while returning == usize::MAX && flags[0].load(Ordering::Relaxed) == 0 {}
    }
    thread::sync_grid();
}

#[test]
fn a_block_that_is_stuck_or_only_partly_arrives_is_named() {
    for seed in 0..10 {
        report_of(
            cooperate!(stay_away, usize::MAX, seed),
            KernelBug::NoProgress,
            "block 2 has yet to reach the grid's",
        );
        for thread in 0..2 {
            let words = format!("thread {thread} of block 2 has returned");
            report_of(cooperate!(stay_away, thread, seed), KernelBug::DivergentBarrier, &words);
        }
    }
}

struct SyncOnDrop;

impl Drop for SyncOnDrop {
    fn drop(&mut self) {
        thread::sync_grid();
    }
}

#[kernel]
fn panic_before_dropping(thread: usize, _: &[Cell<u32>]) {
    let _sync = SyncOnDrop;
    thread::sync_grid();
    assert!(thread::global_index() != thread, "on purpose");
}

#[test]
fn a_barrier_in_a_destructor_neither_hangs_nor_aborts_after_a_panic() {
    (0..6)
        .for_each(|thread| _ = report_of(cooperate!(panic_before_dropping, thread, 0), KernelBug::Panic, "on purpose"));
}

#[test]
fn resident_blocks_are_bounded_by_their_number_their_warps_and_their_shared_memory() {
    passes(plain().multiprocessors(3), |module, stream| {
        let kernel = module.get(rotate)?;
        for (block, shared, each) in [(1, 0, 32), (65, 0, 21), (32, 56 * KIB, 4), (32, 57 * KIB, 3), (32, 227 * KIB, 1)]
        {
            assert_eq!(kernel.max_resident_blocks(block, shared)?, 3 * each);
            let config = LaunchConfig::new(3 * each, block).with_shared_memory(shared).cooperative();
            stream.launch(&kernel, config, (&mut stream.alloc_zeroed(9)?, 1, 1))?;
        }
        Ok(())
    });
}

#[test]
fn a_warm_cooperative_launch_makes_one_driver_call() {
    passes(plain(), |module, stream| {
        let (kernel, mut x) = (module.get(rotate)?, stream.alloc_zeroed(4)?);
        let mut launch = || stream.launch(&kernel, LaunchConfig::new(2, 2).cooperative(), (&mut x, 1, 1));
        launch()?;
        let warm = stream.device().driver_calls();
        launch().map(|()| assert_eq!(stream.device().driver_calls().since(&warm).total(), 1))
    });
}

#[test]
fn a_cooperative_launch_does_not_overlap_on_a_stream_or_in_a_graph() {
    fn times(module: &Module, stream: &Stream, config: LaunchConfig, overlaps: bool) -> Result<[Duration; 2]> {
        let (first, second, mut x) = (module.get(add_one_late)?, module.get(rotate_late)?, stream.alloc_zeroed(4)?);
        let second = if overlaps { second.overlapping() } else { second };
        let mut both = |stream: &Stream| {
            stream.launch(&first, config, (&mut x,))?;
            stream.launch(&second, config, (&mut x, 1, 0))
        };
        let (graph, ()) = stream.capture(&mut both)?;
        Ok([time_of(stream, || both(stream))?, time_of(stream, || stream.replay(&graph))?])
    }
    passes(plain(), |module, stream| {
        let config = LaunchConfig::new(2, 2);
        let (ordered, overlapped) = (times(module, stream, config, false)?, times(module, stream, config, true)?);
        assert!(overlapped[0] < ordered[0] && overlapped[1] < ordered[1]);
        assert_eq!(times(module, stream, config.cooperative(), true)?, ordered);
        Ok(())
    });
}
