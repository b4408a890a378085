//! A stream for each thread, and the driver's own pools.

use std::collections::HashSet;
use std::sync::Barrier;
use std::thread;

use tidegate::{AllocOptions, Buffer, Device, DriverCall, Result, SimulationOptions, Source, Stream, StreamId};

use crate::helpers::{SOURCES, calls_during, in_parallel, is_refused, touch, with_limit, with_streams};
use crate::support::{LONG, MIB, alloc_from, on_device, on_simulation};

fn from_pool(stream: &Stream, bytes: usize) -> Result<Buffer<u8>> {
    alloc_from(stream, Source::DriverPool, bytes)
}

/// The thread has ended, and so returned its stream, when this returns.
fn on_a_new_thread<R: Send>(device: &Device, work: impl FnOnce(Stream) -> Result<R> + Send) -> Result<R> {
    thread::scope(|scope| scope.spawn(|| work(device.thread_stream()?)).join().unwrap())
}

fn streams_of_threads_alive_together(device: &Device, count: usize) -> Result<HashSet<StreamId>> {
    let together = Barrier::new(count);
    let stream = |_| (device.thread_stream().map(|stream| stream.id()), together.wait()).0;
    in_parallel(0..count, stream).map(HashSet::from_iter)
}

#[test]
fn thread_stream_is_reused_by_later_threads() {
    on_device(|device| {
        let allocate = |_| on_a_new_thread(&device, |stream| stream.alloc_zeroed::<u8>(100).map(|_| stream.id()));
        let streams = (0..100).map(allocate).collect::<Result<HashSet<_>>>()?;
        assert_eq!(streams.len(), 1);
        assert!(!streams.contains(&device.default_stream().id()));
        Ok(())
    });
}

#[test]
fn thread_streams_of_concurrent_threads_differ() {
    on_device(|device| {
        assert_eq!(streams_of_threads_alive_together(&device, 2)?.len(), 2);
        assert_eq!(device.thread_stream()?, device.thread_stream()?);
        Ok(())
    });
}

#[test]
fn a_service_holds_only_as_many_streams_as_it_had_threads_at_once() {
    on_device(|device| {
        let streams = streams_of_threads_alive_together(&device, 64)?;
        assert_eq!(streams.len(), 64);
        let use_one = |_| on_a_new_thread(&device, |stream| Ok(stream.id())).map(|id| assert!(streams.contains(&id)));
        assert_eq!(calls_during(&device, DriverCall::CreateStream, || (0..1000).try_for_each(use_one))?, 0);
        Ok(())
    });
}

#[test]
fn a_thread_has_a_stream_on_each_device() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        for device in simulation.devices() {
            assert_eq!(device.thread_stream()?.device(), device);
        }
        Ok(())
    });
}

#[test]
fn buffer_outlives_its_allocating_thread() {
    on_device(|device| {
        let before = device.driver_calls();
        let (mut buffer, first) = on_a_new_thread(&device, |stream| Ok((from_pool(&stream, MIB)?, stream.id())))?;
        assert_eq!(on_a_new_thread(&device, |stream| stream.alloc_zeroed::<u8>(100).map(|_| stream.id()))?, first);

        let main = device.stream()?;
        main.fill(&mut buffer, 5)?;
        let check = main.verify_fill(&buffer, 5)?;
        drop(buffer);
        assert_eq!(check.wait()?, None);
        device.synchronize()?;
        let calls = device.driver_calls().since(&before);
        assert_eq!((calls.of(DriverCall::PoolAllocate), calls.of(DriverCall::PoolFree)), (1, 1));
        on_a_new_thread(&device, |stream| from_pool(&stream, MIB).and_then(|_| stream.synchronize()))
    });
}

#[test]
fn handled_pool_failure_leaves_no_error() {
    with_streams(|device, [stream]| {
        device.set_driver_pool_cap(Some(4 * MIB))?;
        let before = device.driver_calls();
        let (mut large, _small) = (from_pool(&stream, 6 * MIB)?, from_pool(&stream, 3 * MIB)?);
        // The driver would allow this one, but the cap does not.
        let _over_the_cap = from_pool(&stream, 2 * MIB)?;
        let calls = device.driver_calls().since(&before);
        assert_eq!((calls.of(DriverCall::Allocate), calls.of(DriverCall::PoolAllocate)), (2, 1));

        stream.fill(&mut large, 1)?;
        assert_eq!(stream.verify_fill(&large, 1)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn a_pool_call_that_fails_falls_back_too() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let stream = device.stream()?;
        simulation.fail_call(device, DriverCall::PoolAllocate, 1)?;
        stream.fill(&mut from_pool(&stream, 2 * MIB)?, 1)?;
        device.synchronize()?;
        assert_eq!((device.driver_calls().of(DriverCall::Free), device.memory_stats().held_bytes), (1, 0));
        Ok(())
    });
}

#[test]
fn a_pool_frees_in_stream_order_and_trim_empties_it() {
    with_streams(|device, [stream]| {
        let (free_before, stall) = (device.free_memory()?, stream.stall(LONG)?);
        for _ in 0..10 {
            touch(&stream, &mut from_pool(&stream, 256 * MIB)?)?;
        }
        assert_eq!(device.memory_stats().held_bytes, 256 * MIB);
        assert_eq!(device.trim()?, 0, "the frees have not happened yet");
        stall.release();
        stream.synchronize()?;
        assert_eq!(device.trim()?, 256 * MIB);
        assert!(device.free_memory()? + 64 * MIB >= free_before);
        Ok(())
    });
}

#[test]
fn trim_reaches_what_was_freed_on_streams_that_have_gone() {
    on_device(|device| {
        let free_before = device.free_memory()?;
        for bytes in [512 * MIB, MIB, MIB] {
            drop(from_pool(&device.stream()?, bytes)?);
            device.synchronize()?;
        }
        assert_eq!(device.trim()?, 512 * MIB);
        assert!(device.free_memory()? + 16 * MIB >= free_before);
        Ok(())
    });
}

#[test]
fn a_pool_free_after_a_stream_has_gone_does_not_wait_for_running_work() {
    on_device(|device| {
        // It is made first, or it would take over the timeline of the stream that goes.
        let stalled = device.stream()?;
        let buffer = from_pool(&stalled, MIB)?;
        drop(from_pool(&device.stream()?, MIB)?);
        device.synchronize()?;

        let (_stall, before) = (stalled.stall(LONG)?, device.driver_calls());
        drop(buffer);
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Other), 1, "the earlier free is acknowledged");
        assert!(!stalled.query()?);
        Ok(())
    });
}

#[test]
fn a_pool_buffer_in_use_elsewhere_does_not_hold_up_its_own_stream() {
    with_streams(|_, [own, other]| {
        let mut buffer = from_pool(&own, MIB)?;
        own.fill(&mut buffer, 1)?;
        let stall = other.stall(LONG)?;
        let check = other.verify_fill(&buffer, 1)?;
        drop(buffer);
        own.fill(&mut from_pool(&own, MIB)?, 2)?;
        own.synchronize()?;
        assert!(!other.query()?);
        stall.release();
        assert_eq!(check.wait()?, None);
        Ok(())
    });
}

#[test]
fn the_limit_covers_every_source_together() {
    with_limit(30 * MIB, |device, [stream]| {
        let _held = SOURCES.iter().map(|&source| alloc_from(&stream, source, 10 * MIB)).collect::<Result<Vec<_>>>()?;
        assert_eq!(device.memory_stats().live_bytes, 30 * MIB);
        assert!(SOURCES.iter().all(|&source| is_refused(alloc_from(&stream, source, 1))));
        Ok(())
    });
}

#[test]
fn a_free_that_is_only_queued_makes_no_room_for_other_streams() {
    with_limit(64 * MIB, |_, [stalled, other]| {
        let stall = stalled.stall(LONG)?;
        drop(from_pool(&stalled, 64 * MIB)?);
        let at_once = AllocOptions::new().source(Source::DriverPool).timeout(std::time::Duration::ZERO);
        assert!(is_refused(other.alloc_with::<u8>(64 * MIB, at_once)));
        stall.release();
        from_pool(&other, 64 * MIB).map(drop)
    });
}
