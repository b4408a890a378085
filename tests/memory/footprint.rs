//! What the caching allocator holds with no limit.

#[path = "../../benches/support/workloads.rs"]
#[expect(dead_code, reason = "some are only timed")]
mod workloads;

use std::collections::HashMap;

use tidegate::{Device, DriverCall, MemoryGroup, Result, SimulationOptions, Stream};
use workloads::{Step, TRACES};

use crate::helpers::{calls_during, many, simulated, touch, with_streams};
use crate::support::{GRANULE, KIB, LONG, MIB};

fn play(streams: &[Stream], steps: &[Step]) -> Result<()> {
    let mut buffers = HashMap::new();
    for step in steps {
        match step.bytes {
            Some(bytes) => buffers.insert(step.slot, streams[step.stream as usize % streams.len()].alloc::<u8>(bytes)?),
            None => buffers.remove(&step.slot),
        };
    }
    Ok(())
}

/// What a cache may hold at its peak.
fn is_tight(device: &Device) -> bool {
    let stats = device.memory_stats();
    stats.peak_held_bytes <= stats.peak_live_bytes + stats.peak_live_bytes / 10 + 16 * MIB
}

/// Leaves a hole of `bytes`, and then asks for twice as much.
fn outgrow_a_hole(stream: &Stream, bytes: usize) -> Result<()> {
    let (hole, _above) = (stream.alloc::<u8>(bytes)?, stream.alloc::<u8>(2 * bytes)?);
    drop(hole);
    stream.alloc::<u8>(2 * bytes).map(drop)
}

/// Plays each trace four times on `N` streams that `prepare` has had, and prints the pages that each pass maps and unmaps.
fn play_each_trace<const N: usize, K: 'static>(prepare: fn(&Stream) -> Result<K>) {
    for name in TRACES {
        simulated(SimulationOptions::default(), move |device, streams: [Stream; N]| {
            let (steps, _kept) = (workloads::trace(name), streams.iter().map(prepare).collect::<Result<Vec<_>>>()?);
            for pass in 1..=4 {
                let before = device.driver_calls();
                play(&streams, &steps)?;
                let (calls, stats) = (device.driver_calls().since(&before), device.memory_stats());
                let [mapped, unmapped] = [DriverCall::MapPage, DriverCall::UnmapPage].map(|kind| calls.of(kind));
                let held = stats.peak_held_bytes as f64 / stats.peak_live_bytes as f64;
                println!("{name}, pass {pass}: {mapped} pages mapped, {unmapped} unmapped, {held:.3} held over live");
                assert!(is_tight(&device), "{name}");
                assert!(pass <= 2 || mapped + unmapped == 0, "{name}: {calls:?}");
            }
            Ok(())
        });
    }
}

#[test]
fn each_trace_holds_a_tenth_more_than_it_needs_at_most_and_maps_no_page_once_warm() {
    play_each_trace::<2, _>(|_| Ok(()));
}

#[test]
fn so_does_each_trace_on_streams_that_must_be_asked_whether_their_work_has_finished() {
    play_each_trace::<2, _>(|stream| Ok(stream.expose_raw()));
}

#[test]
fn so_does_each_trace_on_a_stream_whose_work_never_finishes() {
    // Every block that is dropped on an exposed stream has that stream's work. With two, each would withhold its blocks from the other.
    play_each_trace::<1, _>(|stream| Ok((stream.expose_raw(), stream.stall(LONG)?)));
}

#[test]
fn a_second_stream_that_prefetches_stops_contending_for_the_first_ones_memory() {
    simulated(SimulationOptions::default(), |device, streams: [Stream; 2]| {
        let (steps, _exposed) = (workloads::trace("resnet50-prefetch"), streams.each_ref().map(Stream::expose_raw));
        play(&streams, &steps)?;
        // From here on the host is ahead, so no place that was handed between the streams is free in time.
        let _stalls = [streams[0].stall(LONG)?, streams[1].stall(LONG)?];
        play(&streams, &steps)?;
        let before = device.driver_calls();
        play(&streams, &steps)?;
        assert_eq!(device.driver_calls().since(&before).total(), 0);
        assert!(is_tight(&device), "{:?}", device.memory_stats());
        Ok(())
    });
}

#[test]
fn memory_behind_another_streams_work_is_no_reason_to_stitch() {
    with_streams(|device, [stream, reader]| {
        let _stall = reader.stall(LONG)?;
        (0..10).try_for_each(|_| touch(&reader, &mut stream.alloc::<u8>(8 * MIB)?))?;
        let _every_other = Vec::from_iter(many(&stream, 8, 4 * MIB)?.into_iter().step_by(2));
        assert_eq!(calls_during(&device, DriverCall::ReserveAddresses, || stream.alloc::<u8>(8 * MIB))?, 0);
        Ok(())
    });
}

#[test]
fn small_buffers_that_follow_a_mass_of_drops_are_packed() {
    with_streams(|device, [stream]| {
        let mut mass = many(&stream, 1024, GRANULE / 32)?;
        fastrand::Rng::with_seed(1).shuffle(&mut mass);
        drop(mass);
        let _few = many(&stream, 32, GRANULE / 32)?;
        device.trim()?;
        assert_eq!(device.memory_stats().held_bytes, GRANULE);
        Ok(())
    });
}

#[test]
fn a_program_that_never_repeats_stays_tight() {
    with_streams(|device, [stream]| {
        (0..400).try_for_each(|round| outgrow_a_hole(&stream, 256 * MIB - round * 300 * KIB))?;
        assert!(is_tight(&device), "{:?}", device.memory_stats());
        Ok(())
    });
}

#[test]
fn small_blocks_and_large_ones_in_turn_stay_tight_and_map_no_page_once_warm() {
    for phases in [[(1024, MIB), (4, 256 * MIB)], [(1, 1024 * MIB), (800, MIB / 4)], [(64, MIB), (1, 64 * MIB)]] {
        with_streams(move |device, [stream]| {
            let round = || phases.iter().try_for_each(|&(count, bytes)| many(&stream, count, bytes).map(drop));
            (0..3).try_for_each(|_| round())?;
            assert_eq!(calls_during(&device, DriverCall::MapPage, round)?, 0, "{phases:?}");
            assert!(is_tight(&device), "{:?}", device.memory_stats());
            Ok(())
        });
    }
}

#[test]
fn what_a_memory_group_caches_does_not_keep_a_loop_outside_it_from_warming() {
    with_streams(|device, [stream]| {
        let group = MemoryGroup::new(&device, "model")?;
        group.run(|| [1024, 400].iter().try_for_each(|size| stream.alloc::<u8>(size * MIB).map(drop)))?;
        let round = || many(&stream, 8, MIB).map(drop).and_then(|()| many(&stream, 1, 8 * MIB).map(drop));
        round()?;
        assert_eq!(calls_during(&device, DriverCall::MapPage, round)?, 0);
        Ok(())
    });
}

#[test]
fn a_hole_that_is_large_enough_is_used_although_there_is_room_to_grow() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(1024 * MIB)?);
        let _blocks = many(&stream, 20, 51 * MIB)?;
        assert_eq!(device.memory_stats().peak_held_bytes, 1024 * MIB);
        Ok(())
    });
}

#[test]
fn the_cache_keeps_to_the_peak_that_the_statistics_have_forgotten() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(1024 * MIB)?);
        device.reset_peaks();
        drop(many(&stream, 4, MIB)?);
        assert_eq!(device.memory_stats().held_bytes, 1028 * MIB);
        Ok(())
    });
}

#[test]
fn a_trim_and_a_reset_forget_an_earlier_jobs_peak() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(2048 * MIB)?);
        device.trim()?;
        device.reset_peaks();
        outgrow_a_hole(&stream, 256 * MIB)?;
        assert!(is_tight(&device), "{:?}", device.memory_stats());
        Ok(())
    });
}
