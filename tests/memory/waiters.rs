//! Requests that wait for memory are served in order, however many there are.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{
    AllocOptions, Buffer, Device, DriverCall, Memory, Result, Role, SimulationOptions, Source, Stream, WorkBeside,
    WorkGuard,
};

use crate::helpers::{calls_during, drop_behind_stall, is_refused, simulated, touch, with_limit, with_streams};
use crate::support::futures::{Wakes, begun, block_on};
use crate::support::{KIB, LONG, MIB, MOMENT, await_waiter, eventually};

const CROWD: usize = 10_000;

/// A stall pins a word.
const FOR_STALLS: usize = 64 * KIB;

/// Either kind of memory under a limit of 8 MiB, with work of both roles declared, so that a request with a role waits.
struct Scene {
    stream: Stream,
    is_pinned: bool,
    main: WorkGuard,
    side: WorkGuard,
}

const PINNED: bool = true;
const ON_DEVICE: bool = false;

type Held = Box<dyn Send>;
type Request<'a> = Pin<Box<dyn Future<Output = Result<Held>> + 'a>>;

impl Scene {
    fn alloc(&self, bytes: usize) -> Result<Held> {
        self.alloc_timeout(bytes, Duration::MAX)
    }

    fn alloc_timeout(&self, bytes: usize, timeout: Duration) -> Result<Held> {
        Ok(match self.is_pinned {
            true => Box::new(self.device().alloc_pinned_timeout::<u8>(bytes, timeout)?),
            false => Box::new(self.stream.alloc_with::<u8>(bytes, AllocOptions::new().timeout(timeout))?),
        })
    }

    async fn alloc_async(&self, bytes: usize) -> Result<Held> {
        Ok(match self.is_pinned {
            true => Box::new(self.device().alloc_pinned_async::<u8>(bytes, Some(&self.main)).await?),
            false => Box::new(self.stream.alloc_async::<u8>(bytes, AllocOptions::new(), Some(&self.main)).await?),
        })
    }

    /// Futures for these sizes, once all of them are waiting.
    fn waiting(&self, sizes: impl IntoIterator<Item = usize>, wakes: &Arc<Wakes>) -> Vec<Request<'_>> {
        let futures = sizes.into_iter().map(|bytes| begun(self.alloc_async(bytes), wakes) as Request<'_>).collect();
        // Requests are first looked at in the order that they came.
        assert!(block_on(self.alloc_async(9 * MIB)).is_err());
        futures
    }

    fn device(&self) -> &Device {
        self.stream.device()
    }
}

fn in_scene(is_pinned: bool, test: fn(&Scene) -> Result<()>) {
    with_limit(8 * MIB, move |device, [stream]| {
        device.pinned_pool().set_limit(Some(8 * MIB))?;
        let beside = WorkBeside::new();
        test(&Scene { stream, is_pinned, main: beside.declare(Role::Main), side: beside.declare(Role::Side) })
    });
}

/// On simulated devices the two run side by side, since these tests spend most of their time waiting.
fn in_both_memories(test: fn(&Scene) -> Result<()>) {
    thread::scope(|scope| {
        scope.spawn(|| in_scene(PINNED, test));
        in_scene(ON_DEVICE, test);
    });
}

/// A task that is polled as soon as it is woken, as by an executor with idle cores.
struct Busy(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

impl Wake for Busy {
    fn wake(self: Arc<Self>) {
        let (waker, mut task) = (Waker::from(self.clone()), self.0.lock().unwrap());
        task.take_if(|task| task.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    }
}

#[test]
fn a_future_that_waits_for_memory_is_not_starved_by_newer_ones() {
    const MOST: usize = 20_000;
    in_scene(ON_DEVICE, |scene| {
        let held = scene.alloc(6 * MIB)?;
        let waiting = begun(scene.alloc_async(6 * MIB), &Arc::default());
        let served = Arc::new(AtomicUsize::new(0));
        for _ in 0..16 {
            let (device, served) = (scene.device().clone(), served.clone());
            let task = async move {
                while device.alloc_pinned_async::<u8>(64, None).await.is_ok() && served.fetch_add(1, SeqCst) < MOST {}
            };
            Arc::new(Busy(Mutex::new(Some(Box::pin(task))))).wake();
        }
        eventually(|| served.load(SeqCst) >= 100);
        drop(held);
        let before = served.load(SeqCst);
        block_on(waiting)?;
        let overtook = served.swap(MOST, SeqCst) - before;
        assert!(overtook < MOST / 4, "{overtook} later requests went first");
        eventually(|| Arc::strong_count(&served) == 1);
        Ok(())
    });
}

#[test]
fn freed_memory_goes_to_those_who_wait_and_not_to_a_newer_request() {
    in_both_memories(|scene| {
        for newer in [6 * MIB, 4 * MIB] {
            let held = scene.alloc(6 * MIB)?;
            let future = scene.waiting([6 * MIB], &Arc::default()).remove(0);
            drop(held);
            assert!(scene.alloc_timeout(newer, Duration::ZERO).is_err());
            let held = block_on(future)?;

            thread::scope(|scope| {
                let thread = scope.spawn(|| scene.main.run(|| scene.alloc(6 * MIB)));
                (0..3).for_each(|_| await_waiter(scene.device()));
                drop(held);
                assert!(scene.alloc_timeout(newer, Duration::ZERO).is_err());
                thread.join().unwrap().map(drop)
            })?;
        }
        Ok(())
    });
}

#[test]
fn futures_are_served_in_the_order_that_they_came_and_each_free_wakes_only_one() {
    in_both_memories(|scene| {
        for step in [0, 1] {
            let (mut held, wakes) = (scene.alloc(6 * MIB)?, Arc::default());
            let futures = scene.waiting((0..1000).map(|number| 6 * MIB - number * step), &wakes);
            for (served, future) in futures.into_iter().enumerate() {
                assert_eq!(wakes.count(), served);
                drop(held);
                eventually(|| wakes.count() > served);
                held = block_on(future)?;
            }
        }
        Ok(())
    });
}

/// Each poll of a waiting request checks the device's health.
const POLL: DriverCall = DriverCall::Other;

#[test]
fn freed_memory_reaches_its_waiter_without_polling_the_thousands_before_it() {
    in_both_memories(|scene| {
        for step in [0, 1] {
            let (_most, mut held) = (scene.alloc(6 * MIB)?, Some(scene.alloc(2 * MIB)?));
            let sizes = (0..CROWD).map(|number| 4 * MIB + number * step).chain([2 * MIB]);
            let mut crowd = scene.waiting(sizes, &Arc::default());
            // One lucky moment would prove nothing.
            for _ in 0..5 {
                let future = crowd.pop().unwrap();
                let polls = calls_during(scene.device(), POLL, || {
                    held = None;
                    block_on(future).map(|memory| held = Some(memory))
                })?;
                assert!(polls < CROWD / 10, "{polls} polls");
                crowd.extend(scene.waiting([2 * MIB], &Arc::default()));
            }
        }
        Ok(())
    });
}

#[test]
fn a_timeout_ends_a_request_without_polling_the_thousands_before_it() {
    in_scene(ON_DEVICE, |scene| {
        let (_held, wakes) = (scene.alloc(6 * MIB)?, Arc::default());
        for step in [0, 1] {
            let _crowd = scene.waiting((0..CROWD).map(|number| 4 * MIB + number * step), &wakes);
            let late =
                scene.stream.alloc_async::<u8>(4 * MIB, AllocOptions::new().timeout(MOMENT / 10), Some(&scene.main));
            let polls = calls_during(scene.device(), POLL, || {
                assert!(is_refused(block_on(late)));
                Ok(())
            })?;
            assert!(polls < CROWD / 2 && wakes.count() == 0, "{polls} polls");
        }
        Ok(())
    });
}

#[test]
fn a_future_that_a_count_shows_cannot_fit_makes_no_attempt() {
    simulated(SimulationOptions::new().memory(8 * MIB), |device, [stream]| {
        let late = AllocOptions::new().source(Source::Plain).timeout(Duration::ZERO);
        let (_held, before) = (block_on(stream.alloc_async::<u8>(6 * MIB, late, None))?, device.driver_calls());
        assert!(is_refused(block_on(stream.alloc_async::<u8>(4 * MIB, late, None))));
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Allocate), 0);
        Ok(())
    });
}

#[test]
fn a_large_request_is_not_starved_by_a_stream_of_small_ones() {
    in_both_memories(|scene| {
        for (work, timeout) in
            [(&scene.main, Duration::MAX), (&scene.side, Duration::MAX), (&scene.main, Duration::ZERO)]
        {
            let (granted, is_served) = (AtomicUsize::new(0), AtomicBool::new(false));
            // Each small buffer is kept until there is a newer one, or for a while. So left alone they never leave room.
            let churn = || {
                while !is_served.load(SeqCst) {
                    let Ok(_small) = scene.alloc_timeout(2 * MIB, timeout) else { continue };
                    let (latest, start) = (granted.fetch_add(1, SeqCst) + 1, Instant::now());
                    eventually(|| granted.load(SeqCst) > latest || start.elapsed() > MOMENT / 2);
                }
            };
            thread::scope(|scope| {
                (0..3).for_each(|_| _ = scope.spawn(churn));
                eventually(|| granted.load(SeqCst) > 10);
                let large = work.run(|| scene.alloc(8 * MIB));
                is_served.store(true, SeqCst);
                large.map(drop)
            })?;
        }
        Ok(())
    });
}

/// Awaits 8 MiB ahead of `count` requests for 2 MiB, and adds one for each that is served. Each of those keeps its memory until
/// the next has some, or for a while, so left alone they never leave room. Returns how many of them were served first.
fn overtaken_by_small_ones(scene: &Scene, count: usize) -> Result<usize> {
    let (mut held, wakes) = (Some(scene.alloc(2 * MIB)?), Arc::<Wakes>::default());
    let rest = scene.alloc(6 * MIB)?;
    let (large, small) = (begun(scene.alloc_async(8 * MIB), &wakes), || scene.alloc_async(2 * MIB));
    let mut smalls: VecDeque<_> = (0..count).map(|_| begun(small(), &Arc::default())).collect();
    drop(rest);
    block_on(async {
        let mut served = 0;
        while wakes.count() == 0 {
            let next = tokio::time::timeout(MOMENT / 2, &mut smalls[0]).await;
            held = next.ok().transpose()?;
            if held.is_some() {
                smalls.pop_front();
                smalls.push_back(begun(small(), &Arc::default()));
                tokio::time::sleep(MOMENT / 50).await;
                served += 1;
            }
        }
        large.await.map(|_| served)
    })
}

#[test]
fn a_large_request_is_not_starved_by_small_ones_that_are_always_waiting() {
    in_both_memories(|scene| {
        let overtaken = overtaken_by_small_ones(scene, CROWD)?;
        assert!(overtaken < CROWD / 2, "{overtaken} later requests went first");
        Ok(())
    });
}

#[test]
fn a_large_request_is_not_starved_behind_an_older_one_that_can_never_fit() {
    in_both_memories(|scene| {
        scene.device().set_memory_limit(Some(10 * MIB))?;
        scene.device().pinned_pool().set_limit(Some(10 * MIB))?;
        let _held = scene.alloc(2 * MIB)?;
        let _oldest = begun(scene.alloc_async(10 * MIB), &Arc::default());
        overtaken_by_small_ones(scene, 500).map(drop)
    });
}

/// Each of the futures for `sizes` gets its memory when the one before drops its own, with work of about `delay` still on it.
fn are_served_in_order<M: Memory, F: Future<Output = Result<Buffer<u8, M>>>>(
    stream: &Stream,
    delay: Duration,
    mut sizes: impl Iterator<Item = usize>,
    alloc: impl Fn(usize) -> F,
) -> Result<()> {
    let (mut held, wakes) = (block_on(alloc(sizes.next().unwrap()))?, Arc::default());
    let futures: Vec<_> = sizes.map(|bytes| begun(alloc(bytes), &wakes)).collect();
    for (served, future) in futures.into_iter().enumerate() {
        stream.sleep(delay).and_then(|()| touch(stream, &mut held))?;
        drop(held);
        eventually(|| wakes.count() > served);
        held = block_on(future)?;
        assert_eq!(wakes.count(), served + 1);
    }
    Ok(())
}

#[test]
fn a_free_that_was_pending_goes_to_the_oldest_request_whatever_their_sizes() {
    in_scene(PINNED, |Scene { stream, main, .. }| {
        stream.device().pinned_pool().set_limit(Some(MIB))?;
        let pinned = |bytes| stream.device().alloc_pinned_async(bytes, Some(main));
        are_served_in_order(stream, MOMENT / 50, (0..=100).map(|_| MIB), pinned)?;
        are_served_in_order(stream, MOMENT / 10, (0..=40).map(|number| MIB - number * 10 * KIB), pinned)?;
        let plain = |bytes| stream.alloc_async(bytes, AllocOptions::new().source(Source::Plain), Some(main));
        are_served_in_order(stream, MOMENT / 10, (0..=40).map(|number| 6 * MIB - number * KIB), plain)
    });
}

#[test]
fn a_free_that_was_pending_is_not_taken_by_a_newer_request_as_its_work_ends() {
    with_streams(|device, [stream]| {
        device.pinned_pool().set_limit(Some(MIB + FOR_STALLS))?;
        let mut held = device.alloc_pinned::<u8>(MIB)?;
        for _ in 0..10 {
            let stall = drop_behind_stall(&stream, [held])?;
            let older = begun(device.alloc_pinned_async::<u8>(MIB, None), &Arc::default());
            (0..3).for_each(|_| await_waiter(&device));
            stall.release();
            stream.synchronize()?;
            assert!(device.alloc_pinned_timeout::<u8>(MIB, Duration::ZERO).is_err());
            held = block_on(older)?;
        }
        Ok(())
    });
}

#[test]
fn a_request_that_waits_for_a_stalled_free_holds_up_none_that_waits_for_another() {
    with_streams(|device, [stalled, other]| {
        device.pinned_pool().set_limit(Some(8 * MIB + FOR_STALLS))?;
        let _long = drop_behind_stall(&stalled, [device.alloc_pinned(6 * MIB)?])?;
        let brief = drop_behind_stall(&other, [device.alloc_pinned(2 * MIB)?])?;
        let [_older, newer] =
            [6 * MIB, 2 * MIB].map(|it| begun(device.alloc_pinned_async::<u8>(it, None), &Arc::default()));
        (0..10).for_each(|_| await_waiter(&device));
        brief.release();
        block_on(newer).map(|_| assert!(!stalled.query().unwrap()))
    });
}

#[test]
fn a_waiter_gets_a_pinned_buffer_of_its_size_as_it_is_while_another_stream_is_stalled() {
    in_scene(PINNED, |scene| {
        scene.device().pinned_pool().set_limit(Some(2 * MIB))?;
        let (held, _stall) = (scene.alloc(MIB + 5 * KIB)?, scene.stream.stall(LONG)?);
        let waiting = begun(scene.alloc_async(MIB + 5 * KIB), &Arc::default());
        await_waiter(scene.device());
        drop(held);
        block_on(waiting).map(|_| assert!(!scene.stream.query().unwrap()))
    });
}

#[test]
fn a_request_that_can_never_fit_holds_up_none_that_does() {
    in_both_memories(|scene| {
        let _held = scene.alloc(4 * MIB)?;
        let _crowd = scene.waiting([6 * MIB; CROWD], &Arc::default());
        (0..1000).try_for_each(|_| scene.alloc(2 * MIB).and_then(|_| block_on(scene.alloc_async(2 * MIB))).map(drop))
    });
}

#[test]
fn cancelled_and_forgotten_futures_hold_up_no_later_request() {
    in_both_memories(|scene| {
        let held = scene.alloc(6 * MIB)?;
        let [forgotten, cancelled] = [(); 2].map(|()| scene.waiting([6 * MIB; 1000], &Arc::default()));
        std::mem::forget(forgotten);
        drop((cancelled, held));
        block_on(scene.alloc_async(6 * MIB)).map(drop)
    });
}

#[test]
fn futures_can_be_awaited_in_another_order_than_they_are_served_in() {
    in_both_memories(|scene| {
        let held = scene.alloc(6 * MIB)?;
        let futures = scene.waiting([6 * MIB; 3], &Arc::default());
        drop(held);
        futures.into_iter().rev().try_for_each(|future| block_on(future).map(drop))
    });
}

#[test]
fn thousands_of_requests_fail_when_the_work_that_they_wait_for_ends() {
    with_limit(8 * MIB, |_, [stream]| {
        let (beside, wakes) = (WorkBeside::new(), Arc::default());
        let (_held, side) = (stream.alloc::<u8>(6 * MIB)?, beside.declare(Role::Side));
        let passes: Vec<_> = (0..CROWD).map(|_| beside.declare(Role::Main)).collect();
        let wait = |pass| begun(stream.alloc_async::<u8>(4 * MIB, AllocOptions::new(), Some(pass)), &wakes);
        let crowd: Vec<_> = passes.iter().map(wait).collect();
        drop(side);
        block_on(async {
            for future in crowd {
                assert!(is_refused(future.await));
            }
        });
        Ok(())
    });
}
