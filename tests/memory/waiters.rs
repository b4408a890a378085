//! Requests that wait for memory are served in their turn, however many there are.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{AllocOptions, Buffer, Device, DriverCall, Error, Result, Role, Stream, WorkBeside, WorkGuard};

use crate::support::futures::{Wakes, begun, block_on};
use crate::support::{MIB, MOMENT, await_waiter, eventually, on_device};

const CROWD: usize = 10_000;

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

fn in_both_memories(test: fn(&Scene) -> Result<()>) {
    for is_pinned in [false, true] {
        on_device(move |device| {
            device.set_memory_limit(Some(8 * MIB))?;
            device.pinned_pool().set_limit(Some(8 * MIB))?;
            let (stream, beside) = (device.stream()?, WorkBeside::new());
            test(&Scene { stream, is_pinned, main: beside.declare(Role::Main), side: beside.declare(Role::Side) })
        });
    }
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

/// How often the waiting requests have looked for memory during `work`. Each look checks the device's health.
fn looks_during(device: &Device, work: impl FnOnce()) -> u64 {
    let before = device.driver_calls();
    work();
    device.driver_calls().since(&before).of(DriverCall::Other)
}

#[test]
fn freed_memory_reaches_its_waiter_without_a_look_at_the_crowd_before_it() {
    in_both_memories(|scene| {
        for step in [0, 1] {
            let (_most, rest) = (scene.alloc(6 * MIB)?, scene.alloc(2 * MIB)?);
            let sizes = (0..CROWD).map(|number| 4 * MIB + number * step).chain([2 * MIB]);
            let mut crowd = scene.waiting(sizes, &Arc::default());
            // One lucky moment would prove nothing.
            let mut held = Some(rest);
            for _ in 0..5 {
                let future = crowd.pop().unwrap();
                let looks = looks_during(scene.device(), || held = (drop(held.take()), block_on(future).ok()).1);
                assert!(held.is_some() && looks < CROWD as u64 / 10, "{looks} looks");
                crowd.extend(scene.waiting([2 * MIB], &Arc::default()));
            }
        }
        Ok(())
    });
}

#[test]
fn a_timeout_ends_a_request_without_a_look_at_the_crowd_before_it() {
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
            let looks = looks_during(&device, || {
                let outcome: Result<Buffer<u8>> = block_on(alloc(4 * MIB, AllocOptions::new().timeout(MOMENT / 10)));
                assert!(matches!(outcome, Err(Error::OutOfMemory { .. })));
            });
            assert!(looks < CROWD as u64 / 2 && wakes.count() == 0, "{looks} looks");
        }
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
fn a_crowd_ends_with_the_work_that_it_waits_for() {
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
