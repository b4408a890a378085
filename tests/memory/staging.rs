//! Staging has a bound with nothing set, and what lies outside a limit is small, however many streams and threads there are.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use tidegate::{Device, DriverCall, Error, Result, SimulationOptions, Stall, Stream};

use crate::helpers::{in_parallel, round_trip, simulated, with_streams};
use crate::support::{KIB, LONG, MIB, MOMENT, await_calls, await_waiter, eventually, on_device, on_simulation};

/// All the reserves.
const OUTSIDE: usize = 4 * MIB;

/// The default bound on a host of 128 MiB.
const BOUND: usize = 16 * MIB;

fn small_host() -> SimulationOptions {
    SimulationOptions::new().host_memory(8 * BOUND)
}

/// Streams that all wait for one stall. A card runs only so many kernels at once.
fn stalled_streams(device: &Device, count: usize) -> Result<(Stall, Vec<Stream>)> {
    let gate = device.stream()?;
    let stall = gate.stall(LONG)?;
    let stalled = |_| device.stream().and_then(|stream| stream.wait_stream(&gate).map(|()| stream));
    Ok((stall, (0..count).map(stalled).collect::<Result<_>>()?))
}

/// Leaves the limit no room, and returns what is pinned outside it already.
fn fill_the_limit(device: &Device) -> Result<usize> {
    let stats = device.pinned_pool().stats();
    device.pinned_pool().set_limit(Some(stats.in_use_bytes)).map(|()| stats.own_bytes)
}

#[test]
fn the_default_bound_is_an_eighth_of_the_hosts_memory_until_a_cap_is_set() {
    simulated(small_host(), |device, []| {
        assert_eq!(device.pinned_pool().stats().staging_bound_bytes, BOUND);
        device.pinned_pool().set_total_cap(10 * BOUND);
        assert_eq!(device.pinned_pool().stats().staging_bound_bytes, 10 * BOUND);

        let total = std::fs::read_to_string("/proc/meminfo").unwrap();
        let total = total.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * KIB;
        assert!((1..=total / 8).contains(&Device::simulated()?.pinned_pool().stats().staging_bound_bytes));
        Ok(())
    });
}

#[test]
fn the_devices_of_a_host_divide_the_default_bound() {
    on_simulation(small_host().devices(4), |simulation| {
        let bounds = simulation.devices().iter().map(|device| device.pinned_pool().stats().staging_bound_bytes);
        assert!(bounds.eq([BOUND / 4; 4]));
        Ok(())
    });
}

#[test]
fn with_nothing_set_uploads_behind_a_stall_wait_only_at_the_bound_and_hold_up_no_other_stream() {
    simulated(small_host(), |device, [stalled, other]| {
        let pool = device.pinned_pool();
        let stall = stalled.stall(LONG)?;
        let upload = |number| stalled.upload(&vec![number; MIB]);
        let mut buffers = (0..(BOUND / MIB) as u8).map(upload).collect::<Result<Vec<_>>>()?;
        assert!(!stalled.query()?);

        thread::scope(|scope| {
            let uploader = scope.spawn(|| ((BOUND / MIB) as u8..50).map(upload).collect::<Result<Vec<_>>>());
            round_trip(&other, &vec![7u8; 9 * MIB])?;
            assert!(matches!(stalled.download_timeout(&buffers[0], MOMENT), Err(Error::Timeout { .. })));
            assert!(!uploader.is_finished() && pool.stats().staging_bytes == BOUND);
            stall.release();
            uploader.join().unwrap().map(|rest| buffers.extend(rest))
        })?;
        assert!(pool.stats().peak_held_bytes < 2 * BOUND, "{pool:?}");
        for (buffer, number) in buffers.iter().zip(0u8..) {
            assert!(stalled.download(buffer)? == vec![number; MIB]);
        }
        Ok(())
    });
}

#[test]
fn the_first_chunks_of_many_stalled_streams_have_a_bound_too() {
    simulated(small_host(), |device, []| {
        let (pool, (stall, streams)) = (device.pinned_pool(), stalled_streams(&device, 50)?);
        thread::scope(|scope| {
            let uploads = scope.spawn(|| in_parallel(&streams, |stream| stream.upload(&vec![1u8; 2 * MIB])));
            eventually(|| pool.stats().staging_bytes >= 2 * BOUND);
            round_trip(&device.stream()?, &vec![7u8; MIB])?;
            let stats = pool.stats();
            assert!(stats.staging_bytes == 2 * BOUND && stats.own_bytes <= OUTSIDE, "{stats:?}");
            assert!(stats.peak_held_bytes <= 2 * BOUND + stats.in_use_bytes, "{stats:?}");
            stall.release();
            uploads.join().unwrap().map(drop)
        })
    });
}

#[test]
fn a_capture_keeps_more_uploads_than_the_bound_and_waits_for_no_staging() {
    simulated(small_host(), |_, [stream]| {
        let elements = vec![3u8; BOUND];
        let (mut target, stall) = (stream.alloc::<u8>(BOUND)?, stream.stall(LONG)?);
        stream.upload_into(&vec![1; BOUND], &mut target)?;
        let (graph, ()) =
            stream.capture(|stream| (0..3).try_for_each(|_| stream.upload_into(&elements, &mut target)))?;
        assert!(!stream.query()?);
        stall.release();
        stream.replay(&graph)?;
        assert!(stream.download(&target)? == elements);
        Ok(())
    });
}

#[test]
fn a_captured_upload_that_the_limit_has_no_room_for_is_kept_on_the_device() {
    on_device(|device| {
        device.pinned_pool().set_limit(Some(MIB))?;
        let (stream, elements) = (device.stream()?, Vec::from_iter(0..MIB as u32));
        let (graph, mut uploaded) = stream.capture(|stream| stream.upload(&elements))?;
        for _ in 0..2 {
            stream.fill(&mut uploaded, 0).and_then(|()| stream.replay(&graph))?;
            assert!(stream.download(&uploaded)? == elements);
        }
        assert!(device.pinned_pool().stats().peak_held_bytes <= MIB);
        Ok(())
    });
}

#[test]
fn a_token_goes_to_each_of_hundreds_of_stalled_streams_with_no_wait_and_little_pinned() {
    on_device(|device| {
        let (stall, streams) = stalled_streams(&device, 200)?;
        let own = fill_the_limit(&device)?;
        let tokens =
            streams.iter().zip(0u32..).map(|(stream, token)| stream.upload(&[token])).collect::<Result<Vec<_>>>()?;
        assert!(!streams[0].query()? && device.pinned_pool().stats().own_bytes <= own + MIB);
        stall.release();
        tokens.iter().zip(0..).try_for_each(|(it, token)| streams[0].download(it).map(|it| assert_eq!(it, [token])))
    });
}

// On a card, this many streams share its few hardware queues, and so a stall holds up the others there.
#[test]
fn stalled_streams_that_have_taken_every_reserve_hold_up_no_other_stream() {
    simulated(SimulationOptions::new(), |device, [other]| {
        let (stall, streams) = stalled_streams(&device, 40)?;
        let (own, pool) = (fill_the_limit(&device)?, device.pinned_pool());
        let copy = |(stream, value): (&Stream, u32)| round_trip(stream, &Vec::from_iter(value..value + 200_000));
        thread::scope(|scope| {
            let copies = scope.spawn(|| in_parallel(streams.iter().zip(0..), copy));
            eventually(|| pool.stats().own_bytes == own + 2 * MIB);
            copy((&other, 1000))?;
            assert!(!streams[0].query()?);
            stall.release();
            copies.join().unwrap()
        })?;
        assert!(pool.stats().own_bytes <= own + OUTSIDE, "{pool:?}");
        Ok(())
    });
}

#[test]
fn a_hundred_threads_copy_under_a_full_limit_through_a_few_reserves() {
    with_streams(|device, [shared]| {
        let own = fill_the_limit(&device)?;
        in_parallel(0..100u32, |value| {
            let stream = if value.is_multiple_of(2) { shared.clone() } else { device.stream()? };
            let elements = Vec::from_iter(value..value + 200_000);
            stream.sleep(MOMENT / 10)?;
            shared.download(&stream.upload(&elements)?).map(|back| assert!(back == elements))
        })?;
        let stats = device.pinned_pool().stats();
        assert!(stats.peak_held_bytes == 0 && stats.own_bytes <= own + OUTSIDE, "{stats:?}");
        Ok(())
    });
}

#[test]
fn a_pinned_buffer_that_fits_waits_for_the_chunk_of_a_download_and_is_not_refused() {
    with_streams(|device, [stream]| {
        let pool = device.pinned_pool();
        let (source, stall) = (stream.alloc_zeroed::<u8>(MIB)?, stream.stall(LONG)?);
        let before = pool.stats().in_use_bytes;
        pool.set_limit(Some(before + 4 * MIB))?;
        thread::scope(|scope| {
            let download = scope.spawn(|| stream.download(&source));
            eventually(|| pool.stats().in_use_bytes == before + MIB);
            let all = scope.spawn(|| device.alloc_pinned::<u8>(4 * MIB));
            (0..10).for_each(|_| await_waiter(&device));
            stall.release();
            download.join().unwrap().and(all.join().unwrap().map(drop))
        })
    });
}

#[test]
fn a_pinned_buffer_that_fits_is_never_refused_beside_threads_that_keep_copying() {
    on_device(|device| {
        let (pool, is_done) = (device.pinned_pool(), AtomicBool::new(false));
        pool.set_limit(Some(pool.stats().in_use_bytes + 2 * MIB))?;
        let copy = |_| {
            let (stream, elements) = (device.stream()?, vec![1u8; 2 * MIB]);
            while !is_done.load(SeqCst) {
                round_trip(&stream, &elements)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let copiers = scope.spawn(|| in_parallel(0..2, copy));
            let outcome = (0..30).try_for_each(|_| {
                await_calls(&device, DriverCall::Copy, 4);
                device.alloc_pinned::<u8>(2 * MIB).map(drop)
            });
            is_done.store(true, SeqCst);
            copiers.join().unwrap().and(outcome)
        })
    });
}
