//! Random safe programs give the results of running them in order, with no race report, no overlap of
//! live blocks and nothing leaked.
//!
//! `TIDEGATE_CASES` is how many programs each test runs, and `TIDEGATE_SEED` picks which.

mod captures;
mod graphs;
#[path = "../streams/capture/library.rs"]
mod library;
mod oracle;
mod player;
mod program;
#[path = "../support/mod.rs"]
pub mod support;

use std::ops::Range;
use std::{env, slice};

use player::{Player, retry};
use program::{Machine, Program, failures, machine, program};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};
use support::{on_device, with_deadline};
use tidegate::{Device, DriverCall, Result, Simulation, SimulationOptions};

const DEFAULT_CASES: u64 = 200;
/// Each batch has a deadline of its own, so a run may be of any length.
const BATCH: u64 = 200;

#[test]
fn programs_on_one_thread_give_the_results_of_running_in_order() {
    on_the_chosen_device(1..2);
}

#[test]
fn programs_on_several_threads_give_the_results_of_running_in_order() {
    on_the_chosen_device(2..5);
}

#[test]
fn a_failed_driver_call_changes_nothing_and_leaks_nothing() {
    for batch in batches() {
        with_deadline(move || {
            batch.run((machine(), failures(), program(1..3)), |(machine, failures, program)| {
                simulate(&machine, SimulationOptions::new(), &failures, &program)
            })
        });
    }
}

/// A GPU has no checker, so the results alone must be able to show a fault.
#[test]
fn results_are_right_with_the_race_checker_off() {
    for batch in batches() {
        with_deadline(move || {
            batch.run((machine(), program(1..2)), |(machine, program)| {
                simulate(&machine, SimulationOptions::new().race_checker(false), &[], &program)
            })
        });
    }
}

#[test]
fn whatever_is_captured_gives_the_results_of_running_it_eagerly_and_fits_in_a_small_multiple_of_its_memory() {
    for batch in batches() {
        on_device(move |device| match device.id().is_simulated() {
            true => batch.run((machine(), captures::program()), |(machine, program)| {
                let options = SimulationOptions::new().seed(machine.seed).virtual_memory(machine.virtual_memory);
                on_machine(&machine, options, |simulation| captures::check(&simulation.devices()[0], &program))
            }),
            false => {
                batch.run(captures::program(), |it| captures::check(&device, &it).map_err(|error| error.to_string()))
            }
        });
    }
}

fn on_the_chosen_device(threads: Range<usize>) {
    for batch in batches() {
        let threads = threads.clone();
        on_device(move |device| match device.id().is_simulated() {
            true => batch.run((machine(), program(threads)), |(machine, program)| {
                simulate(&machine, SimulationOptions::new(), &[], &program)
            }),
            false => batch.run(program(threads), |program| {
                check(slice::from_ref(&device), &program, program.limit, false).map_err(|error| error.to_string())
            }),
        });
    }
}

/// Runs `program` on a new simulation.
fn simulate(
    machine: &Machine,
    options: SimulationOptions,
    failures: &[(DriverCall, u64)],
    program: &Program,
) -> Result<(), String> {
    let options =
        options.seed(machine.seed).devices(1 + u32::from(machine.has_peer)).virtual_memory(machine.virtual_memory);
    let (options, limit) = match program.limit {
        Some(bytes) if machine.limit_is_the_card => (options.memory(bytes), None),
        limit => (options, limit),
    };
    let test = |simulation: &Simulation| {
        let (device, expects_failures) = (&simulation.devices()[0], !failures.is_empty());
        failures.iter().try_for_each(|&(kind, k)| simulation.fail_call(device, kind, k))?;
        check(simulation.devices(), program, limit, expects_failures)?;
        assert_eq!(retry(expects_failures, || device.free_memory())?, device.info().total_bytes);
        Ok(())
    };
    on_machine(machine, options, test)
}

fn on_machine(
    machine: &Machine,
    options: SimulationOptions,
    test: impl Fn(&Simulation) -> Result<()>,
) -> Result<(), String> {
    match machine.is_explored {
        true => Simulation::explore(options, [machine.seed], |it| Ok(test(it)?)).map_err(|failed| failed.to_string()),
        false => Simulation::new(options).and_then(|simulation| test(&simulation)).map_err(|error| error.to_string()),
    }
}

/// Runs `program` on devices that hold nothing, and requires that they end so.
fn check(devices: &[Device], program: &Program, limit: Option<usize>, expects_failures: bool) -> Result<()> {
    let mut calls_before = Vec::new();
    for device in devices {
        device.set_memory_limit(limit)?;
        device.reset_peaks();
        calls_before.push(device.driver_calls());
    }

    let lenders = Player::new(devices, program, expects_failures)?.play(|stream| {
        // If it fits, it runs: whatever the program left behind, all of the memory can be had.
        program.limit.map_or(Ok(()), |bytes| retry(expects_failures, || stream.alloc::<u8>(bytes).map(drop)))
    })?;

    let synchronize = || retry(expects_failures, || devices.iter().try_for_each(Device::synchronize));
    synchronize()?;
    drop(lenders);
    // Trimming can leave a free for the background, and that can leave events to trim.
    for _ in 0..2 {
        synchronize()?;
        retry(expects_failures, || devices.iter().try_for_each(|device| device.trim().map(drop)))?;
    }

    for (device, before) in devices.iter().zip(calls_before) {
        let (stats, calls) = (device.memory_stats(), device.driver_calls().since(&before));
        assert_eq!((stats.live_bytes, stats.pending_bytes, stats.held_bytes), (0, 0, 0), "{stats:?}");
        assert!(stats.peak_held_bytes <= limit.unwrap_or(usize::MAX), "{stats:?}");
        assert_eq!(device.pinned_pool().stats().in_use_bytes, 0);
        // Failed calls are counted too.
        if !expects_failures {
            assert_eq!(calls.of(DriverCall::CreateStream), calls.of(DriverCall::DestroyStream), "{calls:?}");
            assert!(calls.of(DriverCall::CreateEvent) <= calls.of(DriverCall::DestroyEvent), "{calls:?}");
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Batch {
    seed: u64,
    cases: u32,
}

fn batches() -> impl Iterator<Item = Batch> {
    let number =
        |name| env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")));
    let (cases, seed) = (number("TIDEGATE_CASES").unwrap_or(DEFAULT_CASES), number("TIDEGATE_SEED").unwrap_or(0));
    (0..cases.div_ceil(BATCH))
        .map(move |batch| Batch { seed: seed + batch, cases: BATCH.min(cases - batch * BATCH) as u32 })
}

impl Batch {
    /// Panics with the smallest case that it can find to fail.
    fn run<S: Strategy>(self, cases: S, test: impl Fn(S::Value) -> Result<(), String>) -> Result<()> {
        let rng_seed = RngSeed::Fixed(self.seed);
        let config = Config { cases: self.cases, rng_seed, failure_persistence: None, ..Config::default() };
        if let Err(failure) = TestRunner::new(config).run(&cases, |case| test(case).map_err(TestCaseError::fail)) {
            panic!("with TIDEGATE_SEED={}: {failure}", self.seed);
        }
        Ok(())
    }
}
