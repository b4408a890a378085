//! Requests that wait for memory are served in order, however many there are.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{
    AllocOptions, Buffer, Device, DriverCall, Error, Result, Role, SimulationOptions, Source, Stream, WorkBeside,
    WorkGuard,
};

use crate::support::futures::{Wakes, begun, block_on};
use crate::support::{KIB, LONG, MIB, MOMENT, await_waiter, eventually, on_device, on_simulation};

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

type Memory = Box<dyn Send>;
type Request<'a> = Pin<Box<dyn Future<Output = Result<Memory>> + 'a>>;

impl Scene {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        self.alloc_timeout(bytes, Duration::MAX)
    }

    fn alloc_timeout(&self, bytes: usize, timeout: Duration) -> Result<Memory> {
        Ok(match self.is_pinned {
            true => Box::new(self.device().alloc_pinned_timeout::<u8>(bytes, timeout)?),
            false => Box::new(self.stream.alloc_with::<u8>(bytes, AllocOptions::new().timeout(timeout))?),
        })
    }

    async fn alloc_async(&self, bytes: usize) -> Result<Memory> {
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

/// On simulated devices the two run side by side, since these tests spend most of their time waiting.
fn in_both_memories(test: fn(&Scene) -> Result<()>) {
    let run = |is_pinned| {
        on_device(move |device| {
            device.set_memory_limit(Some(8 * MIB))?;
            device.pinned_pool().set_limit(Some(8 * MIB))?;
            let (stream, beside) = (device.stream()?, WorkBeside::new());
            test(&Scene { stream, is_pinned, main: beside.declare(Role::Main), side: beside.declare(Role::Side) })
        });
    };
    thread::scope(|scope| {
        scope.spawn(|| run(true));
        run(false);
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
    on_device(|device| {
        device.set_memory_limit(Some(8 * MIB))?;
        let (stream, beside) = (device.stream()?, WorkBeside::new());
        let (held, main, _side) =
            (stream.alloc::<u8>(6 * MIB)?, beside.declare(Role::Main), beside.declare(Role::Side));
        let waiting = begun(stream.alloc_async::<u8>(6 * MIB, AllocOptions::new(), Some(&main)), &Arc::default());
        let served = Arc::new(AtomicUsize::new(0));
        for _ in 0..16 {
            let (device, served) = (device.clone(), served.clone());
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

#[test]
fn futures_that_wait_for_a_pending_free_are_served_in_order_too() {
    on_device(|device| {
        let (stream, beside, wakes) = (device.stream()?, WorkBeside::new(), Arc::default());
        let (main, _side) = (beside.declare(Role::Main), beside.declare(Role::Side));
        device.pinned_pool().set_limit(Some(MIB))?;
        let mut held = device.alloc_pinned::<u8>(MIB)?;
        let futures: Vec<_> =
            (0..100).map(|_| begun(device.alloc_pinned_async::<u8>(MIB, Some(&main)), &wakes)).collect();
        for (served, future) in futures.into_iter().enumerate() {
            stream.sleep(MOMENT / 50).and_then(|()| stream.fill(&mut held.view_mut(..1)?, 0))?;
            drop(held);
            eventually(|| wakes.count() > served);
            held = block_on(future)?;
            assert_eq!(wakes.count(), served + 1);
        }
        Ok(())
    });
}

/// How often the waiting requests have polled during `work`. Each poll checks the device's health.
fn polls_during(device: &Device, work: impl FnOnce()) -> u64 {
    let before = device.driver_calls();
    work();
    device.driver_calls().since(&before).of(DriverCall::Other)
}

#[test]
fn freed_memory_reaches_its_waiter_without_polling_the_thousands_before_it() {
    in_both_memories(|scene| {
        for step in [0, 1] {
            let (_most, rest) = (scene.alloc(6 * MIB)?, scene.alloc(2 * MIB)?);
            let sizes = (0..CROWD).map(|number| 4 * MIB + number * step).chain([2 * MIB]);
            let mut crowd = scene.waiting(sizes, &Arc::default());
            // One lucky moment would prove nothing.
            let mut held = Some(rest);
            for _ in 0..5 {
                let future = crowd.pop().unwrap();
                let polls = polls_during(scene.device(), || held = (drop(held.take()), block_on(future).ok()).1);
                assert!(held.is_some() && polls < CROWD as u64 / 10, "{polls} polls");
                crowd.extend(scene.waiting([2 * MIB], &Arc::default()));
            }
        }
        Ok(())
    });
}

#[test]
fn a_timeout_ends_a_request_without_polling_the_thousands_before_it() {
    on_device(|device| {
        device.set_memory_limit(Some(8 * MIB))?;
        let (stream, beside, wakes) = (device.stream()?, WorkBeside::new(), Arc::default());
        let (_held, main, _side) =
            (stream.alloc::<u8>(6 * MIB)?, beside.declare(Role::Main), beside.declare(Role::Side));
        let alloc = |bytes, options| stream.alloc_async::<u8>(bytes, options, Some(&main));
        for step in [0, 1] {
            let wait = |number| begun(alloc(4 * MIB + number * step, AllocOptions::new()), &wakes);
            let _crowd: Vec<_> = (0..CROWD).map(wait).collect();
            assert!(block_on(alloc(9 * MIB, AllocOptions::new())).is_err());
            let polls = polls_during(&device, || {
                let outcome: Result<Buffer<u8>> = block_on(alloc(4 * MIB, AllocOptions::new().timeout(MOMENT / 10)));
                assert!(matches!(outcome, Err(Error::OutOfMemory { .. })));
            });
            assert!(polls < CROWD as u64 / 2 && wakes.count() == 0, "{polls} polls");
        }
        Ok(())
    });
}

#[test]
fn a_future_that_a_count_shows_cannot_fit_makes_no_attempt() {
    on_simulation(SimulationOptions::new().memory(8 * MIB), |simulation| {
        let (device, stream) = (&simulation.devices()[0], simulation.devices()[0].stream()?);
        let late = AllocOptions::new().source(Source::Plain).timeout(Duration::ZERO);
        let (_held, before) = (block_on(stream.alloc_async::<u8>(6 * MIB, late, None))?, device.driver_calls());
        assert!(matches!(block_on(stream.alloc_async::<u8>(4 * MIB, late, None)), Err(Error::OutOfMemory { .. })));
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

#[test]
fn a_free_that_was_pending_goes_to_the_oldest_request_whatever_their_sizes() {
    on_device(|device| {
        let (stream, beside, wakes) = (device.stream()?, WorkBeside::new(), Arc::<Wakes>::default());
        let (main, _side) = (beside.declare(Role::Main), beside.declare(Role::Side));
        device.pinned_pool().set_limit(Some(MIB)).and_then(|()| device.set_memory_limit(Some(8 * MIB)))?;
        let use_for_a_while =
            |buffer: &mut tidegate::ViewMut<'_, u8>| stream.sleep(MOMENT / 10).and_then(|()| stream.fill(buffer, 0));

        let mut held = device.alloc_pinned::<u8>(MIB)?;
        let wait = |number: usize| begun(device.alloc_pinned_async::<u8>(MIB - number * 10 * KIB, Some(&main)), &wakes);
        for (served, future) in Vec::from_iter((0..40).map(wait)).into_iter().enumerate() {
            use_for_a_while(&mut held.view_mut(..1)?).map(|()| drop(held))?;
            eventually(|| wakes.count() > served);
            held = block_on(future)?;
            assert_eq!(wakes.count(), served + 1);
        }

        let (plain, wakes) = (AllocOptions::new().source(Source::Plain), Arc::<Wakes>::default());
        let mut held = stream.alloc_with::<u8>(6 * MIB, plain)?;
        let wait = |number| begun(stream.alloc_async::<u8>(6 * MIB - number * KIB, plain, Some(&main)), &wakes);
        for (served, future) in Vec::from_iter((0..40).map(wait)).into_iter().enumerate() {
            use_for_a_while(&mut held.view_mut(..1)?).map(|()| drop(held))?;
            eventually(|| wakes.count() > served);
            held = block_on(future)?;
            assert_eq!(wakes.count(), served + 1);
        }
        Ok(())
    });
}

#[test]
fn a_free_that_was_pending_is_not_taken_by_a_newer_request_as_its_work_ends() {
    on_device(|device| {
        let stream = device.stream()?;
        device.pinned_pool().set_limit(Some(MIB + FOR_STALLS))?;
        let mut held = device.alloc_pinned::<u8>(MIB)?;
        for _ in 0..10 {
            let stall = stream.stall(LONG)?;
            stream.fill(&mut held.view_mut(..1)?, 0).map(|()| drop(held))?;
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
    on_device(|device| {
        let (stalled, other) = (device.stream()?, device.stream()?);
        device.pinned_pool().set_limit(Some(8 * MIB + FOR_STALLS))?;
        let pending_on = |stream: &Stream, bytes| {
            let (mut buffer, stall) = (device.alloc_pinned::<u8>(bytes)?, stream.stall(LONG)?);
            stream.fill(&mut buffer.view_mut(..1)?, 0).map(|()| stall)
        };
        let (_long, brief) = (pending_on(&stalled, 6 * MIB)?, pending_on(&other, 2 * MIB)?);
        let [_older, newer] =
            [6 * MIB, 2 * MIB].map(|it| begun(device.alloc_pinned_async::<u8>(it, None), &Arc::default()));
        (0..10).for_each(|_| await_waiter(&device));
        brief.release();
        block_on(newer).map(|_| assert!(!stalled.query().unwrap()))
    });
}

#[test]
fn a_waiter_gets_a_pinned_buffer_of_its_size_as_it_is_while_another_stream_is_stalled() {
    on_device(|device| {
        let (stalled, beside, bytes) = (device.stream()?, WorkBeside::new(), MIB + 5 * KIB);
        let (main, _side) = (beside.declare(Role::Main), beside.declare(Role::Side));
        device.pinned_pool().set_limit(Some(2 * MIB))?;
        let (held, _stall) = (device.alloc_pinned::<u8>(bytes)?, stalled.stall(LONG)?);
        let waiting = begun(device.alloc_pinned_async::<u8>(bytes, Some(&main)), &Arc::default());
        await_waiter(&device);
        drop(held);
        block_on(waiting).map(|_| assert!(!stalled.query().unwrap()))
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
        let (forgotten, cancelled) =
            (scene.waiting([6 * MIB; 1000], &Arc::default()), scene.waiting([6 * MIB; 1000], &Arc::default()));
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
    on_device(|device| {
        device.set_memory_limit(Some(8 * MIB))?;
        let (stream, beside, wakes) = (device.stream()?, WorkBeside::new(), Arc::default());
        let (_held, side) = (stream.alloc::<u8>(6 * MIB)?, beside.declare(Role::Side));
        let passes: Vec<_> = (0..CROWD).map(|_| beside.declare(Role::Main)).collect();
        let wait = |pass| begun(stream.alloc_async::<u8>(4 * MIB, AllocOptions::new(), Some(pass)), &wakes);
        let crowd: Vec<_> = passes.iter().map(wait).collect();
        drop(side);
        block_on(async {
            for future in crowd {
                assert!(matches!(future.await, Err(Error::OutOfMemory { .. })));
            }
        });
        Ok(())
    });
}
