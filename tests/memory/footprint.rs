//! What the caching allocator holds with no limit, and when it moves pages to hold less.

#[path = "../../benches/support/workloads.rs"]
#[expect(dead_code, reason = "some are only timed")]
mod workloads;

use std::collections::HashMap;

use tidegate::{DriverCall, Result, SimulationOptions, Stream};
use workloads::{Step, TRACES};

use crate::helpers::{calls_during, many, simulated, with_streams};
use crate::support::{GRANULE, MIB};

fn play(streams: &[Stream], steps: &[Step]) -> Result<()> {
    let mut buffers = HashMap::new();
    for step in steps {
        match step.bytes {
            Some(bytes) => buffers.insert(step.slot, streams[step.stream as usize].alloc::<u8>(bytes)?),
            None => buffers.remove(&step.slot),
        };
    }
    Ok(())
}

/// Leaves a hole of `bytes`, and then asks for twice as much. Returns how many pages that moves.
fn outgrow_a_hole(stream: &Stream, bytes: usize) -> Result<usize> {
    calls_during(stream.device(), DriverCall::UnmapPage, || {
        let (hole, _above) = (stream.alloc::<u8>(bytes)?, stream.alloc::<u8>(2 * bytes)?);
        drop(hole);
        stream.alloc::<u8>(2 * bytes).map(drop)
    })
}

#[test]
fn each_trace_holds_a_sixteenth_more_than_it_needs_at_first_and_moves_no_page_once_warm() {
    for name in TRACES {
        simulated(SimulationOptions::default(), move |device, streams: [Stream; 2]| {
            let steps = workloads::trace(name);
            for pass in 1..=6 {
                let moved = calls_during(&device, DriverCall::UnmapPage, || play(&streams, &steps))?;
                let stats = device.memory_stats();
                let held = stats.peak_held_bytes as f64 / stats.peak_live_bytes as f64;
                println!("{name}, pass {pass}: {moved} pages moved, {held:.3} held over live");
                assert!(if pass == 1 { held < 1.063 } else { pass == 2 || moved == 0 });
            }
            Ok(())
        });
    }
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
fn pages_move_for_a_request_only_the_first_time_until_the_cache_is_trimmed() {
    with_streams(|device, [stream]| {
        for _ in 0..2 {
            let round = || outgrow_a_hole(&stream, 256 * MIB);
            assert_eq!(round()?, 192 * MIB / GRANULE);
            assert_eq!(device.memory_stats().held_bytes, 1088 * MIB);
            assert_eq!([round()?, round()?], [0, 0]);
            device.trim()?;
        }
        Ok(())
    });
}

#[test]
fn the_cache_keeps_to_the_peak_that_the_statistics_have_forgotten() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(344 * MIB)?);
        device.reset_peaks();
        assert_eq!(outgrow_a_hole(&stream, 72 * MIB)?, 0);
        Ok(())
    });
}

#[test]
fn a_trim_and_a_reset_forget_an_earlier_jobs_peak() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(2048 * MIB)?);
        device.trim()?;
        device.reset_peaks();
        assert_ne!(outgrow_a_hole(&stream, 256 * MIB)?, 0);
        Ok(())
    });
}

#[test]
fn a_small_program_moves_no_page() {
    with_streams(|_, [stream]| outgrow_a_hole(&stream, 16 * MIB).map(|moved| assert_eq!(moved, 0)));
}

#[test]
fn a_program_that_never_repeats_stops_moving_pages_too() {
    with_streams(|_, [stream]| {
        let round = |number: usize| outgrow_a_hole(&stream, 256 * MIB - 256 * number);
        let moved = (0..40).map(round).collect::<Result<Vec<_>>>()?;
        assert!(moved[1] > 0 && moved[30..] == [0; 10], "{moved:?}");
        Ok(())
    });
}
