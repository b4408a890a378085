//! The checkers' memory on long runs and large grids.
//!
//! Each test has a process to itself, whose heap it counts. Running them one at a time is not enough: background threads go on
//! freeing a test's device after the test has ended.

#[path = "support/heap.rs"]
mod heap;
pub mod support;

use support::in_child;
use test_kernels::corpus::reductions::{atomic_sum, locked_sum};
use tidegate::{Device, Kernels, LaunchConfig};

#[test]
fn a_launchs_memory_does_not_follow_its_grid() {
    in_child(|| {
        let stream = Device::simulated()?.stream()?;
        let module = stream.device().load_kernels(Kernels::SIMULATED_ONLY)?;
        // One only counts, and the other passes all that it knows on from block to block.
        for (kernel, threads) in [(module.get(atomic_sum::<false>)?, 8), (module.get(locked_sum::<false>)?, 32)] {
            let (x, mut out) = (stream.alloc(0)?, stream.alloc_zeroed(2)?);
            let [fewer, more] = [20_000, 60_000].map(|blocks| {
                let mut launch = || stream.launch(&kernel, LaunchConfig::new(blocks, threads), (&x, &mut out));
                heap::peak_during(|| launch().and_then(|()| stream.synchronize()).unwrap())
            });
            assert!(more < fewer + fewer / 4, "`{}` took {fewer} bytes, and then {more}", kernel.name());
        }
        Ok(())
    });
}

#[test]
fn memory_stays_bounded_while_streams_buffers_and_ranges_come_and_go() {
    const ROUNDS: usize = 5000;
    in_child(|| {
        let device = Device::simulated()?;
        let main = device.stream()?;
        let (weights, mut log) = (main.upload(&[1u32])?, main.alloc::<u32>(2 * ROUNDS)?);
        let mut heap_after = |rounds: std::ops::Range<usize>| {
            for round in rounds {
                let passing = device.stream()?;
                let copy = passing.alloc_copy(&weights)?;
                main.copy(&copy, &mut log.view_mut(round..=round)?)?;
                main.synchronize()?;
            }
            device.synchronize().map(|()| heap::bytes())
        };
        let (warm, later) = (heap_after(0..ROUNDS)?, heap_after(ROUNDS..2 * ROUNDS)?);
        // Keeping anything for each round would take more than a word.
        assert!(later < warm + 8 * ROUNDS, "the heap grew from {warm} to {later} bytes");
        Ok(())
    });
}
