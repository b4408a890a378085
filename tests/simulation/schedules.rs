//! Seeded schedules and injected faults.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use tidegate::{
    AllocOptions, Device, DriverCall, Error, Kernel, LaunchConfig, RaceKind, Result, Simulation, SimulationOptions,
    Source,
};

use crate::support::{LONG, MIB, eventually, on_simulation, with_deadline};

/// The numbers that launches of a kernel were given, in the order that they ran.
type Log = Arc<Mutex<Vec<u32>>>;

fn logging_kernel(simulation: &Simulation) -> Result<(Kernel<(u32,)>, Log)> {
    let (module, log) = (simulation.devices()[0].load_module(".version 8.0 .entry log(")?, Log::default());
    let entries = log.clone();
    // SAFETY: it runs only on the simulated device, where it touches no memory.
    let kernel = unsafe { module.kernel::<(u32,)>("log") }?;
    Ok((kernel.with_simulated_body(move |_, (number,)| entries.lock().unwrap().push(number)), log))
}

/// Three streams each launch, sleep and query a few times. Returns the order of the launches, with the
/// queries' answers among them.
fn interleaving(simulation: &Simulation) -> Result<Vec<u32>> {
    let (device, (kernel, log)) = (&simulation.devices()[0], logging_kernel(simulation)?);
    let streams = [device.stream()?, device.stream()?, device.stream()?];
    for (number, stream) in (0..12).zip(streams.iter().cycle()) {
        stream.launch(&kernel, LaunchConfig::new(1, 1), (number,))?;
        stream.sleep(Duration::from_micros(number.into()))?;
        if number % 5 == 4 {
            let answer = stream.query()?;
            log.lock().unwrap().push(100 + u32::from(answer));
        }
    }
    device.synchronize().map(|()| log.lock().unwrap().clone())
}

fn under_each_seed<T>(seeds: u64, observe: impl Fn(&Simulation) -> Result<T>) -> Vec<T> {
    let mut seen = Vec::new();
    Simulation::explore(SimulationOptions::new(), 0..seeds, |simulation| {
        seen.push(observe(simulation)?);
        Ok(())
    })
    .unwrap();
    seen
}

#[test]
fn seeds_vary_the_schedule_and_each_replays() {
    with_deadline(|| {
        let schedules = under_each_seed(100, interleaving);
        assert!(schedules.iter().collect::<HashSet<_>>().len() > 50);
        assert_eq!(under_each_seed(100, interleaving), schedules);
        Ok(())
    });
}

#[test]
fn explored_work_runs_early_or_late_and_queries_may_find_it_unfinished() {
    with_deadline(|| {
        let outcomes = under_each_seed(100, |simulation| {
            let (stream, (kernel, log)) = (simulation.devices()[0].stream()?, logging_kernel(simulation)?);
            stream.launch(&kernel, LaunchConfig::new(1, 1), (0,))?;
            let ran_early = !log.lock().unwrap().is_empty();
            Ok((ran_early, stream.query()?))
        });
        assert_eq!(outcomes.into_iter().collect::<HashSet<_>>().len(), 4);
        Ok(())
    });
}

#[test]
fn a_plain_simulation_answers_every_query_promptly() {
    for seed in 0..20 {
        on_simulation(SimulationOptions::new().seed(seed), |simulation| {
            let stream = simulation.devices()[0].stream()?;
            let _zeros = stream.alloc_zeroed::<u8>(1)?;
            assert!(stream.query()?);
            Ok(())
        });
    }
}

#[test]
fn an_explored_sleep_takes_only_simulated_time_and_a_stall_still_holds() {
    const HOUR: Duration = Duration::from_secs(3600);
    with_deadline(|| {
        under_each_seed(20, |simulation| {
            let stream = simulation.devices()[0].stream()?;
            let start = stream.record_timed_event()?;
            stream.sleep(HOUR)?;
            let end = stream.record_timed_event()?;
            end.synchronize()?;
            assert!(end.elapsed_since(&start)? >= HOUR);

            let _stall = stream.stall(LONG)?;
            assert!(matches!(stream.synchronize_timeout(Duration::from_millis(1)), Err(Error::Timeout { .. })));
            Ok(())
        });
        Ok(())
    });
}

/// If a built-in kernel's clock did not speed up at once, each sleep would take a million steps, and this would miss its deadline.
#[test]
fn thousands_of_long_sleeps_are_explored_without_stepping_through_them() {
    const SLEEPS: u32 = 3000;
    with_deadline(|| {
        Simulation::explore(SimulationOptions::new(), [0], |simulation| {
            let stream = simulation.devices()[0].stream()?;
            let start = stream.record_timed_event()?;
            for _ in 0..SLEEPS {
                stream.sleep(Duration::from_secs(1))?;
                stream.sleep_cycles(1_000_000_000)?;
            }
            let end = stream.record_timed_event()?;
            end.synchronize()?;
            assert_eq!(end.elapsed_since(&start)?.as_secs(), u64::from(2 * SLEEPS));
            Ok(())
        })
        .unwrap();
        Ok(())
    });
}

#[test]
fn explored_work_finishes_though_nobody_asks() {
    with_deadline(|| {
        under_each_seed(4, |simulation| {
            let (stream, (kernel, log)) = (simulation.devices()[0].stream()?, logging_kernel(simulation)?);
            stream.launch(&kernel, LaunchConfig::new(1, 1), (0,))?;
            eventually(|| log.lock().unwrap().len() == 1);
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn a_panic_comes_back_with_the_first_seed_that_causes_it() {
    with_deadline(|| {
        let test = |simulation: &Simulation| {
            assert_ne!(interleaving(simulation)?[0], 2, "the last stream went first");
            Ok(())
        };
        let expected = under_each_seed(100, interleaving).iter().position(|order| order[0] == 2).unwrap() as u64;
        let failed = Simulation::explore(SimulationOptions::new(), 0..100, test).unwrap_err();
        assert_eq!((failed.seed(), failed.error().is_none()), (expected, true));
        assert!(failed.to_string().contains("the last stream went first"), "{failed}");
        assert_eq!(Simulation::explore(SimulationOptions::new(), [expected], test).unwrap_err().seed(), expected);
        Ok(())
    });
}

#[test]
fn exploring_finds_a_race_that_a_lucky_query_hides() {
    // Looking for a staging buffer to reuse, the download asks whether the upload has finished.
    let test = |simulation: &Simulation| {
        let (a, b) = (simulation.devices()[0].stream()?, simulation.devices()[0].stream()?);
        let x = a.upload(&[7])?;
        // SAFETY: the wait for the upload is missing, and the checker refuses the copy if it matters.
        assert_eq!(b.download(&unsafe { x.untracked() })?, [7]);
        Ok(())
    };
    with_deadline(move || {
        let failed = Simulation::explore(SimulationOptions::new(), 0..20, test).unwrap_err();
        let error = failed.error().and_then(|error| error.downcast_ref());
        assert!(matches!(error, Some(Error::Race { report, .. }) if report.kind == RaceKind::MissingWait));
        Ok(())
    });
}

#[test]
fn only_the_chosen_call_of_the_chosen_device_fails() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [first, second] = simulation.devices() else { unreachable!() };
        simulation.fail_call(first, DriverCall::CreateStream, 3)?;
        for k in 1..=5 {
            second.stream()?.record_event()?;
            assert_eq!(matches!(first.stream(), Err(Error::Driver { .. })), k == 3);
        }
        Ok(())
    });
}

#[test]
fn one_failed_call_in_the_drop_of_an_adopted_stream_loses_nothing() {
    for kind in [DriverCall::QueryStream, DriverCall::CreateEvent, DriverCall::RecordEvent] {
        on_simulation(SimulationOptions::new(), move |simulation| {
            let (device, owner) = (&simulation.devices()[0], simulation.devices()[0].stream()?);
            // SAFETY: the owner outlives it.
            let adopted = unsafe { device.adopt_stream(owner.expose_raw()) }?;
            let x = adopted.upload(&[7])?;
            simulation.fail_call(device, kind, 1)?;
            drop(adopted);
            assert_eq!(device.stream()?.download(&x)?, [7]);
            Ok(())
        });
    }
}

#[test]
fn a_request_waits_for_a_pool_free_that_failed_at_first() {
    on_simulation(SimulationOptions::new().memory(8 * MIB), |simulation| {
        let (device, stream) = (&simulation.devices()[0], simulation.devices()[0].stream()?);
        let pooled = stream.alloc_with::<u8>(4 * MIB, AllocOptions::new().source(Source::DriverPool))?;
        simulation.fail_call(device, DriverCall::PoolFree, 1)?;
        drop(pooled);
        assert_eq!(stream.alloc::<u8>(6 * MIB)?.len(), 6 * MIB);
        Ok(())
    });
}

#[test]
fn a_raised_fault_sticks_to_its_device() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [first, second] = simulation.devices() else { unreachable!() };
        let stream = first.stream()?;
        let _stall = stream.stall(LONG)?;
        simulation.raise_fault(first)?;
        for _ in 0..2 {
            assert!(matches!(stream.synchronize(), Err(Error::Fault { .. })));
        }
        second.stream()?.upload(&[1]).map(drop)
    });
}

#[test]
fn a_device_has_the_memory_that_it_was_given() {
    on_simulation(SimulationOptions::new().memory(64 * MIB), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        let _all = stream.alloc::<u8>(64 * MIB)?;
        assert!(
            matches!(stream.alloc::<u8>(1), Err(Error::OutOfMemory { capacity_bytes, .. }) if capacity_bytes == 64 * MIB)
        );
        Ok(())
    });
}

#[test]
fn a_call_does_not_wait_for_all_the_work_that_runs_in_the_background() {
    const LAUNCHES: usize = 400;
    with_deadline(|| {
        let (device, (ran, runs)) = (Device::simulated()?, mpsc::channel());
        // SAFETY: it touches no memory.
        let slow = unsafe { device.load_module(".version 8.0 .entry slow(")?.kernel::<(u32,)>("slow") }?;
        let slow = slow.with_simulated_body(move |_, _| {
            if ran.send(()).is_ok() {
                thread::sleep(Duration::from_millis(5));
            }
        });
        let (stream, config) = (device.stream()?, LaunchConfig::new(1, 1));
        let (graph, ()) =
            stream.capture(|stream| (0..LAUNCHES).try_for_each(|_| stream.launch(&slow, config, (0,))))?;
        stream.replay(&graph)?;
        let mut count = 0;
        for _ in 0..10 {
            runs.recv().unwrap();
            stream.launch(&slow, config, (0,))?;
            count += 1 + runs.try_iter().count();
        }
        assert!(count < LAUNCHES / 2, "{count} launches ran during ten calls");
        drop(runs);
        stream.synchronize()
    });
}
