//! An event between two threads.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tidegate::{CpuGpuEvent, Device, DriverCall, Error, Result, SimulationOptions};

use crate::helpers::{is_held, on_simulated_streams, on_streams};
use crate::support::{LONG, await_waiter, on_simulation};

#[test]
fn event_wait_blocks_until_record() {
    on_streams(|device, [consumer]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        let waiter = thread::spawn(move || event.wait(&consumer).map(|()| event));

        await_waiter(&device);
        assert!(!waiter.is_finished());
        recorder.record(&device.stream()?)?;
        assert!(!waiter.join().unwrap()?.is_recorded());
        Ok(())
    });
}

#[test]
fn event_is_reusable_across_cycles() {
    on_streams(|device, [producer, consumer]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        let (done, rounds) = mpsc::channel();
        let waiter = thread::spawn(move || {
            (0..8).try_for_each(|round| event.wait(&consumer).map(|()| done.send(round).unwrap()))
        });

        for round in 0..8 {
            assert!(rounds.try_recv().is_err(), "a wait returned before its record");
            recorder.record(&producer)?;
            assert_eq!(rounds.recv(), Ok(round));
        }
        waiter.join().unwrap()
    });
}

#[test]
fn event_orders_producer_and_consumer() {
    on_streams(|device, [main, side]| {
        const ROUNDS: i32 = 5;
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        let cell = side.alloc::<i32>(1)?;
        cell.record_stream(&main)?;
        let (filled, fills) = mpsc::channel();

        let copies = thread::scope(|scope| {
            let cell = &cell;
            let worker = scope.spawn(move || -> Result<()> {
                for round in 0..ROUNDS {
                    if round > 0 {
                        event.wait(&side)?;
                    }
                    // SAFETY: the event orders this after the last copy, and the channel before the next.
                    side.fill(&mut unsafe { cell.untracked() }, round)?;
                    side.synchronize()?;
                    filled.send(()).unwrap();
                }
                Ok(())
            });
            let copy = |()| {
                // The copy is late, so a fill that did not wait for it would overtake it.
                main.sleep(Duration::from_millis(10))?;
                // SAFETY: as above.
                let copy = main.alloc_copy(&unsafe { cell.untracked() })?;
                recorder.record(&main).map(|()| copy)
            };
            let copies = fills.iter().map(copy).collect::<Result<Vec<_>>>();
            worker.join().unwrap().and(copies)
        })?;

        let values = copies.iter().map(|copy| Ok(main.download(copy)?[0])).collect::<Result<Vec<_>>>()?;
        assert_eq!(values, Vec::from_iter(0..ROUNDS));
        Ok(())
    });
}

#[test]
fn a_wait_can_be_tried_again_after_a_timeout_and_holds_the_stream_but_not_the_thread() {
    on_streams(|device, [producer, consumer]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        assert!(matches!(event.wait_timeout(&consumer, Duration::ZERO), Err(Error::Timeout { .. })));
        let stall = producer.stall(LONG)?;
        recorder.record(&producer)?;

        event.wait_timeout(&consumer, Duration::ZERO)?;
        assert!(is_held(&consumer));
        stall.release();
        consumer.synchronize()
    });
}

#[test]
fn a_second_record_is_refused_and_changes_nothing() {
    on_streams(|device, [producer, consumer]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        recorder.record(&producer)?;
        let _stall = producer.stall(LONG)?;
        assert!(matches!(recorder.record(&producer), Err(Error::AlreadyRecorded)));

        event.wait(&consumer)?;
        consumer.synchronize()?;
        assert!(!producer.query()?, "the consumer waited for the refused record");
        Ok(())
    });
}

#[test]
fn a_record_survives_its_recorder_and_then_the_waiter_is_told_even_if_it_is_blocked() {
    on_streams(|device, [stream]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(&device);
        recorder.record(&device.stream()?)?;
        drop(recorder);
        event.wait(&stream)?;
        assert!(matches!(event.wait(&stream), Err(Error::Abandoned)));

        let (recorder, mut event) = CpuGpuEvent::pair(&device);
        let waiter = thread::spawn(move || event.wait(&stream));
        await_waiter(&device);
        drop(recorder);
        assert!(matches!(waiter.join().unwrap(), Err(Error::Abandoned)));
        Ok(())
    });
}

#[test]
fn recording_with_nobody_left_to_wait_is_fine() {
    on_streams(|device, [stream]| {
        let (mut recorder, event) = CpuGpuEvent::pair(&device);
        recorder.record(&stream)?;
        drop(event);
        recorder.record(&stream)?;
        recorder.record(&stream)
    });
}

#[test]
fn a_wait_that_fails_keeps_the_record() {
    on_simulated_streams(SimulationOptions::new(), |simulation, [producer, consumer]| {
        let (mut recorder, mut event) = CpuGpuEvent::pair(producer.device());
        let _stall = producer.stall(LONG)?;
        recorder.record(&producer)?;

        assert!(matches!(event.wait(&Device::simulated()?.stream()?), Err(Error::WrongDevice { .. })));
        simulation.fail_call(consumer.device(), DriverCall::WaitEvent, 1)?;
        assert!(matches!(event.wait(&consumer), Err(Error::Driver { .. })));
        event.wait_timeout(&consumer, Duration::ZERO)
    });
}

#[test]
fn a_blocked_waiter_is_told_when_the_device_faults() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let ((_recorder, mut event), stream) = (CpuGpuEvent::pair(device), device.stream()?);
        let waiter = thread::spawn(move || event.wait(&stream));
        simulation.raise_fault(device)?;
        assert!(matches!(waiter.join().unwrap(), Err(Error::Fault { .. })));
        Ok(())
    });
}
