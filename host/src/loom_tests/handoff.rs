//! `CpuGpuEvent` and `ContextProgress`. Memory is reached untracked, so only they can order the work.

use std::sync::Arc;

use super::{finish, interleave, spawn, word};
use crate::{Buffer, ContextProgress, CpuGpuEvent, Device, Error, Result, Stream};

fn read_untracked(stream: &Stream, word: &Buffer<u32>) -> Result<u32> {
    // SAFETY: the test's wait is to order this read, and the checker refuses it if that does not.
    stream.download(&unsafe { word.untracked() }).map(|words| words[0])
}

/// Another thread records behind a write, while this one calls `wait` and then reads.
fn read_after(device: &Device, wait: fn(&mut CpuGpuEvent, &Stream) -> Result<()>) -> Result<()> {
    let (producer, consumer) = (device.stream()?, device.stream()?);
    let (x, (mut recorder, mut event)) = (word(&producer, 7)?, CpuGpuEvent::pair(device));
    let stream = producer.clone();
    let thread = spawn(move || recorder.record(&stream).map(|()| recorder));
    wait(&mut event, &consumer)?;
    let _recorder = finish(thread);
    read_untracked(&consumer, &x).map(|seen| assert_eq!(seen, 7))
}

#[test]
fn a_record_reaches_the_waiter_and_orders_its_stream() {
    interleave(|device| read_after(device, CpuGpuEvent::wait));
}

/// The twin of the test above, in which the waiter only looks whether there is a record. That goes wrong
/// in some interleavings and not in others, so it shows that the tests do explore them.
#[test]
#[should_panic(expected = "nothing orders these two accesses")]
fn a_waiter_that_only_peeks_is_caught() {
    fn peek(event: &mut CpuGpuEvent, consumer: &Stream) -> Result<()> {
        loom::thread::yield_now();
        if event.is_recorded() { event.wait(consumer) } else { Ok(()) }
    }
    interleave(|device| read_after(device, peek));
}

#[test]
fn every_accepted_record_is_waited_for_once_and_then_the_waiter_is_abandoned() {
    interleave(|device| {
        let (producer, consumer) = (device.stream()?, device.stream()?);
        let (mut recorder, mut event) = CpuGpuEvent::pair(device);
        let thread = spawn(move || Ok((0..2).filter(|_| recorder.record(&producer).is_ok()).count()));
        let mut waits = 0;
        let end = loop {
            match event.wait(&consumer) {
                Ok(()) => waits += 1,
                Err(error) => break error,
            }
        };
        assert!(matches!(end, Error::Abandoned));
        assert_eq!(waits, finish(thread));
        Ok(())
    });
}

#[test]
fn a_recorded_layer_succeeds_and_a_later_one_is_abandoned() {
    interleave(|device| {
        let (compute, export) = (device.stream()?, device.stream()?);
        let (x, (mut recorder, progress)) = (word(&compute, 7)?, ContextProgress::pair(device, 2));
        let (early, late) = (progress.clone(), progress.clone());
        let (early, late) = (spawn(move || early.wait(0)), spawn(move || Ok(late.wait(1))));
        recorder.record(0, &compute)?;
        drop(recorder);
        finish(early);
        assert!(matches!(finish(late), Err(Error::Abandoned)));
        assert_eq!(read_untracked(&export, &x)?, 7);
        Ok(())
    });
}

#[test]
fn waiting_on_a_layer_orders_a_stream_while_later_layers_are_recorded() {
    interleave(|device| {
        let (compute, export) = (device.stream()?, device.stream()?);
        let (first, mut second) = (Arc::new(word(&compute, 7)?), compute.alloc(1)?);
        let (mut recorder, progress) = ContextProgress::pair(device, 2);
        let (stream, layer) = (export.clone(), first.clone());
        let thread = spawn(move || progress.wait_on(0, &stream).and_then(|()| read_untracked(&stream, &layer)));
        recorder.record(0, &compute)?;
        compute.fill(&mut second, 8u32)?;
        recorder.record(1, &compute)?;
        assert_eq!(finish(thread), 7);
        assert_eq!(export.download(&second)?, [8]);
        Ok(())
    });
}
