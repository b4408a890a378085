//! Waits that other systems have got wrong.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{ContextProgress, CpuGpuEvent, Device, Error, Result, WaitMode};

use crate::helpers::on_streams;
use crate::support::{LONG, MOMENT, eventually, on_device_in_child};

#[test]
fn ping_pong_with_random_delays_delivers_each_value_once_and_in_order() {
    on_streams(|device, [producer, consumer]| {
        const ROUNDS: u32 = 10_000;
        let ((mut announce, mut written), (mut acknowledge, mut read)) =
            (CpuGpuEvent::pair(&device), CpuGpuEvent::pair(&device));
        let (cell, mut log) = (producer.alloc::<u32>(1)?, consumer.alloc::<u32>(ROUNDS as usize)?);
        cell.record_stream(&consumer)?;
        let delay_at_random = |random: &mut fastrand::Rng, stream: &tidegate::Stream| {
            let delay = Duration::from_micros(random.u64(..100));
            match random.u32(..16) {
                0 => stream.sleep(delay)?,
                1 => thread::sleep(delay),
                _ => {}
            }
            Ok::<_, Error>(())
        };

        thread::scope(|scope| {
            let waiter = scope.spawn(|| -> Result<()> {
                let mut random = fastrand::Rng::with_seed(1);
                for round in 0..ROUNDS as usize {
                    written.wait(&consumer)?;
                    delay_at_random(&mut random, &consumer)?;
                    // SAFETY: the two events order each read between two writes.
                    consumer.copy(&unsafe { cell.untracked() }, &mut log.view_mut(round..=round)?)?;
                    acknowledge.record(&consumer)?;
                }
                Ok(())
            });
            let mut random = fastrand::Rng::with_seed(2);
            for round in 0..ROUNDS {
                delay_at_random(&mut random, &producer)?;
                // SAFETY: as above.
                producer.fill(&mut unsafe { cell.untracked() }, round)?;
                announce.record(&producer)?;
                read.wait(&producer)?;
            }
            waiter.join().unwrap()
        })?;
        assert_eq!(consumer.verify_sequence(&log, 0, 1)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn a_producer_that_panics_fails_only_the_layers_that_it_never_reached() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 10);
        let [early, late] = [2, 7].map(|layer| {
            let progress = progress.clone();
            thread::spawn(move || progress.wait(layer))
        });
        let stall = stream.stall(LONG)?;
        let producer = thread::spawn(move || {
            (0..3).for_each(|layer| recorder.record(layer, &stream).unwrap());
            panic!("the producer fails on purpose");
        });

        assert!(producer.join().is_err());
        assert!(matches!(late.join().unwrap(), Err(Error::Abandoned)));
        assert!(!progress.query(2)?, "the error did not wait for the GPU");
        stall.release();
        early.join().unwrap()
    });
}

#[test]
fn a_wait_ends_although_another_thread_keeps_recording_events_far_ahead_of_the_gpu() {
    on_streams(|device, [gatekeeper, stream]| {
        const AHEAD: usize = 20;
        let mut pinned = device.alloc_pinned::<u8>(1)?;
        let gate = |_| Ok((gatekeeper.stall(LONG)?, gatekeeper.record_event()?));
        let (mut stalls, gates): (VecDeque<_>, Vec<_>) = (0..3 * AHEAD).map(gate).collect::<Result<_>>()?;
        // Nobody asks about this event, so it is never known to have finished.
        stream.sleep(Duration::ZERO).and_then(|()| stream.record_event())?;
        stream.wait_event(&gates[0]).and_then(|()| stream.fill(&mut pinned, 1))?;

        for (round, gate) in gates.iter().enumerate().skip(1) {
            stream.wait_event(gate).and_then(|()| stream.record_event())?;
            if round > AHEAD {
                stalls.pop_front();
            }
            if pinned.read_timeout(Duration::from_millis(20)).is_ok() {
                return Ok(());
            }
        }
        panic!("the write finished long ago");
    });
}

/// Whether the driver has been asked more often since this call than a sleeping thread would, which is once a millisecond after
/// its first few hundred times. A busy host only makes that fewer.
fn polls_are_frequent(device: &Device) -> impl Fn() -> bool {
    let (start, before) = (Instant::now(), device.driver_calls());
    move || u128::from(device.driver_calls().since(&before).total()) > 2000 + 2 * start.elapsed().as_millis()
}

#[test]
fn a_long_wait_sleeps_between_its_polls_unless_it_is_told_to_spin() {
    on_streams(|device, [stream]| {
        let (stall, are_frequent) = (stream.stall(LONG)?, polls_are_frequent(&device));
        assert!(matches!(stream.synchronize_timeout(10 * MOMENT), Err(Error::Timeout { .. })));
        assert!(!are_frequent(), "{:?}", device.driver_calls());

        let spinner = thread::spawn(move || {
            WaitMode::Spin.set_for_this_thread();
            stream.synchronize()
        });
        eventually(are_frequent);
        stall.release();
        spinner.join().unwrap()
    });
}

#[test]
fn the_first_launch_of_each_kernel_does_not_wait_for_a_stalled_stream() {
    on_device_in_child(|device| {
        let (stalled, stream) = (device.stream()?, device.stream()?);
        let _stall = stalled.stall(LONG)?;
        let mut x = stream.alloc_zeroed::<u32>(100)?;
        stream.sleep(Duration::ZERO)?;
        stream.sleep_cycles(0)?;
        stream.fake_attention(&mut x, 1, Duration::ZERO)?;
        stream.copy(&device.alloc_pinned::<u8>(8)?, &mut device.alloc_pinned(8)?)?;
        // Rows this long are summed in tiles, which is a kernel of its own.
        let (graph, features) = (stream.random_graph(2, 10_000, 0)?, stream.alloc_zeroed::<f32>(2)?);
        stream.copy_u_sum(&graph, &features, 1, &mut stream.alloc::<f32>(2)?)?;
        stream.write_sequence(&mut x, 0, 1)?;
        assert_eq!(stream.verify_sequence(&x, 0, 1)?.wait()?, None);
        assert!(!stalled.query()?);
        Ok(())
    });
}
