//! Pinned memory is bounded and visible.

use std::thread;
use std::time::Duration;

use tidegate::{DriverCall, Error, HostAccessibleAllocator, HostAccessibleBackend, Result, SimulationOptions};

use crate::helpers::{calls_during, in_parallel, round_trip, simulated, with_streams};
use crate::support::{KIB, LONG, MIB, MOMENT, await_waiter, eventually, on_device};

fn is_out_of_pinned<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Error::OutOfPinnedMemory { .. }))
}

#[test]
fn every_pinned_byte_shows_in_the_statistics() {
    simulated(SimulationOptions::new(), |device, [stream]| {
        let pool = device.pinned_pool();
        let slabs = HostAccessibleAllocator::with_backend(&device, HostAccessibleBackend::MappedPinned)?;
        let (_block, _in_place) = (slabs.alloc::<u8>(1)?, device.pin(vec![0u8; 3 * MIB])?);
        let (oversize, stall) = (device.alloc_pinned::<u8>(200 * MIB)?, stream.stall(LONG)?);
        drop((oversize, stream.upload(&vec![0u8; 8 * MIB])?));

        let stats = pool.stats();
        assert_eq!((stats.in_use_bytes, stats.kept_bytes, stats.staging_bytes), (3 * MIB + 4 * KIB, 8 * MIB, 8 * MIB));
        assert_eq!((stats.leaving_bytes, stats.held_bytes), (200 * MIB, 213 * MIB + 4 * KIB));
        stall.release();
        device.synchronize()?;
        let later = pool.stats();
        assert_eq!((later.leaving_bytes, later.staging_bytes, later.peak_held_bytes), (0, 0, stats.held_bytes));
        Ok(())
    });
}

#[test]
fn uploads_behind_a_stalled_stream_wait_at_a_cap_or_a_limit_and_hold_up_no_other_stream() {
    with_streams(|device, [stalled, other]| {
        let pool = device.pinned_pool();
        for is_limit in [false, true] {
            let (bound, stall) = (16 * MIB, stalled.stall(LONG)?);
            let with_stall = bound + pool.stats().in_use_bytes;
            pool.set_total_cap(if is_limit { usize::MAX } else { bound });
            pool.set_limit(is_limit.then_some(with_stall))?;
            let stream = stalled.clone();
            let uploader = thread::spawn(move || {
                (0..50).map(|number| stream.upload(&vec![number; MIB])).collect::<Result<Vec<_>>>()
            });

            eventually(|| pool.stats().staging_bytes == bound);
            round_trip(&other, &vec![7u8; MIB])?;
            assert!(!uploader.is_finished() && !stalled.query()?);
            stall.release();
            let buffers = uploader.join().unwrap()?;

            // Past a cap go the other stream's chunk, and an earlier one whose unpinning waits for the stall.
            let past_bound = if is_limit { 0 } else { 2 * MIB };
            assert!(pool.stats().peak_held_bytes <= with_stall + past_bound, "{pool:?}");
            for (buffer, number) in buffers.iter().zip(0u8..) {
                assert!(stalled.download(buffer)? == vec![number; MIB]);
            }
            pool.release();
            device.synchronize()?;
            device.reset_peaks();
        }
        Ok(())
    });
}

#[test]
fn copies_go_through_however_low_the_bounds() {
    with_streams(|device, [stream]| {
        let pool = device.pinned_pool();
        let elements: Vec<[u8; 3]> =
            (0..1_000_003u32).map(|number| [number as u8, (number >> 8) as u8, (number >> 16) as u8]).collect();
        for (cap, limit) in [(0, None), (MIB, Some(MIB)), (MIB, Some(0))] {
            pool.set_total_cap(cap);
            pool.set_limit(limit)?;
            device.synchronize()?;
            device.reset_peaks();
            round_trip(&stream, &elements)?;
            assert!(limit.is_none_or(|limit| pool.stats().peak_held_bytes <= limit), "{pool:?}");
        }
        assert!(pool.stats().own_bytes >= 256 * KIB);
        Ok(())
    });
}

#[test]
fn a_stalled_stream_keeps_no_other_from_copying_under_a_full_limit() {
    with_streams(|device, [stalled, other]| {
        let pool = device.pinned_pool();
        let (own, stall) = (pool.stats().own_bytes, stalled.stall(LONG)?);
        pool.set_limit(Some(pool.stats().in_use_bytes))?;
        stalled.upload(&[1u32])?;
        assert!(other.download(&other.upload(&vec![2u8; MIB])?)? == vec![2; MIB] && !stalled.query()?);
        assert_eq!(pool.stats().own_bytes, own + 4 * KIB + 256 * KIB);

        stall.release();
        pool.release();
        device.synchronize()?;
        assert_eq!(pool.stats().own_bytes, own);
        Ok(())
    });
}

#[test]
fn at_a_limit_a_busy_buffer_is_waited_for_rather_than_unpinned() {
    with_streams(|device, [stalled, other]| {
        let pool = device.pinned_pool();
        let _stall = stalled.stall(LONG)?;
        pool.set_limit(Some(pool.stats().in_use_bytes + 8 * MIB))?;
        let round = |_| other.sleep(MOMENT / 10).and(other.alloc_copy(&device.alloc_pinned::<u8>(8 * MIB)?)).map(drop);
        assert_eq!(calls_during(&device, DriverCall::Pin, || (0..10).try_for_each(round))?, 1);
        assert!(!stalled.query()?);
        Ok(())
    });
}

#[test]
fn a_limit_evicts_and_waits_before_it_refuses() {
    with_streams(|device, [stream]| {
        let pool = device.pinned_pool();
        let (pending, stall) = (device.alloc_pinned::<u8>(40 * MIB)?, stream.stall(LONG)?);
        pool.set_limit(Some(64 * MIB))?;
        drop((stream.alloc_copy(&pending)?, pending));
        assert!(is_out_of_pinned(device.alloc_pinned_timeout::<u8>(48 * MIB, MOMENT)));

        let _most = thread::scope(|scope| {
            let waiter = scope.spawn(|| device.alloc_pinned::<u8>(48 * MIB));
            await_waiter(&device);
            stall.release();
            waiter.join().unwrap()
        })?;
        let refusal = device.alloc_pinned::<u8>(17 * MIB).unwrap_err().to_string();
        assert!(refusal.starts_with("out of pinned host memory: asked for 17.0 MiB"), "{refusal}");
        assert!(refusal.ends_with("limit 64.0 MiB"), "{refusal}");
        assert!(is_out_of_pinned(device.pin(vec![0u8; 17 * MIB]).map_err(Error::from)));
        drop(device.pin(vec![0u8; 16 * MIB])?);
        drop(device.alloc_pinned::<u8>(15 * MIB + 1)?);
        assert!(pool.stats().peak_held_bytes <= 64 * MIB);

        pool.set_limit(Some(32 * MIB))?;
        assert!(is_out_of_pinned(device.alloc_pinned_timeout::<u8>(1, Duration::ZERO)));
        Ok(())
    });
}

#[test]
fn threads_that_all_just_fit_are_never_refused_pinned_memory() {
    on_device(|device| {
        device.pinned_pool().set_limit(Some(4 * MIB))?;
        let churn = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..100).try_for_each(|_| device.alloc_pinned::<u8>(random.usize(MIB / 2..=MIB)).map(drop))
        };
        in_parallel(0..4, churn).map(drop)
    });
}

#[test]
fn a_steady_size_displaces_stale_ones_and_is_pinned_once() {
    on_device(|device| {
        device.pinned_pool().set_total_cap(64 * MIB);
        (1..=10).try_for_each(|mebibytes| device.alloc_pinned::<u8>(mebibytes * MIB).map(drop))?;
        let steady = || (0..100).try_for_each(|_| device.alloc_pinned::<u8>(16 * MIB).map(drop));
        assert_eq!(calls_during(&device, DriverCall::Pin, steady)?, 1);
        assert!(device.pinned_pool().stats().kept_bytes <= 64 * MIB);
        Ok(())
    });
}

#[test]
fn a_cycle_of_sizes_just_over_the_cap_keeps_most_of_itself() {
    on_device(|device| {
        device.pinned_pool().set_total_cap(85 * 64 * KIB);
        let cycle = || (8..16).try_for_each(|size| device.alloc_pinned::<u8>(size * 64 * KIB).map(drop));
        cycle()?;
        assert_eq!(calls_during(&device, DriverCall::Pin, || (0..10).try_for_each(|_| cycle()))?, 10);
        Ok(())
    });
}
