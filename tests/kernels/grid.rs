//! Cooperative launches, and the barrier across the grid.

use test_kernels::features::KERNELS;
use test_kernels::features::grid::{add_one_late, count_in_step, rotate, rotate_late};
use tidegate::{Buffer, DriverCall, KernelBug, LaunchConfig, Module, Result, Simulation, SimulationOptions, Stream};

use crate::helpers::{assert_refused, on_module};
use crate::support::{KIB, with_deadline};

fn threads(config: LaunchConfig) -> usize {
    config.grid().into_iter().chain(config.block()).product::<u32>() as usize
}

/// The numbers below `len`, rotated `by` so many places.
fn rotated(len: usize, by: usize) -> Vec<u32> {
    (0..len).map(|i| ((i + by) % len) as u32).collect()
}

fn numbers(stream: &Stream, len: usize) -> Result<Buffer<u32>> {
    stream.upload(&rotated(len, 0))
}

/// Has each thread take a number from a distant one, in each of `rounds`.
fn exchange(module: &Module, stream: &Stream, config: LaunchConfig, rounds: u32) -> Result<()> {
    let len = threads(config);
    let (mut x, by) = (numbers(stream, len)?, len / 3 + 1);
    stream.launch(&module.get(rotate)?, config.cooperative(), (&mut x, by, rounds))?;
    assert!(stream.download(&x)? == rotated(len, by * rounds as usize), "{config:?}");
    Ok(())
}

#[test]
fn the_largest_resident_grid_exchanges_values_for_many_rounds() {
    on_module(KERNELS, |module, stream| {
        let (kernel, rounds) = (module.get(rotate)?, if stream.device().id().is_simulated() { 20 } else { 2000 });
        [(1, 0), (33, 0), (256, 0), (1024, 0), (64, 40 * KIB)].into_iter().try_for_each(|(block, shared)| {
            let config = LaunchConfig::new(kernel.max_resident_blocks(block, shared)?, block);
            exchange(&module, &stream, config.with_shared_memory(shared), rounds)
        })
    });
}

#[test]
fn the_barrier_spans_grids_and_blocks_of_any_shape() {
    on_module(KERNELS, |module, stream| {
        let most = module.get(rotate)?.max_resident_blocks([8, 4, 2], 0)?;
        let shapes = [
            ([1, 1, 1], [1, 1, 1]),
            ([1, 1, 1], [7, 9, 1]),
            ([3, 5, 1], [16, 4, 1]),
            ([2, 3, 2], [5, 3, 4]),
            ([1, 1, 7], [1, 1, 33]),
            ([1, most, 1], [8, 4, 2]),
        ];
        shapes.into_iter().try_for_each(|(grid, block)| exchange(&module, &stream, LaunchConfig::new(grid, block), 5))
    });
}

#[test]
fn barriers_can_follow_one_another_at_once_and_a_launch_can_have_an_odd_number() {
    on_module(KERNELS, |module, stream| {
        let kernel = module.get(count_in_step)?;
        let config = LaunchConfig::new(kernel.max_resident_blocks(40, 0)?, 40).cooperative();
        for rounds in [1, 7, 0, 2] {
            let mut count = stream.alloc_zeroed(1)?;
            stream.launch(&kernel, config, (&mut count, rounds))?;
            assert_eq!(stream.download(&count)?, [rounds * threads(config) as u32]);
        }
        Ok(())
    });
}

#[test]
fn the_grids_barrier_orders_accesses_under_every_schedule() {
    with_deadline(|| {
        let explored = Simulation::explore(SimulationOptions::new().multiprocessors(2), 0..30, |simulation| {
            let device = &simulation.devices()[0];
            let (module, stream) = (device.load_kernels(KERNELS)?, device.stream()?);
            exchange(&module, &stream, LaunchConfig::new(3, 34), 3)?;
            Ok(exchange(&module, &stream, LaunchConfig::new([8, 5], 2), 2)?)
        });
        explored.unwrap();
        Ok(())
    });
}

#[test]
fn grids_that_each_fill_the_device_can_be_launched_side_by_side() {
    on_module(KERNELS, |module, stream| {
        let (kernel, other) = (module.get(rotate)?, stream.device().stream()?);
        let config = LaunchConfig::new(kernel.max_resident_blocks(64, 0)?, 64).cooperative();
        let len = threads(config);
        let (mut x, mut y) = (numbers(&stream, len)?, numbers(&other, len)?);
        let mut both = || {
            stream.launch(&kernel, config, (&mut x, 65, 3))?;
            other.launch(&kernel, config, (&mut y, 67, 3))
        };
        both()?;
        let (graph, ()) = stream.capture(|_| both())?;
        stream.replay(&graph)?;
        assert!(stream.download(&x)? == rotated(len, 6 * 65) && stream.download(&y)? == rotated(len, 6 * 67));
        Ok(())
    });
}

#[test]
fn a_graph_stays_cooperative_in_each_replay_and_when_its_node_is_given_another_length() {
    on_module(KERNELS, |module, stream| {
        let kernel = module.get(rotate)?;
        let config = LaunchConfig::new(kernel.max_resident_blocks(64, 0)?, 64).cooperative();
        let most = threads(config);
        let mut x = stream.alloc_growable(most)?;
        x.resize(most)?;
        let (graph, ()) = stream.capture(|stream| stream.launch(&kernel, config, (&mut x, 65, 2)))?;
        for len in [most, most / 2, most - 1] {
            x.resize(len)?;
            stream.upload_into(&rotated(len, 0), &mut x)?;
            (0..3).try_for_each(|_| stream.replay(&graph))?;
            assert!(stream.download(&x)? == rotated(len, 3 * 2 * 65));
        }
        Ok(())
    });
}

#[test]
fn a_cooperative_launch_gives_the_same_results_among_kernels_that_overlap() {
    on_module(KERNELS, |module, stream| {
        let (add_one, kernel) = (module.get(add_one_late)?.overlapping(), module.get(rotate_late)?.overlapping());
        let config = LaunchConfig::new(kernel.max_resident_blocks(64, 0)?, 64);
        let mut x = numbers(&stream, threads(config))?;
        let mut step = |stream: &Stream| {
            stream.launch(&add_one, config, (&mut x,))?;
            stream.launch(&kernel, config.cooperative(), (&mut x, 65, 1))?;
            stream.launch(&add_one, config, (&mut x,))
        };
        step(&stream)?;
        let (graph, ()) = stream.capture(step)?;
        stream.replay(&graph)?;
        assert!(stream.download(&x)?.into_iter().eq(rotated(x.len(), 2 * 65).into_iter().map(|x| x + 4)));
        Ok(())
    });
}

#[test]
fn a_grid_that_cannot_be_resident_is_refused_before_anything_is_queued() {
    on_module(KERNELS, |module, stream| {
        let (kernel, mut x) = (module.get(rotate)?, numbers(&stream, 4)?);
        let (most, fewer) = (kernel.max_resident_blocks(64, 0)?, kernel.max_resident_blocks(64, 40 * KIB)?);
        assert!(0 < fewer && fewer < most && fewer % stream.device().info().multiprocessors == 0);

        let words = |most, asked| format!("at most the {most} blocks that can be resident at once, not {asked},");
        let refusals = [
            (LaunchConfig::new(most + 1, 64), words(most, most + 1)),
            (LaunchConfig::new([2, most, 3], [8, 8]), words(most, 6 * most)),
            (LaunchConfig::new(most, 64).with_shared_memory(40 * KIB), words(fewer, most)),
            (LaunchConfig::new(2, 64).with_clusters(2), "cannot have clusters".into()),
        ];
        let mut refuse_all = |stream: &Stream| {
            for (config, words) in &refusals {
                assert_refused(stream.launch(&kernel, config.cooperative(), (&mut x, 1, 1)), words);
            }
        };
        let before = stream.device().driver_calls();
        refuse_all(&stream);
        assert_eq!(stream.device().driver_calls().since(&before).of(DriverCall::Launch), 0);
        let (graph, ()) = stream.capture(|stream| {
            refuse_all(stream);
            Ok(())
        })?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&x)?, [0, 1, 2, 3]);

        assert_refused(kernel.max_resident_blocks(0, 0), "takes blocks of 1 to");
        assert_refused(kernel.max_resident_blocks([64, 64], 0), "takes blocks of 1 to");
        assert_refused(kernel.max_resident_blocks(64, usize::MAX), "bytes of dynamic shared memory");
        Ok(())
    });
}

#[test]
fn an_ordinary_launch_of_a_kernel_with_the_barrier_fails_even_after_a_cooperative_one() {
    on_module(KERNELS, |module, stream| {
        let (kernel, config, mut x) = (module.get(rotate)?, LaunchConfig::new(2, 2), numbers(&stream, 4)?);
        stream.launch(&kernel, config.cooperative(), (&mut x, 1, 1))?;
        assert_eq!(stream.download(&x)?, [1, 2, 3, 0]);

        let advice = "with `LaunchConfig::cooperative`";
        if cfg!(feature = "cuda") {
            assert_refused(stream.launch(&kernel, config, (&mut x, 1, 1)), advice);
            assert_refused(stream.capture(|stream| stream.launch(&kernel, config, (&mut x, 1, 1))), advice);
            assert_eq!(stream.download(&x)?, [1, 2, 3, 0]);
        } else {
            // There is no PTX to say that it has the barrier.
            stream.launch(&kernel, config, (&mut x, 1, 1))?;
            let error = stream.synchronize().unwrap_err();
            let report = error.kernel_report().unwrap();
            assert!(report.bug == KernelBug::Panic && report.problem.contains(advice), "{report}");
            assert!(report.threads[0].at.as_ref().unwrap().file.ends_with("src/grid.rs"));
        }
        Ok(())
    });
}
