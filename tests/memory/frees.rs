//! The frees for which the driver waits for the whole device, and meanwhile holds up every launch.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use tidegate::{Device, DriverCall, Result, Source, Stream};

use crate::helpers::with_streams;
use crate::support::{LONG, MIB, MOMENT, alloc_from, eventually, on_device};

/// Leaves a free of each kind to be made in the background, and returns how many there are.
fn drop_one_of_each(stream: &Stream) -> Result<u64> {
    let device = stream.device();
    drop((alloc_from(stream, Source::Plain, MIB)?, device.alloc_pinned::<u8>(MIB)?, device.pin(vec![0u8; MIB])?));
    device.pinned_pool().release();
    Ok(3)
}

fn frees(device: &Device) -> u64 {
    [DriverCall::Free, DriverCall::Unpin].map(|kind| device.driver_calls().of(kind)).iter().sum()
}

#[test]
fn a_free_behind_a_stalled_stream_holds_up_no_other_stream() {
    with_streams(|device, [stalled, other]| {
        let (stall, before) = (stalled.stall(LONG)?, frees(&device));
        let dropped = drop_one_of_each(&other)?;
        thread::sleep(MOMENT);
        let copy = device.stream()?.alloc_copy(&other.upload(&[7u8; 100])?)?;
        assert_eq!((other.download(&copy)?, stalled.query()?), (vec![7; 100], false));
        stall.release();
        eventually(|| frees(&device) >= before + dropped);
        Ok(())
    });
}

#[test]
fn a_stall_that_begins_as_a_free_does_holds_up_no_other_stream() {
    with_streams(|device, [stalled, other]| {
        let mut target = other.alloc::<u8>(1)?;
        for delay in (0..200).map(Duration::from_micros) {
            drop(alloc_from(&other, Source::Plain, MIB)?);
            thread::sleep(delay);
            let stall = stalled.stall(LONG)?;
            thread::sleep(Duration::from_micros(500));
            other.fill(&mut target, 1).and_then(|()| other.synchronize())?;
            assert!(!stalled.query()?);
            stall.release();
            device.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn stalls_that_overlap_and_each_need_a_launch_to_end_go_on_beside_a_free() {
    on_device(|device| {
        let (streams, mut target) = ([device.stream()?, device.stream()?], device.stream()?.alloc::<u8>(1)?);
        let (mut stall, other) = (streams[1].stall(LONG)?, device.stream()?);
        drop_one_of_each(&other)?;
        for stream in streams.iter().cycle().take(60) {
            stall = stream.stall(LONG)?;
            thread::sleep(MOMENT / 10);
            other.fill(&mut target, 1).and_then(|()| other.synchronize())?;
            assert!(!stream.query()?);
        }
        stall.release();
        device.synchronize()
    });
}

#[test]
fn frees_go_through_on_a_device_that_is_never_left_idle() {
    with_streams(|device, [busy]| {
        let is_done = AtomicBool::new(false);
        let step = || busy.sleep(MOMENT / 5).and_then(|()| busy.record_event());
        let mut earlier = step()?;
        thread::scope(|scope| {
            let feeder = scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    std::mem::replace(&mut earlier, step()?).synchronize()?;
                }
                Ok(())
            });
            let before = frees(&device);
            let outcome = drop_one_of_each(&device.stream()?)
                .and_then(|dropped| device.synchronize_timeout(LONG).map(|()| frees(&device) >= before + dropped));
            is_done.store(true, SeqCst);
            assert!(outcome?);
            feeder.join().unwrap()
        })
    });
}
