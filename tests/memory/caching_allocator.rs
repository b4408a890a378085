//! The caching allocator: reuse, limits, and the faults that other allocators have had.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use tidegate::{
    AllocOptions, Buffer, Device, DriverCall, Error, HostAccessibleAllocator, PinnedVec, Result, SimulationOptions,
    Source, Stream,
};

use crate::helpers::{
    SOURCES, drop_behind_stall, in_parallel, is_refused, many, simulated, touch, with_limit, with_streams,
};
use crate::support::{
    GRANULE, KIB, LONG, MIB, MOMENT, alloc_from, await_waiter, eventually, on_device, on_simulation, with_deadline,
};

#[test]
fn statistics_follow_the_buffers_and_trim_gives_everything_back() {
    with_streams(|device, [stream]| {
        let (small, large) = (stream.alloc::<u8>(1000)?, stream.alloc::<u8>(40 * MIB)?);
        assert!(small.address().get() % 256 == 0 && large.address().get() % 256 == 0);
        let stall = drop_behind_stall(&stream, [large])?;

        device.trim()?;
        let stats = device.memory_stats();
        assert_eq!((stats.live_bytes, stats.peak_live_bytes), (1000, 40 * MIB + 1000));
        assert_eq!((stats.pending_bytes, stats.held_bytes), (40 * MIB, 42 * MIB));

        drop((stall, small));
        stream.synchronize()?;
        assert_eq!(device.trim()?, 42 * MIB);
        let stats = device.memory_stats();
        assert_eq!((stats.held_bytes, stats.pending_bytes, stats.peak_held_bytes), (0, 0, 42 * MIB));
        Ok(())
    });
}

#[test]
fn a_warm_loop_on_one_stream_makes_no_call_but_its_launches() {
    on_device(|device| {
        for stream in [device.stream()?, device.default_stream()] {
            let round = |bytes| stream.fill(&mut stream.alloc::<u8>(bytes)?, 0);
            let mut old = stream.alloc::<u32>(4)?;
            round(2 * MIB)?;
            device.synchronize()?;

            let warm = device.driver_calls();
            (0..10_000).try_for_each(|number| round(if number % 100 == 0 { 2 * MIB } else { 1000 }))?;
            let calls = device.driver_calls().since(&warm);
            assert_eq!((calls.of(DriverCall::Launch), calls.total()), (10_000, 10_000), "{calls:?}");

            stream.sleep(MOMENT)?;
            stream.fill(&mut old, 5)?;
            assert_eq!(device.stream()?.download(&old)?, [5; 4]);
        }
        Ok(())
    });
}

#[test]
fn a_write_on_a_new_stream_survives_the_unfinished_write_of_a_dropped_one() {
    with_limit(4 * MIB, |device, [old]| {
        let (mut x, stall) = (old.alloc::<u8>(4 * MIB)?, old.stall(LONG)?);
        old.fill(&mut x, 1)?;
        let address = x.address();
        drop((x, old));

        let new = device.stream()?;
        let mut y = new.alloc::<u8>(4 * MIB)?;
        assert_eq!(y.address(), address);
        new.fill(&mut y, 2)?;
        assert!(matches!(new.synchronize_timeout(MOMENT), Err(Error::Timeout { .. })));
        stall.release();
        device.synchronize()?;
        assert_eq!(new.verify_fill(&y, 2)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_is_not_overwritten_while_another_stream_reads_it() {
    with_streams(|device, [a, b]| {
        for (bytes, limit) in [(1000, None), (8 * MIB, None), (8 * MIB, Some(8 * MIB))] {
            device.synchronize()?;
            device.trim()?;
            device.set_memory_limit(limit)?;
            let mut x = a.alloc::<u8>(bytes)?;
            a.fill(&mut x, 1)?;
            let stall = b.stall(LONG)?;
            let check = b.verify_fill(&x, 1)?;
            drop(x);

            a.fill(&mut a.alloc::<u8>(bytes)?, 2)?;
            assert_eq!(a.synchronize_timeout(if limit.is_some() { MOMENT } else { LONG }).is_ok(), limit.is_none());
            stall.release();
            assert_eq!(check.wait()?, None);
        }
        Ok(())
    });
}

#[test]
fn record_stream_through_a_part_withholds_the_whole_block() {
    with_streams(|_, [a, b]| {
        let reuses_the_front = |is_recorded: bool| -> Result<bool> {
            let mut front = a.alloc::<u8>(4096)?;
            let (address, back) = (front.address(), front.split_off(2048)?);
            if is_recorded {
                back.record_stream(&b)?;
            }
            // The work that it protects comes after the call.
            let _stall = b.stall(LONG)?;
            drop((front, back));
            Ok(many(&a, GRANULE / 256, 256)?.iter().any(|buffer| buffer.address() == address))
        };
        assert!(reuses_the_front(false)?);
        assert!(!reuses_the_front(true)?);
        Ok(())
    });
}

#[test]
fn one_stalled_block_does_not_make_other_streams_hoard() {
    with_streams(|device, [stalled, a, b]| {
        let (bytes, _stall) = (2 * MIB, stalled.stall(LONG)?);
        let round = |reader: &Stream| {
            let mut x = a.alloc::<u8>(bytes)?;
            a.fill(&mut x.view_mut(..256)?, 1)?;
            reader.copy(&x.view(..256)?, &mut device.alloc_pinned::<u8>(bytes)?.view_mut(..256)?)?;
            reader.record_event()
        };
        round(&stalled)?;
        // The host stays a little ahead, so the latest blocks are never finished.
        let mut events = Vec::new();
        for number in 0..1000usize {
            events.push(round(&b)?);
            number.checked_sub(2).map_or(Ok(()), |earlier| events[earlier].synchronize())?;
        }
        assert!(device.memory_stats().peak_held_bytes <= 16 * bytes, "{:?}", device.memory_stats());
        assert!(device.pinned_pool().stats().kept_bytes <= 6 * bytes, "{:?}", device.pinned_pool());
        Ok(())
    });
}

#[test]
fn a_host_that_never_waits_stays_within_the_limit() {
    with_limit(256 * MIB, |device, [a, b]| {
        let round = |round: u8| {
            let mut x = a.alloc::<u8>(64 * MIB)?;
            let mut used = x.view_mut(..16 * KIB)?;
            a.fill(&mut used, round)?;
            b.sleep(Duration::from_millis(1))?;
            b.verify_fill(&used, round)
        };
        for check in (0..200).map(round).collect::<Result<Vec<_>>>()? {
            assert_eq!(check.wait()?, None);
        }
        assert!(device.memory_stats().peak_held_bytes <= 256 * MIB);
        Ok(())
    });
}

#[test]
fn a_limit_full_of_pending_frees_still_serves_every_source() {
    with_limit(64 * MIB, |device, [a, b]| {
        for (freed, wanted) in SOURCES.into_iter().flat_map(|freed| SOURCES.map(|wanted| (freed, wanted))) {
            let blocks = (0..8).map(|_| alloc_from(&a, freed, 8 * MIB)).collect::<Result<Vec<_>>>()?;
            let stall = drop_behind_stall(&a, blocks)?;

            // The frees stay pending until the request has been served, or has gone on waiting for them.
            let (b, before) = (b.clone(), device.driver_calls());
            let request = thread::spawn(move || alloc_from(&b, wanted, 60 * MIB));
            eventually(|| request.is_finished() || device.driver_calls().since(&before).of(DriverCall::Other) >= 10);
            stall.release();
            assert_eq!(request.join().unwrap()?.len(), 60 * MIB);
        }
        assert!(device.memory_stats().peak_held_bytes <= 64 * MIB);
        Ok(())
    });
}

#[test]
fn streams_that_run_one_after_another_share_one_buffer() {
    with_streams(|device, streams: [Stream; 40]| {
        for stream in &streams {
            touch(stream, &mut stream.alloc(256 * MIB)?)?;
            stream.synchronize()?;
        }
        assert_eq!(device.memory_stats().peak_held_bytes, 256 * MIB);
        Ok(())
    });
}

#[test]
fn pages_move_out_of_holes_and_live_blocks_stay_intact() {
    with_limit(128 * MIB, |device, [stream]| {
        drop(stream.alloc::<u8>(88 * MIB)?);
        // Each has a page to itself, and shares another with a hole.
        let mut kept: Vec<_> = many(&stream, 40, 3 * MIB)?.into_iter().step_by(4).collect();
        for (number, block) in kept.iter_mut().enumerate() {
            stream.fill(block, number as u8)?;
        }

        let mut large = stream.alloc::<u8>(88 * MIB)?;
        stream.fill(&mut large.view_mut(87 * MIB..)?, 0xff)?;
        assert!(device.memory_stats().peak_held_bytes <= 128 * MIB);
        for (number, block) in kept.iter().enumerate() {
            assert_eq!(stream.verify_fill(block, number as u8)?.wait()?, None);
        }
        Ok(())
    });
}

#[test]
fn small_and_large_blocks_take_each_others_room() {
    with_limit(32 * MIB, |_, [stream]| {
        drop(many(&stream, 32, MIB)?);
        let _large = stream.alloc::<u8>(31 * MIB)?;
        // No page is free now, only the last half of one.
        let _small = many(&stream, 4, MIB / 4)?;
        assert!(is_refused(stream.alloc::<u8>(1)));
        Ok(())
    });
}

#[test]
fn with_room_to_spare_a_stalled_stream_holds_up_no_other() {
    with_streams(|device, [a, b]| {
        let _stall = a.stall(LONG)?;
        for bytes in [1000, 8 * MIB] {
            a.fill(&mut a.alloc::<u8>(bytes)?, 1)?;
            for _ in 0..20 {
                b.fill(&mut b.alloc::<u8>(bytes)?, 2)?;
                b.synchronize()?;
            }
        }
        assert!(!a.query()?);
        assert!(device.memory_stats().peak_held_bytes <= 40 * MIB);
        Ok(())
    });
}

#[test]
fn a_block_serves_at_once_a_stream_that_follows_its_work() {
    with_streams(|_, [a, b]| {
        let x = a.alloc::<u8>(32 * MIB)?;
        let (address, _stall) = (x.address(), drop_behind_stall(&a, [x])?);
        b.wait_stream(&a)?;
        assert_eq!(b.alloc::<u8>(32 * MIB)?.address(), address);
        Ok(())
    });
}

#[test]
fn try_alloc_fails_where_alloc_would_wait() {
    with_limit(32 * MIB, |device, [stream]| {
        // Another source's memory serves the cache only once it has been given back.
        let _live = stream.alloc::<u8>(16 * MIB)?;
        let stall = drop_behind_stall(&stream, [alloc_from(&stream, Source::Plain, 16 * MIB)?])?;

        let error = stream.try_alloc::<u8>(16 * MIB).unwrap_err().to_string();
        let figures = "asked for 16.0 MiB; 16.0 MiB live, 16.0 MiB waiting on streams, 32.0 MiB held, limit 32.0 MiB";
        assert_eq!(error, format!("out of memory on {}: {figures}", device.id()));
        let waiter = thread::spawn(move || stream.alloc::<u8>(16 * MIB));
        await_waiter(&device);
        assert!(!waiter.is_finished());
        stall.release();
        waiter.join().unwrap().map(drop)
    });
}

#[test]
fn nothing_works_and_absurd_sizes_are_prompt_errors_from_every_allocator() {
    use Error::{OutOfMemory, OutOfPinnedMemory, TooLarge};
    with_streams(|device, [stream]| {
        let host_accessible = HostAccessibleAllocator::new(&device)?;
        let from = |source, len| stream.alloc_with::<u16>(len, AllocOptions::new().source(source)).map(drop);
        let allocators: [&dyn Fn(usize) -> Result<()>; 7] = [
            &|len| from(Source::Caching, len),
            &|len| from(Source::Plain, len),
            &|len| from(Source::DriverPool, len),
            &|len| device.alloc_pinned::<u16>(len).map(drop),
            &|len| PinnedVec::<u16>::with_capacity(&device, len).map(drop),
            &|len| host_accessible.alloc::<u16>(len).map(drop),
            &|len| host_accessible.alloc_raw(len).map(drop),
        ];
        let before = (device.memory_stats(), device.pinned_pool().stats());
        for allocate in allocators {
            allocate(0)?;
            for len in [usize::MAX, usize::MAX - 255, usize::MAX / 2 + 1, usize::MAX / 2, usize::MAX / 4, 1 << 50] {
                let error = allocate(len).unwrap_err();
                assert!(matches!(error, TooLarge { .. } | OutOfMemory { .. } | OutOfPinnedMemory { .. }), "{error}");
            }
        }
        assert_eq!((device.memory_stats(), device.pinned_pool().stats()), before);
        Ok(())
    });
}

/// Grows, splits a page, stitches, and gives pages to another arena, retrying whatever the driver refuses. Returns how often it did.
fn churn_with_retries(device: &Device, stream: &Stream) -> Result<u32> {
    let mut failures = 0;
    let mut alloc = |bytes| {
        stream.alloc::<u8>(bytes).or_else(|error| {
            assert!(matches!(error, Error::Driver { .. }), "{error}");
            failures += 1;
            stream.alloc::<u8>(bytes)
        })
    };
    let [first, second, third] = [alloc(8 * MIB)?, alloc(8 * MIB)?, alloc(8 * MIB)?];
    drop((first, third));
    let mut stitched = alloc(16 * MIB)?;
    stream.fill(&mut stitched, 1)?;
    stream.synchronize()?;
    drop(stitched);
    let last = [alloc(3 * MIB)?, alloc(MIB)?, alloc(10 * MIB)?];
    assert_eq!(device.memory_stats().live_bytes, second.len() + last.iter().map(Buffer::len).sum::<usize>());
    Ok(failures)
}

#[test]
fn whichever_driver_call_of_a_growth_fails_a_retry_works_and_nothing_leaks() {
    for kind in [DriverCall::ReserveAddresses, DriverCall::MapPage, DriverCall::UnmapPage] {
        with_deadline(move || {
            for k in 1.. {
                let simulation = tidegate::Simulation::new(SimulationOptions::new().memory(24 * MIB))?;
                let device = &simulation.devices()[0];
                simulation.fail_call(device, kind, k)?;
                let failures = churn_with_retries(device, &device.stream()?)?;
                if device.driver_calls().of(kind) < k {
                    assert!(k > 1, "no {kind:?} call was made");
                    break;
                }
                assert_eq!(failures, 1, "{kind:?} {k}");
                device.synchronize()?;
                device.trim()?;
                assert_eq!((device.memory_stats().held_bytes, device.free_memory()?), (0, 24 * MIB), "{kind:?} {k}");
            }
            Ok(())
        });
    }
}

#[test]
fn a_device_without_virtual_memory_gets_plain_segments() {
    simulated(SimulationOptions::new().memory(64 * MIB).virtual_memory(false), |device, [stream]| {
        let mut blocks = many(&stream, 8, 8 * MIB)?;
        stream.sleep(MOMENT)?;
        blocks.iter_mut().try_for_each(|block| stream.fill(block, 1))?;
        drop(blocks);
        stream.fill(&mut stream.alloc::<u8>(60 * MIB)?, 2)?;

        device.synchronize()?;
        device.trim()?;
        device.synchronize()?;
        assert_eq!((device.free_memory()?, device.driver_calls().of(DriverCall::MapPage)), (64 * MIB, 0));
        Ok(())
    });
}

#[test]
fn threads_that_allocate_together_never_share_bytes() {
    on_device(|device| {
        let start = Barrier::new(8);
        let churn = |seed: u64| -> Result<Vec<Buffer<u8>>> {
            let (stream, mut random) = (device.stream()?, fastrand::Rng::with_seed(seed));
            let mut live = many(&stream, 50, 1)?;
            start.wait();
            for _ in 0..5000 {
                live[random.usize(..50)] = stream.alloc(1 << random.u32(..22))?;
            }
            Ok(live)
        };
        let mut live: Vec<_> = in_parallel(0..8, churn)?.into_iter().flatten().collect();
        live.sort_by_key(Buffer::address);
        assert!(live.windows(2).all(|pair| pair[0].address().byte_add(pair[0].len()) <= pair[1].address()));
        assert_eq!(device.memory_stats().live_bytes, live.iter().map(Buffer::len).sum());
        Ok(())
    });
}

#[test]
fn a_fault_on_a_peer_frees_a_block_only_after_the_healthy_devices_own_work() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [healthy, doomed] = simulation.devices() else { unreachable!() };
        let (own, peer) = (healthy.stream()?, doomed.stream()?);
        let (mut x, stall) = (own.alloc::<u8>(16 * MIB)?, own.stall(LONG)?);
        own.fill(&mut x, 1)?;
        let _copy = peer.alloc_copy(&x)?;
        simulation.raise_fault(doomed)?;
        drop(x);

        assert_eq!(healthy.trim()?, 0);
        stall.release();
        own.synchronize()?;
        assert_eq!(healthy.trim()?, 16 * MIB);
        Ok(())
    });
}
