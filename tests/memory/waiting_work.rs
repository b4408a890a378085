//! A main pass that awaits side work with no room ends as one that blocks does: the side work fails.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::thread;

use tidegate::{
    AllocOptions, Buffer, Device, Error, Job, Result, Role, Stream, WorkBeside, WorkGuard, WorkerPool,
    WorkerPoolOptions,
};

use crate::helpers::{is_refused, with_limit};
use crate::support::futures::{begun, block_on, poll};
use crate::support::{MIB, await_waiter};

/// A main pass that has 6 of 8 MiB, and a pool of side work.
struct Scene {
    main: WorkGuard,
    held: Option<Buffer<u8>>,
    pool: WorkerPool<Stream>,
    beside: WorkBeside,
    stream: Stream,
}

impl Scene {
    fn job_with_no_room(&self) -> Job<()> {
        self.pool.submit(|stream| stream.alloc::<u8>(6 * MIB).map(drop))
    }
}

fn in_scene(test: impl FnOnce(Scene) -> Result<()> + Send + 'static) {
    with_limit(8 * MIB, |device, [stream]| {
        let beside = WorkBeside::new();
        let options = WorkerPoolOptions::new().threads(2).role(&beside, Role::Side);
        let pool = WorkerPool::new(&[device], options, Device::stream)?;
        test(Scene { main: beside.declare(Role::Main), held: Some(stream.alloc(6 * MIB)?), pool, beside, stream })
    });
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>) {
    let outcome = outcome.map(drop);
    assert!(matches!(outcome, Err(Error::OutOfMemory { .. } | Error::OutOfPinnedMemory { .. })), "{outcome:?}");
}

/// Polls `future` inside `work`, as a wrapper does that makes a task part of it.
async fn inside<F: Future + ?Sized>(work: &WorkGuard, mut future: Pin<Box<F>>) -> F::Output {
    std::future::poll_fn(|context| work.run(|| future.as_mut().poll(context))).await
}

#[test]
fn a_main_pass_that_awaits_a_side_job_with_no_room_gets_its_error() {
    in_scene(|scene| {
        assert_refused(scene.main.run(|| scene.job_with_no_room().wait()));
        assert_refused(scene.main.run(|| block_on(scene.job_with_no_room().wait_async())));
        assert_refused(block_on(scene.job_with_no_room().wait_async_in(&scene.main)));
        Ok(())
    });
}

#[test]
fn a_main_pass_that_awaits_many_side_jobs_in_any_order_gets_all_their_errors() {
    in_scene(|scene| {
        scene.main.run(|| {
            let jobs: Vec<_> = (0..100).map(|_| scene.job_with_no_room()).collect();
            jobs.into_iter().rev().for_each(|job| assert_refused(block_on(job.wait_async())));
            block_on(async {
                let together: tokio::task::JoinSet<_> =
                    (0..100).map(|_| scene.job_with_no_room().wait_async()).collect();
                together.join_all().await.into_iter().for_each(assert_refused);
            });
        });
        Ok(())
    });
}

#[test]
fn a_side_pool_whose_engine_has_no_room_can_be_made_waited_for_and_dropped_inside_a_main_pass() {
    in_scene(|scene| {
        let options = WorkerPoolOptions::new().threads(2).role(&scene.beside, Role::Side);
        let engine = |device: &Device| device.stream()?.alloc::<u8>(6 * MIB);
        let pool = |is_lazy| WorkerPool::new(&[scene.stream.device().clone()], options.clone().lazy(is_lazy), engine);
        scene.main.run(|| {
            assert!(is_refused(pool(false)));
            let pool = pool(true)?;
            assert!(is_refused(pool.submit(|_| Ok(())).wait()));
            assert!(is_refused(block_on(pool.submit(|_| Ok(())).wait_async())));
            let jobs = [(); 3].map(|()| pool.submit(|_| Ok(())));
            drop(pool);
            assert!(jobs.into_iter().all(|job| is_refused(job.wait())));
            Ok(())
        })
    });
}

#[test]
fn a_task_that_moves_between_threads_takes_its_wait_along() {
    in_scene(|scene| {
        let (go, gone) = mpsc::channel::<()>();
        let job = scene.pool.submit(move |stream| (gone.recv(), stream.alloc::<u8>(6 * MIB)).1.map(drop));
        let task = begun(inside(&scene.main, Box::pin(job.wait_async())), &Arc::default());
        drop(go);
        assert_refused(thread::scope(|scope| scope.spawn(|| block_on(task)).join().unwrap()));
        Ok(())
    });
}

#[test]
fn a_thread_no_longer_counts_as_waiting_once_its_future_has_moved_on_or_been_dropped() {
    for is_dropped in [false, true] {
        in_scene(move |mut scene| {
            // Side work that nobody has entered counts as running, so nothing fails while this lives.
            let (slow, held) = (scene.beside.declare(Role::Side), scene.held.take());
            let (first, second) = (scene.job_with_no_room(), scene.job_with_no_room());
            scene.main.run(|| {
                let mut future = begun(first.wait_async(), &Arc::default());
                let poll_elsewhere = move || poll(&mut future, &Arc::default()).is_pending().then_some(future);
                let moved = (!is_dropped).then(move || thread::spawn(poll_elsewhere).join().unwrap().unwrap());
                drop(slow);
                (0..10).for_each(|_| await_waiter(scene.stream.device()));
                assert!(!second.is_finished());
                // A poll on this thread would make it count again.
                let is_pending = move || moved.is_none_or(|mut moved| poll(&mut moved, &Arc::default()).is_pending());
                assert!(thread::spawn(is_pending).join().unwrap());
                drop(held);
            });
            second.wait()
        });
    }
}

#[test]
fn side_work_gives_way_to_a_main_pass_whose_thread_awaits_memory() {
    in_scene(|scene| {
        let (holds, is_holding) = mpsc::channel();
        let job = scene.pool.submit(move |stream| {
            let _rest = stream.alloc::<u8>(2 * MIB)?;
            holds.send(()).unwrap();
            stream.alloc::<u8>(2 * MIB).map(drop)
        });
        is_holding.recv().unwrap();
        scene.main.run(|| block_on(scene.stream.alloc_async::<u8>(2 * MIB, AllocOptions::new(), Some(&scene.main))))?;
        assert_refused(job.wait());
        Ok(())
    });
}

#[test]
fn a_side_job_that_awaits_memory_gives_way_to_a_main_pass_that_waits_for_it() {
    in_scene(|scene| {
        let side = Arc::new(scene.beside.declare(Role::Side));
        let job = scene.pool.submit(move |stream| {
            block_on(stream.alloc_async::<u8>(6 * MIB, AllocOptions::new(), Some(&side))).map(drop)
        });
        assert_refused(scene.main.run(|| block_on(job.wait_async())));
        Ok(())
    });
}

#[test]
fn side_work_gives_way_among_thousands_of_waiting_futures_of_any_sizes() {
    in_scene(|scene| {
        let (side, wakes) = (scene.beside.declare(Role::Side), Arc::default());
        let wait = |bytes, work| begun(scene.stream.alloc_async::<u8>(bytes, AllocOptions::new(), Some(work)), &wakes);
        let slow = scene.beside.declare(Role::Side);
        let mut mains: Vec<_> = (0..2000).map(|number| wait(4 * MIB + number, &scene.main)).collect();
        let sides: Vec<_> = (0..2000).map(|number| wait(5 * MIB + number, &side)).collect();
        drop(slow);
        block_on(async {
            for future in sides {
                assert_refused(future.await);
            }
        });
        assert!(mains.iter_mut().all(|future| poll(future, &wakes).is_pending()), "the main pass gave way");
        Ok(())
    });
}

#[test]
fn side_work_does_not_give_way_while_the_job_that_is_waited_for_has_a_thread_to_run_on() {
    in_scene(|mut scene| {
        let held = scene.held.take();
        let large = scene.job_with_no_room();
        scene.main.run(|| {
            // The pool's other thread is outside its work while it drops the result of a job that nobody waits for.
            struct Slow(Device);
            impl Drop for Slow {
                fn drop(&mut self) {
                    (0..10).for_each(|_| await_waiter(&self.0));
                }
            }
            let (go, gone) = mpsc::channel::<()>();
            drop(scene.pool.submit(move |stream| Ok((gone.recv(), Slow(stream.device().clone())))));
            let small = scene.pool.submit(|_| Ok(()));
            drop(go);
            small.wait().map(|()| drop(held))
        })?;
        large.wait()
    });
}

#[test]
fn side_work_gives_way_when_its_requests_for_pinned_memory_differ_by_less_than_a_page() {
    in_scene(|scene| {
        let (device, side) = (scene.stream.device(), scene.beside.declare(Role::Side));
        device.pinned_pool().set_limit(Some(1_000_000))?;
        let _held = device.alloc_pinned::<u8>(MIB / 2)?;
        let room = 1_000_000 - MIB / 2;
        let wait = |bytes, work| begun(device.alloc_pinned_async::<u8>(bytes, Some(work)), &Arc::default());
        let (sides, _main) = ([wait(room + 1, &side), wait(room - 1, &side)], wait(MIB / 2, &scene.main));
        sides.into_iter().for_each(|future| assert_refused(block_on(future)));
        Ok(())
    });
}
