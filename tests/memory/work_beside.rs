//! Waiting for work beside when memory runs out, and the worker pool that does so.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use tidegate::{Buffer, Device, Error, Result, Role, SimulationOptions, WorkBeside, WorkerPool, WorkerPoolOptions};

use crate::helpers::{in_parallel, is_refused, many, with_limit};
use crate::support::{LONG, MIB, MOMENT, await_waiter, on_device, on_simulation, with_deadline};

const ENGINE_BYTES: usize = 48 * MIB;

/// Takes memory until there is not enough for an engine.
fn fill(devices: &[Device]) -> Result<Vec<Buffer<u8>>> {
    let mut held = Vec::new();
    for stream in devices.iter().map(Device::default_stream) {
        for bytes in [64, 8, 1].map(|engines| engines * ENGINE_BYTES) {
            held.extend(std::iter::from_fn(|| stream.try_alloc(bytes).ok()));
        }
    }
    Ok(held)
}

fn workers_wait_for_work_beside(devices: &[Device]) -> Result<()> {
    let beside = WorkBeside::new();
    let pool = |role| {
        let options = WorkerPoolOptions::new().lazy(true).role(&beside, role);
        WorkerPool::new(devices, options, |device| device.thread_stream()?.alloc::<u8>(ENGINE_BYTES))
    };
    let (side, main) = (pool(Role::Side)?, pool(Role::Main)?);
    let job = |engine: &mut Buffer<u8>| Ok(engine.len());

    let (memory, other_side_work) = (fill(devices)?, beside.declare(Role::Side));
    assert!(is_refused(side.submit(job).wait()));

    let main_pass = beside.declare(Role::Main);
    let refused = side.submit(job).wait_timeout(Duration::from_millis(500)).unwrap_err();
    assert!(matches!(refused.error(), Error::Timeout { .. }));
    let waiting = refused.into_inner();
    drop((memory, main_pass));
    assert_eq!(waiting.wait()?, ENGINE_BYTES);

    let memory = fill(devices)?;
    let waiting = main.submit(job).wait_timeout(MOMENT).unwrap_err().into_inner();
    assert!(!waiting.is_finished());
    drop((memory, other_side_work));
    assert_eq!(waiting.wait_timeout(LONG)??, ENGINE_BYTES);
    Ok(())
}

#[test]
fn worker_waits_for_gpu_work_beside() {
    with_limit(4 * ENGINE_BYTES, |device, []| workers_wait_for_work_beside(&[device]));
}

#[test]
fn workers_on_two_full_devices_wait_for_work_beside() {
    on_simulation(SimulationOptions::new().devices(2).memory(4 * ENGINE_BYTES), |simulation| {
        workers_wait_for_work_beside(simulation.devices())
    });
}

#[test]
fn workers_on_a_really_full_card_wait_for_work_beside() {
    on_device(|device| workers_wait_for_work_beside(&[device]));
}

#[test]
fn wait_for_work_beside_ends_with_the_work() {
    with_deadline(|| {
        let beside = WorkBeside::new();
        let _main_pass = beside.declare(Role::Main);
        beside.wait_for_side_work(Duration::ZERO)?;
        let (first, last) = (beside.declare(Role::Side), beside.declare(Role::Side));
        drop(first);
        assert!(matches!(beside.wait_for_side_work(Duration::ZERO), Err(Error::Timeout { .. })));

        let (report, first_wait) = mpsc::channel();
        let waiter = thread::spawn(move || {
            report.send(beside.wait_for_side_work(MOMENT)).unwrap();
            beside.wait_for_side_work(LONG)
        });
        assert!(matches!(first_wait.recv().unwrap(), Err(Error::Timeout { .. })));
        assert!(!waiter.is_finished());
        thread::spawn(move || drop(last));
        waiter.join().unwrap()
    });
}

#[test]
fn only_a_role_with_work_of_the_other_role_beside_it_waits() {
    with_limit(8 * MIB, |_, [stream]| {
        let beside = WorkBeside::new();
        let _memory = stream.alloc::<u8>(8 * MIB)?;
        let fails = || is_refused(stream.alloc::<u8>(MIB));

        let main_pass = beside.declare(Role::Main);
        assert!(fails(), "this thread has no role");
        assert!(main_pass.run(fails), "there is no side work");
        let side_work = beside.declare(Role::Side);
        assert!(main_pass.run(|| side_work.run(fails)), "the main pass is this very thread");
        assert!(side_work.run(|| stream.try_alloc::<u8>(MIB)).is_err());
        assert!(WorkBeside::new().declare(Role::Side).run(fails), "that main pass is not in this set");
        Ok(())
    });
}

#[test]
fn a_waiter_resumes_as_soon_as_enough_is_free() {
    with_limit(12 * MIB, |device, [stream]| {
        let beside = WorkBeside::new();
        let mut thirds = many(&stream, 3, 4 * MIB)?;
        let (_main_pass, side_work) = (beside.declare(Role::Main), beside.declare(Role::Side));
        let waiter = thread::spawn(move || side_work.run(|| stream.alloc::<u8>(8 * MIB)));

        drop(thirds.remove(0));
        await_waiter(&device);
        assert!(!waiter.is_finished());
        drop(thirds.remove(0));
        waiter.join().unwrap().map(drop)
    });
}

#[test]
fn when_main_and_side_work_wait_for_each_other_the_side_work_fails() {
    with_limit(100 * MIB, |device, []| {
        let (beside, both_hold) = (WorkBeside::new(), Barrier::new(2));
        let outcomes = in_parallel([Role::Main, Role::Side].map(|role| beside.declare(role)), |work| {
            work.run(|| {
                let stream = device.stream()?;
                let _first = stream.alloc::<u8>(40 * MIB)?;
                both_hold.wait();
                Ok(stream.alloc::<u8>(40 * MIB).map(drop))
            })
        })?;
        assert!(matches!(outcomes[..], [Ok(()), Err(Error::OutOfMemory { .. })]), "{outcomes:?}");
        Ok(())
    });
}

#[test]
fn queued_jobs_do_not_hide_a_deadlock() {
    with_limit(8 * MIB, |device, [stream]| {
        let beside = WorkBeside::new();
        let (_memory, main_pass) = (stream.alloc::<u8>(8 * MIB)?, beside.declare(Role::Main));
        let pool = WorkerPool::new(&[device], WorkerPoolOptions::new().role(&beside, Role::Side), Device::stream)?;
        let jobs = [(); 3].map(|()| pool.submit(|stream| stream.alloc::<u8>(MIB)));
        assert!(main_pass.run(|| stream.alloc::<u8>(MIB)).is_err());
        assert!(jobs.into_iter().all(|job| is_refused(job.wait())));
        Ok(())
    });
}

#[test]
fn threads_go_round_robin_over_the_devices_and_build_at_the_start() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let (built, ordinals) = mpsc::channel();
        let build = move |device: &Device| Ok::<_, Error>(built.send(device.id().ordinal()).is_ok());
        let _pool = WorkerPool::new(simulation.devices(), WorkerPoolOptions::new().threads(5), build)?;
        let mut ordinals: Vec<_> = ordinals.try_iter().collect();
        ordinals.sort();
        assert_eq!(ordinals, [0, 0, 0, 1, 1]);

        let failing = WorkerPool::<()>::new(simulation.devices(), WorkerPoolOptions::new(), |_| Err(Error::NotReady));
        assert!(matches!(failing, Err(Error::NotReady)));
        assert!(WorkerPool::new(&[], WorkerPoolOptions::new(), Device::stream).is_err());
        Ok(())
    });
}

#[test]
fn errors_and_panics_come_back_and_a_lost_engine_is_built_again() {
    on_device(|device| {
        let builds = AtomicU32::new(0);
        let build = move |_: &Device| match builds.fetch_add(1, Ordering::SeqCst) {
            0 => Err(Error::NotReady),
            attempt => Ok(attempt),
        };
        let pool = WorkerPool::new(&[device], WorkerPoolOptions::new().lazy(true), build)?;
        let which_engine = || pool.submit(|engine| Ok(*engine)).wait();

        assert!(matches!(which_engine(), Err(Error::NotReady)));
        assert!(matches!(pool.submit::<()>(|_| Err(Error::Abandoned)).wait(), Err(Error::Abandoned)));
        assert_eq!(which_engine()?, 1);
        let panicked = pool.submit::<()>(|_| panic!("out of cheese")).wait();
        assert!(matches!(panicked, Err(Error::JobPanicked { message, .. }) if message == "out of cheese"));
        assert_eq!(which_engine()?, 2);
        Ok(())
    });
}

#[test]
fn dropping_a_pool_runs_its_jobs_and_drops_its_engines() {
    on_device(|device| {
        let done = Arc::new(AtomicU32::new(0));
        let engine = done.clone();
        let pool = WorkerPool::<_>::new(&[device], WorkerPoolOptions::new().threads(2), move |_| Ok(engine.clone()))?;
        for _ in 0..20 {
            drop(pool.submit(|done| Ok(done.fetch_add(1, Ordering::SeqCst))));
        }
        drop(pool);
        assert_eq!((done.load(Ordering::SeqCst), Arc::strong_count(&done)), (20, 1));
        Ok(())
    });
}

#[test]
fn frees_that_side_work_leaves_pending_are_waited_for_however_many_came_before() {
    with_limit(32 * MIB, |device, [side, main]| {
        let beside = WorkBeside::new();
        // Half of every page is free, so the request fits by its bytes but not by its pages.
        let mut halves: Vec<_> = many(&side, 30, MIB)?.into_iter().step_by(2).collect();
        let (side_work, main_pass) = (beside.declare(Role::Side), beside.declare(Role::Main));
        let waiter = thread::spawn(move || main_pass.run(|| main.alloc::<u8>(12 * MIB)));

        for _ in 0..30 {
            let stall = side.stall(LONG)?;
            side.fill(&mut side.alloc::<u8>(1)?, 1)?;
            await_waiter(&device);
            stall.release();
            side.synchronize()?;
            await_waiter(&device);
        }
        side.sleep(MOMENT)?;
        halves.iter_mut().try_for_each(|half| side.fill(half, 1))?;
        drop((halves, side_work));
        waiter.join().unwrap().map(drop)
    });
}
