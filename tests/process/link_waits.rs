//! A link's waits end when they should, and each piece of news wakes only those who wait for it.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake};
use std::time::Duration;
use std::{ptr, thread};

use tidegate::{Buffer, ContextProgress, DriverCall, Error, Result, SharedSlice, SimulationOptions};

use crate::ends::{End, LEN, assert_holds, ends, is_gone, other_device, shareable};
use crate::support::futures::{Wakes, begun, block_on, poll};
use crate::support::{GRANULE, LONG, MOMENT, await_waiter, eventually, on_device, on_simulation};

const WAITERS: usize = 10_000;

/// Futures that are polled by hand, and how often they have been woken in all.
struct Tasks<F>(Vec<Pin<Box<F>>>, Arc<Wakes>);

/// `Send` is required so that these tests show that a runtime with several threads can take the futures.
impl<F: Future + Send> Tasks<F> {
    /// Each is polled once, and must then be waiting.
    fn pending(futures: impl IntoIterator<Item = F>) -> Self {
        let wakes = Arc::default();
        Self(futures.into_iter().map(|future| begun(future, &wakes)).collect(), wakes)
    }

    fn finish(&mut self, index: usize) -> F::Output {
        let mut output = None;
        eventually(|| poll(&mut self.0[index], &self.1).map(|ready| output = Some(ready)).is_ready());
        output.unwrap()
    }

    fn wakes(&self) -> usize {
        self.1.count()
    }
}

#[test]
fn the_return_of_one_loan_wakes_only_the_task_that_awaits_it() {
    on_device(|device| {
        let [lender, borrower] = ends(&device)?;
        let loans = lender.lend_parts(shareable(&lender.stream, WAITERS + 1)?, 1)?;
        let mut slices = loans.iter().map(|_| borrower.link.receive()).collect::<Result<Vec<SharedSlice<u32>>>>()?;
        let mut tasks = Tasks::pending(loans[..WAITERS].iter().map(|loan| loan.wait_async()));

        // Returns are taken in order, so the last proves that the one before it has woken all that it will.
        slices.drain(WAITERS - 1..);
        loans[WAITERS].wait()?;
        assert_eq!(tasks.wakes(), 1);
        tasks.finish(WAITERS - 1)
    });
}

#[test]
fn one_layer_wakes_only_the_task_that_awaits_it() {
    on_device(|device| {
        let [producer, consumer] = ends(&device)?;
        let mut recorder = producer.send_pass(WAITERS)?;
        let progress: ContextProgress = consumer.link.receive()?;
        let mut tasks = Tasks::pending((0..WAITERS).map(|layer| progress.wait_async(layer)));

        recorder.record(0, &producer.stream)?;
        producer.send_pass(0)?;
        consumer.link.receive::<ContextProgress>()?;
        assert_eq!(tasks.wakes(), 1);
        drop(recorder);
        assert!(matches!(tasks.finish(WAITERS - 1), Err(Error::Abandoned)));
        tasks.finish(0)
    });
}

#[test]
fn one_buffer_wakes_only_the_oldest_of_the_tasks_that_await_one_and_the_links_end_wakes_them_all() {
    on_device(|device| {
        let [sender, receiver] = ends(&device)?;
        let mut tasks = Tasks::pending((0..WAITERS).map(|_| receiver.link.receive_async::<Buffer<u32>>()));
        let _loan = sender.lend(0)?;
        receiver.link.receive::<SharedSlice<u32>>()?;
        assert_eq!(tasks.wakes(), 0);

        sender.hand_over(1)?;
        assert_holds(&receiver.stream, &tasks.finish(0)?, 1)?;
        assert!(tasks.wakes() < 100, "{}", tasks.wakes());
        drop(sender);
        assert!((1..WAITERS).rev().all(|index| is_gone(tasks.finish(index))));
        Ok(())
    });
}

#[test]
fn receives_that_are_no_longer_polled_hold_up_no_other() {
    on_device(|device| {
        let [sender, receiver] = ends(&device)?;
        let _forgotten = Tasks::pending((0..WAITERS).map(|_| receiver.link.receive_async::<Buffer<u32>>()));
        for value in 0..3 {
            sender.hand_over(value)?;
            assert_holds(&receiver.stream, &block_on(receiver.link.receive_async::<Buffer<u32>>())?, value)?;
        }
        Ok(())
    });
}

#[test]
fn a_buffer_that_is_handed_over_waits_for_the_room_that_is_being_freed_blocking_or_awaited() {
    on_device(|device| {
        let [receiver, sender] = ends(&device)?;
        (0..3).try_for_each(|value| sender.hand_over(value))?;
        // On a card, the sender's memory counts towards the same limit.
        sender.stream.device().synchronize()?;
        let (mut buffer, other) = (receiver.link.receive::<Buffer<u32>>()?, device.stream()?);
        device.set_memory_limit(Some(GRANULE))?;
        for is_awaited in [false, true] {
            let stall = receiver.stream.stall(LONG)?;
            receiver.stream.fill(&mut buffer, 0).map(|()| drop(buffer))?;
            assert!(matches!(receiver.link.receive_timeout::<Buffer<u32>>(MOMENT), Err(Error::OutOfMemory { .. })));
            buffer = thread::scope(|scope| {
                let waiter = scope.spawn(|| {
                    if is_awaited { block_on(receiver.link.receive_async()) } else { receiver.link.receive() }
                });
                await_waiter(&device);
                // The reactor goes on with other tasks.
                other.sleep(MOMENT).and_then(|()| block_on(other.synchronize_async()))?;
                assert!(!waiter.is_finished());
                stall.release();
                waiter.join().unwrap()
            })?;
        }
        assert_holds(&receiver.stream, &buffer, 2)
    });
}

#[test]
fn two_that_wait_for_room_for_one_buffer_get_it_and_the_next() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let [receiver, sender] = ends(device)?;
        for len in [2 * GRANULE / size_of::<u32>(), LEN] {
            sender.link.hand_over(&sender.stream, shareable(&sender.stream, len)?)?;
        }
        device.set_memory_limit(Some(3 * GRANULE))?;
        let (mut old, stall) =
            (shareable(&receiver.stream, 2 * GRANULE / size_of::<u32>())?, receiver.stream.stall(LONG)?);
        receiver.stream.fill(&mut old, 0).map(|()| drop(old))?;
        thread::scope(|scope| {
            let waiters = [(); 2].map(|()| scope.spawn(|| receiver.link.receive::<Buffer<u32>>()));
            await_waiter(device);
            // Nothing shows when the second has begun to wait too.
            thread::sleep(MOMENT);
            stall.release();
            let [first, second] = waiters.map(|waiter| waiter.join().unwrap());
            first.and(second).map(drop)
        })
    });
}

/// Holds up whoever wakes it, as a call that waits for the driver's lock would.
struct SlowWaker;

impl Wake for SlowWaker {
    fn wake(self: Arc<Self>) {
        thread::sleep(Duration::from_secs(3));
    }
}

#[test]
fn a_sender_waits_for_a_receiver_that_is_running_but_reads_nothing_for_seconds() {
    on_device(|device| {
        let (near, far) = UnixStream::pair().unwrap();
        // The least that a socket can hold is a few messages.
        // SAFETY: the pointer is to an integer.
        unsafe { libc::setsockopt(near.as_raw_fd(), libc::SOL_SOCKET, libc::SO_SNDBUF, ptr::from_ref(&0).cast(), 4) };
        let (sender, receiver) = (End::new(&device, near)?, End::new(&other_device(&device)?, far)?);
        let mut pass = Box::pin(receiver.link.receive_async::<ContextProgress>());
        assert!(pass.as_mut().poll(&mut Context::from_waker(&Arc::new(SlowWaker).into())).is_pending());
        sender.send_pass(0)?;

        (0..100).try_for_each(|value| sender.hand_over(value))?;
        (0..100).try_for_each(|value| receiver.expect_buffer(value))
    });
}

#[test]
fn one_failed_query_in_the_background_does_not_end_a_link() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let ([producer, consumer], (mut recorder, _)) = (ends(device)?, ContextProgress::pair(device, 1));
        let (graph, ()) = producer.stream.capture(|stream| recorder.record(0, stream))?;
        producer.link.send_progress(&mut recorder)?;
        simulation.fail_call(device, DriverCall::QueryEvent, 1)?;
        producer.stream.replay_pass(&graph, &mut recorder)?;
        consumer.link.receive::<ContextProgress>()?.wait(0)?;

        producer.hand_over(1)?;
        consumer.expect_buffer(1)
    });
}

#[test]
fn a_send_whose_driver_call_fails_leaves_the_buffer_with_the_caller_and_the_link_usable() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let [sender, receiver] = ends(device)?;
        let mut buffer = shareable(&sender.stream, LEN)?;
        let (graph, ()) = sender.stream.capture(|stream| stream.fill(&mut buffer, 1))?;
        sender.stream.replay(&graph)?;
        simulation.fail_call(device, DriverCall::RecordEvent, 1)?;
        let refused = sender.link.lend(&sender.stream, buffer).unwrap_err();
        assert!(matches!(refused.error(), Error::Driver { .. }), "{refused}");

        sender.stream.replay(&graph)?;
        let _loan = sender.link.lend(&sender.stream, refused.into_inner())?;
        receiver.expect_loan(1)
    });
}

#[test]
fn a_wait_for_a_layer_that_was_never_recorded_sees_the_producers_fault() {
    for is_recorder_kept in [true, false] {
        on_simulation(SimulationOptions::new(), move |simulation| {
            let device = &simulation.devices()[0];
            let [producer, consumer] = ends(device)?;
            let recorder = producer.send_pass(1)?;
            let progress: ContextProgress = consumer.link.receive()?;
            simulation.raise_fault(device)?;
            let _recorder = is_recorder_kept.then_some(recorder);
            let outcomes =
                [progress.wait(0), block_on(progress.wait_async(0)), consumer.link.receive::<Buffer<u8>>().map(drop)];
            for error in outcomes.map(Result::unwrap_err) {
                assert!(error.to_string().contains("faulted"), "{error}");
            }
            Ok(())
        });
    }
}
