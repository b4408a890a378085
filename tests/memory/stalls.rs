//! One stalled stream delays nothing else, and no wait is for ever.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tidegate::{Buffer, Error, Result, SimulationOptions, Source, Stream};

use crate::helpers::{drop_behind_stall, round_trip, touch, with_limit, with_streams};
use crate::support::{GIB, LONG, MIB, alloc_from, await_waiter, eventually, on_simulation};

/// Ample for something that nothing holds up, and well within a stall's bound.
const SOON: Duration = Duration::from_secs(10);

/// Adopts `memory`, and drops it at once. `owner` goes with it.
fn adopt_and_drop(stream: &Stream, memory: Buffer<u8>, owner: impl Send + 'static) -> Result<()> {
    // SAFETY: the owner has the memory, and never uses it.
    unsafe { stream.adopt_memory::<u8>(memory.address(), memory.len(), (memory, owner)) }.map(drop)
}

/// Runs a function when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn owner_is_dropped(stream: &Stream, memory: Buffer<u8>) -> Result<bool> {
    let (alive, owner) = mpsc::channel::<()>();
    adopt_and_drop(stream, memory, alive)?;
    Ok(owner.recv_timeout(SOON) == Err(RecvTimeoutError::Disconnected))
}

#[test]
fn frees_that_wait_for_a_stalled_stream_hold_up_no_other_deferred_work() {
    with_streams(|device, [stream, unrelated]| {
        let plain = alloc_from(&stream, Source::Plain, MIB)?;
        let pinned = [device.alloc_pinned::<u8>(129 * MIB)?, device.pin(vec![0u8; MIB])?];
        let memory = stream.alloc(256)?;
        assert!(owner_is_dropped(&stream, stream.alloc(256)?)?);
        let _stall = unrelated.stall(LONG)?;
        drop((plain, pinned));
        assert!(owner_is_dropped(&stream, memory)?);
        Ok(())
    });
}

#[test]
fn owners_that_block_as_they_are_dropped_hold_up_no_other() {
    with_streams(|_, [stream]| {
        let mut gates = Vec::new();
        for _ in 0..5 {
            let (gate, opened) = mpsc::channel::<()>();
            adopt_and_drop(&stream, stream.alloc(256)?, OnDrop(move || _ = opened.recv()))?;
            gates.push(gate);
        }
        assert!(owner_is_dropped(&stream, stream.alloc(256)?)?);
        Ok(())
    });
}

#[test]
fn owners_may_synchronize_as_they_are_dropped() {
    with_streams(|device, [stream]| {
        let (done, outcomes) = mpsc::channel();
        for (device, done) in std::iter::repeat_n((device.clone(), done), 3) {
            adopt_and_drop(&stream, stream.alloc(256)?, OnDrop(move || _ = done.send(device.synchronize())))?;
        }
        (0..3).try_for_each(|_| outcomes.recv_timeout(SOON).expect("an owner's `synchronize` never returned"))?;
        device.synchronize()
    });
}

#[test]
fn a_little_stalled_work_does_not_hold_up_the_idle_memory_around_it() {
    with_limit(GIB, |device, [stalled, other]| {
        touch(&stalled, &mut stalled.alloc::<u8>(GIB)?)?;
        stalled.synchronize()?;
        let _stall = drop_behind_stall(&stalled, [stalled.alloc(2 * MIB)?])?;

        touch(&other, &mut other.try_alloc::<u8>(GIB - 2 * MIB)?)?;
        other.synchronize_timeout(SOON)?;
        assert_eq!(device.trim()?, GIB - 2 * MIB);
        Ok(())
    });
}

#[test]
fn stalled_work_between_holes_holds_up_none_of_them() {
    with_streams(|device, [stream]| {
        let pairs = (0..20).map(|_| Ok((stream.alloc::<u8>(50 * MIB)?, stream.alloc::<u8>(2 * MIB)?)));
        let (holes, busy): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        drop(holes);
        let _stall = drop_behind_stall(&stream, busy)?;
        device.trim()?;
        assert_eq!(device.memory_stats().held_bytes, 20 * 2 * MIB);
        Ok(())
    });
}

#[test]
fn a_request_that_waits_for_a_stalled_stream_holds_up_none_that_fits() {
    with_limit(64 * MIB, |device, [stalled, other]| {
        let stall = drop_behind_stall(&stalled, [stalled.alloc(32 * MIB)?])?;
        let waiter = thread::spawn(move || alloc_from(&stalled, Source::DriverPool, 48 * MIB));
        await_waiter(&device);
        (0..1000).try_for_each(|_| other.try_alloc::<u8>(8 * MIB).map(drop))?;
        assert!(!waiter.is_finished());
        stall.release();
        waiter.join().unwrap().map(drop)
    });
}

#[test]
fn work_lost_on_a_faulted_peer_is_never_reported_finished() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [doomed, healthy] = simulation.devices() else { unreachable!() };
        let (producer, consumer, second_hand) = (doomed.stream()?, healthy.stream()?, healthy.stream()?);
        let (mut data, _stall) = (producer.alloc::<u32>(4)?, producer.stall(LONG)?);
        producer.fill(&mut data, 7)?;
        let filled = producer.record_event()?;
        consumer.wait_event(&filled)?;
        let mut result = consumer.alloc::<u8>(16 * MIB)?;
        consumer.fill(&mut result, 0)?;
        second_hand.wait_stream(&consumer)?;

        simulation.raise_fault(doomed)?;
        for outcome in [second_hand.synchronize(), consumer.synchronize(), filled.synchronize(), producer.synchronize()]
        {
            assert!(matches!(outcome, Err(Error::Fault { device, .. }) if device == doomed.id()), "{outcome:?}");
        }

        // The healthy device goes on, and has its memory back.
        drop((result, consumer, second_hand));
        assert_eq!(healthy.trim()?, 16 * MIB);
        round_trip(&healthy.stream()?, &[1])?;
        eventually(|| healthy.synchronize().is_ok());
        Ok(())
    });
}

#[test]
fn a_reader_that_is_always_a_batch_behind_costs_little_more_than_a_batch() {
    const BATCH: usize = 32;
    with_streams(|device, [writer, reader]| {
        // SAFETY: it is dropped before `reader`. Stalls and waits through it tell tidegate nothing of `reader`'s progress.
        let unseen = unsafe { device.adopt_stream(reader.expose_raw()) }?;
        for _ in 0..100 {
            let stall = unseen.stall(LONG)?;
            (0..BATCH).try_for_each(|_| writer.alloc::<u8>(2 * MIB)?.record_stream(&reader))?;
            drop(stall);
            unseen.synchronize()?;
        }
        let held = device.memory_stats().peak_held_bytes;
        assert!(held <= BATCH * 2 * MIB * 3 / 2, "{} MiB", held / MIB);
        Ok(())
    });
}
