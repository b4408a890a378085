//! Streams, events, and the order that tracking gives their work.

use tidegate::{
    Buffer, Device, DeviceSpec, DriverCall, Error, PinnedBuffer, Priority, Result, SharedSlice, SimulationOptions,
    Stream,
};

use crate::helpers::{elsewhere, is_held, on_simulated_streams, on_streams};
use crate::support::{LONG, MIB, on_device};

fn waits_in(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<u64> {
    let before = device.driver_calls();
    work().map(|()| device.driver_calls().since(&before).of(DriverCall::WaitEvent))
}

#[test]
fn handles_and_buffers_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Device, Stream, Buffer<f32>, PinnedBuffer<u8>, SharedSlice<u8>, tidegate::Event, Error)>();
    on_device(|device| {
        let buffer = elsewhere(|| device.stream_with_priority(Priority::Highest)?.upload(&[5u8]))?;
        assert_eq!(device.stream_with_priority(Priority::High)?.download(&buffer)?, [5]);
        Ok(())
    });
}

#[test]
fn a_write_waits_for_the_reads_on_every_stream_and_reads_not_for_each_other() {
    on_streams(|_, [writer, slow, quick]| {
        let mut x = writer.upload(&[1u32; 100])?;
        let stall = slow.stall(LONG)?;
        let slow_check = slow.verify_fill(&x, 1)?;
        assert_eq!(quick.verify_fill(&x, 1)?.wait()?, None);

        writer.fill(&mut x, 2)?;
        assert!(is_held(&writer));
        stall.release();
        assert_eq!(slow_check.wait()?, None);
        Ok(())
    });
}

#[test]
fn no_wait_is_added_where_the_order_is_known() {
    on_streams(|device, [a, b, c, d]| {
        let (mut x, mut y) = (a.alloc::<u32>(8)?, a.alloc::<u32>(8)?);
        let stall = a.stall(LONG)?;
        a.fill(&mut x, 1)?;
        a.fill(&mut y, 2)?;
        let read = |stream: &Stream, buffer| stream.verify_fill(buffer, 1).map(drop);

        assert_eq!(waits_in(&device, || read(&b, &x))?, 1);
        assert_eq!(waits_in(&device, || read(&b, &y))?, 0, "the first wait covered this write too");
        c.wait_stream(&b)?;
        assert_eq!(waits_in(&device, || read(&c, &x))?, 0, "c follows a through b");
        stall.release();
        c.synchronize()?;
        assert_eq!(waits_in(&device, || read(&d, &x))?, 0, "the host has seen it finish");
        Ok(())
    });
}

#[test]
fn an_event_covers_the_work_before_it_and_none_after() {
    on_streams(|_, [a, b]| {
        let first = a.stall(LONG)?;
        let event = a.record_event()?;
        let _second = a.stall(LONG)?;
        b.wait_event(&event)?;
        assert!(!event.query()? && is_held(&b));

        first.release();
        b.synchronize()?;
        assert!(event.query()? && !a.query()?);
        Ok(())
    });
}

#[test]
fn only_finished_timed_events_have_a_time() {
    on_streams(|_, [stream]| {
        let (plain, start, stall) = (stream.record_event()?, stream.record_timed_event()?, stream.stall(LONG)?);
        let end = stream.record_timed_event()?;
        assert!(matches!(end.elapsed_since(&start), Err(Error::NotReady)));
        stall.release();
        end.synchronize()?;
        assert!(!end.elapsed_since(&start)?.is_zero());
        assert!(matches!(end.elapsed_since(&plain), Err(Error::InvalidArgument { .. })));
        Ok(())
    });
}

#[test]
fn parts_are_tracked_apart_and_a_join_keeps_the_work_of_each() {
    on_streams(|_, [a, b, c]| {
        let mut front = a.alloc::<u32>(8)?;
        let mut back = front.split_off(4)?;
        let stall = b.stall(LONG)?;
        b.fill(&mut back, 2)?;
        a.fill(&mut front, 1)?;
        assert_eq!(a.download(&front)?, [1; 4]);

        let mut whole = back.join(front).unwrap_err().into_inner();
        whole.join(back)?;
        let copy = c.alloc_copy(&whole)?;
        assert!(is_held(&c));
        stall.release();
        assert_eq!(c.download(&copy)?, [1, 1, 1, 1, 2, 2, 2, 2]);
        Ok(())
    });
}

#[test]
fn memory_is_freed_with_its_last_part_or_slice() {
    on_streams(|device, [stream]| {
        let mut parts = stream.upload(&[1u8, 2, 3, 4, 5])?.into_chunks(2)?;
        assert_eq!(parts.iter().map(Buffer::len).collect::<Vec<_>>(), [2, 2, 1]);
        let slice = parts.remove(1).into_shared().cast::<u16>()?;
        drop(parts);
        assert_eq!(stream.download(&slice.slice(..)?)?, [u16::from_le_bytes([3, 4])]);
        assert_eq!(device.memory_stats().live_bytes, 5);
        drop(slice);
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}

#[test]
fn bad_ranges_lengths_and_casts_are_errors() {
    on_streams(|_, [stream]| {
        let (mut x, y) = (stream.alloc::<u8>(8)?, stream.alloc::<u8>(9)?);
        assert!(matches!(x.view(4..9), Err(Error::OutOfBounds { start: 4, end: 9, len: 8, .. })));
        assert!(matches!(x.view(..=usize::MAX), Err(Error::OutOfBounds { .. })));
        assert!(matches!(x.split_off(9), Err(Error::OutOfBounds { .. })));
        assert!(matches!(stream.copy(&y, &mut x), Err(Error::LengthMismatch { expected: 9, found: 8, .. })));
        assert!(x.view(1..5)?.cast::<u32>().is_err(), "it is not aligned");
        assert_eq!(y.cast::<u16>().unwrap_err().into_inner().len(), 9);
        assert_eq!(x.cast::<u32>()?.len(), 2);
        Ok(())
    });
}

#[test]
fn data_survives_a_copy_in_every_direction() {
    on_streams(|device, [stream]| {
        // More than one staging buffer holds.
        let numbers: Vec<u32> = (0..5 * MIB as u32).collect();
        let second = stream.alloc_copy(&stream.upload(&numbers)?)?;
        let (mut pinned, mut other) = (device.alloc_pinned(numbers.len())?, device.pin(vec![0; numbers.len()])?);
        stream.copy(&second, &mut pinned)?;
        stream.copy(&pinned, &mut other)?;
        assert!(other.read()? == numbers);
        assert!(stream.download(&stream.alloc_copy(&other)?)? == numbers);
        assert_eq!(stream.download(&stream.upload::<u32>(&[])?)?, []);
        Ok(())
    });
}

#[test]
fn copies_and_waits_cross_devices_but_kernels_do_not() {
    on_simulated_streams(SimulationOptions::new().devices(2), |_, [here, there]| {
        let mut x = here.alloc::<u32>(4)?;
        let stall = here.stall(LONG)?;
        here.fill(&mut x, 6)?;
        let y = there.alloc_copy(&x)?;
        assert!(is_held(&there));
        stall.release();
        assert_eq!(there.download(&y)?, [6; 4]);

        assert!(matches!(there.fill(&mut x, 0), Err(Error::WrongDevice { .. })));
        let stranger = Device::simulated()?.stream()?;
        assert!(matches!(stranger.alloc_copy(&x), Err(Error::WrongDevice { .. })));
        assert!(matches!(stranger.wait_stream(&here), Err(Error::WrongDevice { .. })));
        Ok(())
    });
}

#[test]
fn a_name_opens_one_shared_device_and_never_another_kind() {
    let spec = DeviceSpec::from_env().unwrap();
    assert_eq!(Device::open(spec).unwrap(), Device::from_env().unwrap());
    assert_eq!(Device::open(spec).unwrap().id().to_string(), spec.to_string());
    assert!(matches!(Device::cuda(9999), Err(Error::Unavailable { .. })));
    assert_eq!(" CUDA ".parse::<DeviceSpec>().unwrap(), DeviceSpec::Cuda(0));
    for name in ["", "gpu", "cuda:", "cuda:-1", "sim:0"] {
        assert!(name.parse::<DeviceSpec>().unwrap_err().to_string().contains("use sim, cuda or cuda:N"));
    }
}

#[test]
fn a_foreign_stream_is_known_again_and_not_confused_with_its_successor() {
    on_streams(|device, [first]| {
        // SAFETY: each stream is alive during the call, and nothing is kept but its identity.
        let identify =
            |stream: &Stream| unsafe { device.with_foreign_stream(stream.expose_raw(), |seen| Ok(seen.id())) };
        let id = identify(&first)?;
        assert_eq!(elsewhere(|| identify(&first))?, id);

        // SAFETY: as above, and the buffer is from the caching allocator.
        let buffer = unsafe { device.with_foreign_stream(first.expose_raw(), |seen| seen.upload(&[4u8])) }?;
        drop(first);
        device.synchronize()?;
        let second = device.stream()?;
        assert_ne!(identify(&second)?, id);
        assert_eq!(second.download(&buffer)?, [4]);
        drop(buffer);
        device.synchronize()?;
        device.trim()?;
        assert_eq!(device.memory_stats().held_bytes, 0);
        Ok(())
    });
}

#[test]
fn an_adopted_stream_that_cannot_be_marked_at_its_drop_is_still_waited_for() {
    on_simulated_streams(SimulationOptions::new(), |simulation, [owner, reader]| {
        let device = owner.device();
        // SAFETY: the owner outlives the adopted stream.
        let adopted = unsafe { device.adopt_stream(owner.expose_raw()) }?;
        let (stall, x) = (adopted.stall(LONG)?, adopted.upload(&[3u8])?);
        simulation.fail_call(device, DriverCall::RecordEvent, 1)?;
        drop(adopted);

        let copy = reader.alloc_copy(&x)?;
        assert!(is_held(&reader));
        stall.release();
        assert_eq!(reader.download(&copy)?, [3]);
        device.synchronize()
    });
}

#[test]
fn a_wait_inside_a_raw_scope_covers_the_raw_work() {
    on_streams(|device, [stream]| {
        stream.borrow_raw(|scope| {
            // SAFETY: the handle is used only inside the scope.
            let _stall = unsafe { device.adopt_stream(scope.stream()) }?.stall(LONG)?;
            assert!(!stream.query()?);
            Ok(())
        })
    });
}
