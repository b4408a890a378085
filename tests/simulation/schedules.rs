//! Seeded schedules and injected faults.

use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tidegate::{AllocOptions, Device, DriverCall, Error, Kernel, LaunchConfig, RaceKind, Result, Simulation, Source};

use crate::launching::{passes, plain, time_of};
use crate::support::{LONG, MIB, on_simulation, with_deadline};

/// A kernel that gives its number to `body`.
fn kernel(device: &Device, body: impl Fn(u32) + Send + Sync + 'static) -> Result<Kernel<(u32,)>> {
    // SAFETY: it runs only on the simulated device, where it touches no memory.
    let kernel = unsafe { device.load_module(".version 8.0 .entry log(")?.kernel::<(u32,)>("log") }?;
    Ok(kernel.with_simulated_body(move |_, (number,)| body(number)))
}

/// Three streams each launch, sleep and query a few times. Returns the order of the launches, with the
/// queries' answers among them.
fn interleaving(device: &Device) -> Result<Vec<u32>> {
    let (answers, log) = mpsc::channel();
    let launches = answers.clone();
    let kernel = kernel(device, move |number| _ = launches.send(number))?;
    let streams = [device.stream()?, device.stream()?, device.stream()?];
    for (number, stream) in (0..12).zip(streams.iter().cycle()) {
        stream.launch(&kernel, LaunchConfig::new(1, 1), (number,))?;
        stream.sleep(Duration::from_micros(number.into()))?;
        if number % 5 == 4 {
            answers.send(100 + u32::from(stream.query()?)).unwrap();
        }
    }
    device.synchronize().map(|()| log.try_iter().collect())
}

/// Explores so many seeds, with a deadline, and returns what was observed under each.
fn under_each_seed<T: Send + 'static>(seeds: u64, observe: fn(&Device) -> Result<T>) -> Vec<T> {
    let (sender, seen) = mpsc::channel();
    with_deadline(move || {
        let test = |simulation: &Simulation| Ok(observe(&simulation.devices()[0]).map(|it| _ = sender.send(it))?);
        Simulation::explore(plain(), 0..seeds, test).unwrap();
        Ok(())
    });
    seen.into_iter().collect()
}

#[test]
fn seeds_vary_the_schedule_and_each_replays() {
    let schedules = under_each_seed(100, interleaving);
    assert!(schedules.iter().collect::<HashSet<_>>().len() > 50);
    assert_eq!(under_each_seed(100, interleaving), schedules);
}

#[test]
fn explored_work_runs_early_or_late_and_queries_may_find_it_unfinished() {
    let outcomes = under_each_seed(100, |device| {
        let (stream, (ran, runs)) = (device.stream()?, mpsc::channel());
        let kernel = kernel(device, move |_| _ = ran.send(()))?;
        stream.launch(&kernel, LaunchConfig::new(1, 1), (0,))?;
        let ran_early = runs.try_recv().is_ok();
        Ok((ran_early, stream.query()?))
    });
    assert_eq!(outcomes.into_iter().collect::<HashSet<_>>().len(), 4);
}

#[test]
fn a_plain_simulation_answers_every_query_promptly() {
    for seed in 0..20 {
        passes(plain().seed(seed), |_, stream| {
            let _zeros = stream.alloc_zeroed::<u8>(1)?;
            assert!(stream.query()?);
            Ok(())
        });
    }
}

#[test]
fn an_explored_sleep_takes_only_simulated_time_and_a_stall_still_holds() {
    const HOUR: Duration = Duration::from_secs(3600);
    under_each_seed(20, |device| {
        let stream = device.stream()?;
        assert!(time_of(&stream, || stream.sleep(HOUR))? >= HOUR);
        let _stall = stream.stall(LONG)?;
        assert!(matches!(stream.synchronize_timeout(Duration::from_millis(1)), Err(Error::Timeout { .. })));
        Ok(())
    });
}

/// If a built-in kernel's clock did not speed up at once, each sleep would take a million steps, and this would miss its deadline.
#[test]
fn thousands_of_long_sleeps_are_explored_without_stepping_through_them() {
    const SLEEPS: u64 = 3000;
    let times = under_each_seed(1, |device| {
        let stream = device.stream()?;
        let sleep_twice = |_| stream.sleep(Duration::from_secs(1)).and_then(|()| stream.sleep_cycles(1_000_000_000));
        time_of(&stream, || (0..SLEEPS).try_for_each(sleep_twice))
    });
    assert_eq!(times[0].as_secs(), 2 * SLEEPS);
}

#[test]
fn explored_work_finishes_though_nobody_asks() {
    let runs = under_each_seed(4, |device| {
        let (stream, (ran, runs)) = (device.stream()?, mpsc::channel());
        let kernel = kernel(device, move |number| _ = ran.send(number))?;
        stream.launch(&kernel, LaunchConfig::new(1, 1), (7,)).map(|()| runs.recv())
    });
    assert_eq!(runs, [Ok(7); 4]);
}

#[test]
fn a_panic_comes_back_with_the_first_seed_that_causes_it() {
    let expected = under_each_seed(100, interleaving).iter().position(|order| order[0] == 2).unwrap() as u64;
    let test = |simulation: &Simulation| {
        assert_ne!(interleaving(&simulation.devices()[0])?[0], 2, "the last stream went first");
        Ok(())
    };
    let failed = Simulation::explore(plain(), 0..100, test).unwrap_err();
    assert_eq!((failed.seed(), failed.error().is_none()), (expected, true));
    assert!(failed.to_string().contains("the last stream went first"), "{failed}");
    assert_eq!(Simulation::explore(plain(), [expected], test).unwrap_err().seed(), expected);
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
        let failed = Simulation::explore(plain(), 0..20, test).unwrap_err();
        let error = failed.error().and_then(|error| error.downcast_ref());
        assert!(matches!(error, Some(Error::Race { report, .. }) if report.kind == RaceKind::MissingWait));
        Ok(())
    });
}

#[test]
fn only_the_chosen_call_of_the_chosen_device_fails() {
    on_simulation(plain().devices(2), |simulation| {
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
        on_simulation(plain(), move |simulation| {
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
    on_simulation(plain().memory(8 * MIB), |simulation| {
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
    on_simulation(plain().devices(2), |simulation| {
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
    on_simulation(plain().memory(64 * MIB), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        let _all = stream.alloc::<u8>(64 * MIB)?;
        let refusal = stream.alloc::<u8>(1);
        assert!(matches!(refusal, Err(Error::OutOfMemory { capacity_bytes, .. }) if capacity_bytes == 64 * MIB));
        Ok(())
    });
}

#[test]
fn a_call_does_not_wait_for_all_the_work_that_runs_in_the_background() {
    const LAUNCHES: usize = 400;
    with_deadline(|| {
        let (device, (ran, runs)) = (Device::simulated()?, mpsc::channel());
        let slow = kernel(&device, move |_| {
            if ran.send(()).is_ok() {
                thread::sleep(Duration::from_millis(5));
            }
        })?;
        let stream = device.stream()?;
        let (graph, ()) = stream
            .capture(|stream| (0..LAUNCHES).try_for_each(|_| stream.launch(&slow, LaunchConfig::new(1, 1), (0,))))?;
        stream.replay(&graph)?;
        let mut count = 0;
        for _ in 0..10 {
            runs.recv().unwrap();
            stream.launch(&slow, LaunchConfig::new(1, 1), (0,))?;
            count += 1 + runs.try_iter().count();
        }
        assert!(count < LAUNCHES / 2, "{count} launches ran during ten calls");
        drop(runs);
        stream.synchronize()
    });
}
