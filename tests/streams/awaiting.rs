//! The future of each wait, under tokio.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fs, thread};

use tidegate::{
    AllocOptions, ContextProgress, CpuGpuEvent, Device, DriverCall, Error, Result, Role, SimulationOptions, Stream,
    WorkBeside, WorkerPool, WorkerPoolOptions,
};
use tokio::time::timeout;

use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::futures::block_on;
use crate::support::{LONG, MIB, MOMENT, eventually, on_device, on_device_in_child};

type Wait<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

fn boxed<'a, T>(future: impl Future<Output = Result<T>> + Send + 'a) -> Wait<'a> {
    Box::pin(async { future.await.map(drop) })
}

/// Gives `test` one future of each kind. None can end before the stream's work so far has, and the closure that `test`
/// also gets has been called.
fn with_each_wait(
    stream: &Stream,
    test: impl FnOnce(Vec<Wait<'_>>, Box<dyn FnOnce() + '_>) -> Result<()>,
) -> Result<()> {
    let (device, other) = (stream.device(), stream.device().stream()?);
    let (mut small, large) = (stream.alloc::<u8>(1)?, stream.alloc::<u8>(9 * MIB)?);
    let [mut read, mut written] = [device.alloc_pinned(1)?, device.alloc_pinned(1)?];
    stream.fill(&mut small, 1)?;
    stream.copy(&small, &mut read)?;
    stream.copy(&small, &mut written)?;
    let (mut layers, progress) = ContextProgress::pair(device, 2);
    let (mut recorder, mut event) = CpuGpuEvent::pair(device);
    layers.record(0, stream)?;
    let (recorded, check) = (stream.record_timed_event()?, stream.verify_fill(&small, 1)?);
    let pool = WorkerPool::new(std::slice::from_ref(device), WorkerPoolOptions::new(), |_| Ok(()))?;
    let (go, gone) = std::sync::mpsc::channel::<()>();

    // Only side work has the memory for another.
    device.set_memory_limit(Some(32 * MIB))?;
    let (beside, hog) = (WorkBeside::new(), other.alloc::<u8>(16 * MIB)?);
    let (main_pass, side_work) = (beside.declare(Role::Main), beside.declare(Role::Side));
    let waits = vec![
        boxed(stream.synchronize_async()),
        boxed(recorded.synchronize_async()),
        boxed(progress.wait_async(0)),
        boxed(progress.wait_async(1)),
        boxed(progress.wait_on_async(1, &other)),
        boxed(event.wait_async(&other)),
        boxed(stream.download_async(&small)),
        boxed(stream.download_async(&large)),
        boxed(read.read_async()),
        boxed(written.write_async()),
        boxed(check.wait_async()),
        boxed(other.alloc_async::<u8>(16 * MIB, AllocOptions::new(), Some(&main_pass))),
        boxed(pool.submit(move |()| Ok(gone.recv())).wait_async()),
    ];
    let release = || {
        _ = (layers.record(1, stream), recorder.record(stream));
        drop((hog, side_work, go));
    };
    test(waits, Box::new(release))
}

#[test]
fn every_wait_is_pending_until_its_time_and_then_wakes_its_task() {
    on_streams(|_, [stream]| {
        // Pinning can wait for a running kernel.
        drop([stream.download(&stream.alloc::<u8>(4 * MIB)?)?, stream.download(&stream.alloc::<u8>(1)?)?]);
        let stall = stream.stall(LONG)?;
        with_each_wait(&stream, |mut waits, release| {
            block_on(async {
                for (number, wait) in waits.iter_mut().enumerate() {
                    assert!(timeout(MOMENT / 10, wait).await.is_err(), "wait {number} ended too soon");
                }
                drop(stall);
                release();
                for wait in waits {
                    wait.await?;
                }
                Ok(())
            })
        })
    });
}

#[test]
fn a_future_can_be_dropped_after_any_number_of_polls_and_leaves_nothing_behind() {
    on_device(|device| {
        for polls in 0..8 {
            let stream = device.stream()?;
            stream.sleep(MOMENT / 10)?;
            with_each_wait(&stream, |waits, release| {
                // The first poll needs no wake, so it can come while there is most to wait for.
                if polls != 1 {
                    release();
                }
                for mut wait in waits {
                    // Each poll but the first is for a wake, so each stops at another await.
                    let mut left = polls;
                    block_on(poll_fn(|context| {
                        let is_over = left == 0 || wait.as_mut().poll(context)?.is_ready() || left == 1;
                        left = if is_over { 0 } else { left - 1 };
                        if is_over { Poll::Ready(Ok::<_, Error>(())) } else { Poll::Pending }
                    }))?;
                }
                Ok(())
            })?;
            device.synchronize()?;
            assert_eq!((device.memory_stats().live_bytes, device.pinned_pool().stats().in_use_bytes), (0, 0));
        }
        Ok(())
    });
}

#[test]
fn a_poll_makes_no_driver_call() {
    on_simulated_streams(SimulationOptions::new(), |_, [stream]| {
        let jam = Arc::new(Barrier::new(2));
        let (stall, jammer, in_body) = (stream.stall(LONG)?, stream.device().stream()?, jam.clone());
        with_each_wait(&stream, |mut waits, release| {
            // While a body runs, the simulation has no time for any driver call.
            jammer.borrow_raw(|scope| scope.simulate(move |_| _ = (in_body.wait(), in_body.wait())))?;
            jam.wait();
            let polled = waits.iter_mut().map(|wait| wait.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            let ready = polled.filter(Poll::is_ready).count();
            jam.wait();
            assert_eq!(ready, 0);
            drop(stall);
            release();
            waits.into_iter().try_for_each(block_on)
        })
    });
}

#[test]
fn a_fault_ends_every_wait_for_the_device() {
    on_simulated_streams(SimulationOptions::new(), |simulation, [stream]| {
        let _stall = stream.stall(LONG)?;
        with_each_wait(&stream, |mut waits, release| {
            let job = waits.pop().unwrap();
            waits.iter_mut().for_each(|wait| assert!(block_on(async { timeout(Duration::ZERO, wait).await }).is_err()));
            simulation.raise_fault(stream.device())?;
            waits.into_iter().for_each(|wait| assert!(matches!(block_on(wait), Err(Error::Fault { .. }))));
            release();
            block_on(job)
        })
    });
}

#[test]
fn futures_fail_as_the_blocking_forms_do() {
    on_streams(|device, [stream]| {
        block_on(async {
            let (layers, progress) = ContextProgress::pair(&device, 1);
            let (recorder, mut event) = CpuGpuEvent::pair(&device);
            assert!(matches!(progress.wait_async(1).await, Err(Error::NoSuchLayer { .. })));
            let outcomes =
                tokio::join!(progress.wait_async(0), event.wait_async(&stream), async { drop((layers, recorder)) });
            assert!(matches!(outcomes, (Err(Error::Abandoned), Err(Error::Abandoned), ())));

            device.set_memory_limit(Some(8 * MIB))?;
            let (_hog, beside) = (stream.alloc::<u8>(6 * MIB)?, WorkBeside::new());
            let (main_pass, side_work) = (beside.declare(Role::Main), beside.declare(Role::Side));
            let alloc = |options, work| stream.alloc_async::<u8>(4 * MIB, options, work);
            assert!(matches!(alloc(AllocOptions::new(), None).await, Err(Error::OutOfMemory { .. })));
            let timed = alloc(AllocOptions::new().timeout(MOMENT), Some(&main_pass));
            assert!(matches!(timed.await, Err(Error::OutOfMemory { .. })));
            // Each waits for the other, so side work gives way.
            let mut main = pin!(alloc(AllocOptions::new(), Some(&main_pass)));
            tokio::select! {
                _ = &mut main => panic!("the main pass gave way"),
                side = alloc(AllocOptions::new(), Some(&side_work)) => assert!(matches!(side, Err(Error::OutOfMemory { .. }))),
            }

            device.pinned_pool().set_limit(Some(MIB))?;
            let pinned = device.alloc_pinned_async::<u8>(2 * MIB, None);
            assert!(matches!(pinned.await, Err(Error::OutOfPinnedMemory { .. })));
            let pool = WorkerPool::new(std::slice::from_ref(&device), WorkerPoolOptions::new(), Device::stream)?;
            let job = pool.submit::<()>(|_| panic!("on purpose"));
            assert!(matches!(job.wait_async().await, Err(Error::JobPanicked { .. })));
            Ok(())
        })
    });
}

#[test]
fn a_cancelled_wait_does_not_use_up_a_record() {
    on_streams(|device, [stream]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        for _ in 0..100 {
            recorder.record(&stream)?;
            let outcome = pin!(event.wait_async(&stream)).poll(&mut Context::from_waker(Waker::noop()))?;
            assert_eq!(event.is_recorded(), outcome.is_pending());
            if outcome.is_pending() {
                block_on(event.wait_async(&stream))?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_graphs_layer_is_awaited_exactly() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 2);
        let (graph, stall) = stream.capture(|stream| {
            recorder.record(0, stream)?;
            let stall = stream.stall(LONG)?;
            recorder.record(1, stream).map(|()| stall)
        })?;
        stream.replay_pass(&graph, &mut recorder)?;
        block_on(async {
            let mut later = pin!(progress.wait_async(1));
            assert!(timeout(MOMENT, &mut later).await.is_err());
            progress.wait_async(0).await?;
            stall.release();
            later.await
        })
    });
}

fn reactors() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    fs::read_dir("/proc/self/task").unwrap().flatten().map(name).filter(|name| name.trim() == "tidegate-async").count()
}

#[test]
fn ten_thousand_futures_take_one_thread_which_goes_with_them() {
    on_device_in_child(|device| {
        let streams = (0..8).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
        let stalls = streams.iter().map(|stream| stream.stall(LONG)).collect::<Result<Vec<_>>>()?;
        assert_eq!(reactors(), 0);
        block_on(async {
            let mut tasks = tokio::task::JoinSet::new();
            streams.iter().cycle().take(10_000).for_each(|stream| _ = tasks.spawn(stream.synchronize_async()));
            tokio::time::sleep(MOMENT).await;
            eventually(|| reactors() == 1);
            assert!(tasks.try_join_next().is_none());
            drop(stalls);
            tasks.join_all().await.into_iter().collect::<Result<()>>()
        })?;
        eventually(|| reactors() == 0);
        let before = device.driver_calls();
        thread::sleep(MOMENT);
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::QueryEvent), 0);
        Ok(())
    });
}
