//! What the caching allocator holds with no limit, and when it moves pages to hold less.

#[path = "../../benches/support/workloads.rs"]
#[expect(dead_code, reason = "some are only timed")]
mod workloads;

use std::collections::HashMap;

use tidegate::{Device, DriverCall, Result, SimulationOptions, Stream};
use workloads::{Step, TRACES};

use crate::support::{GRANULE, MIB, on_device, on_simulation};

/// How many pages `work` unmaps.
fn pages_moved(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = device.driver_calls();
    work()?;
    Ok(device.driver_calls().since(&before).of(DriverCall::UnmapPage) as usize)
}

fn held_over_live(device: &Device) -> f64 {
    let stats = device.memory_stats();
    stats.peak_held_bytes as f64 / stats.peak_live_bytes as f64
}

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

/// Leaves a hole of `bytes`, and then asks for twice as much.
fn outgrow_a_hole(stream: &Stream, bytes: usize) -> Result<()> {
    let (hole, _above) = (stream.alloc::<u8>(bytes)?, stream.alloc::<u8>(2 * bytes)?);
    drop(hole);
    stream.alloc::<u8>(2 * bytes).map(drop)
}

#[test]
fn each_trace_holds_a_sixteenth_more_than_it_needs_at_first_and_moves_no_page_once_warm() {
    for name in TRACES {
        on_simulation(SimulationOptions::default(), move |simulation| {
            let device = simulation.devices()[0].clone();
            let (streams, steps) = ([device.stream()?, device.stream()?], workloads::trace(name));
            for pass in 1..=6 {
                let (moved, held) = (pages_moved(&device, || play(&streams, &steps))?, held_over_live(&device));
                println!("{name}, pass {pass}: {moved} pages moved, {held:.3} held over live");
                assert!(if pass == 1 { held < 1.063 } else { pass == 2 || moved == 0 });
            }
            Ok(())
        });
    }
}

#[test]
fn small_buffers_that_follow_a_mass_of_drops_are_packed() {
    on_device(|device| {
        let stream = device.stream()?;
        let allocate = |count| (0..count).map(|_| stream.alloc::<u8>(GRANULE / 32)).collect::<Result<Vec<_>>>();
        let mut many = allocate(1024)?;
        fastrand::Rng::with_seed(1).shuffle(&mut many);
        drop(many);
        let _few = allocate(32)?;
        device.trim()?;
        assert_eq!(device.memory_stats().held_bytes, GRANULE);
        Ok(())
    });
}

#[test]
fn pages_move_for_a_request_only_the_first_time_until_the_cache_is_trimmed() {
    on_device(|device| {
        let stream = device.stream()?;
        for _ in 0..2 {
            let round = || pages_moved(&device, || outgrow_a_hole(&stream, 256 * MIB));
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
    on_device(|device| {
        let stream = device.stream()?;
        drop(stream.alloc::<u8>(344 * MIB)?);
        device.reset_peaks();
        assert_eq!(pages_moved(&device, || outgrow_a_hole(&stream, 72 * MIB))?, 0);
        Ok(())
    });
}

#[test]
fn a_trim_and_a_reset_forget_an_earlier_jobs_peak() {
    on_device(|device| {
        let stream = device.stream()?;
        drop(stream.alloc::<u8>(2048 * MIB)?);
        device.trim()?;
        device.reset_peaks();
        assert_ne!(pages_moved(&device, || outgrow_a_hole(&stream, 256 * MIB))?, 0);
        Ok(())
    });
}

#[test]
fn a_small_program_moves_no_page() {
    on_device(|device| {
        let stream = device.stream()?;
        assert_eq!(pages_moved(&device, || outgrow_a_hole(&stream, 16 * MIB))?, 0);
        Ok(())
    });
}

#[test]
fn a_program_that_never_repeats_stops_moving_pages_too() {
    on_device(|device| {
        let stream = device.stream()?;
        let round = |number: usize| pages_moved(&device, || outgrow_a_hole(&stream, 256 * MIB - 256 * number));
        let moved = (0..40).map(round).collect::<Result<Vec<_>>>()?;
        assert!(moved[1] > 0 && moved[30..] == [0; 10], "{moved:?}");
        Ok(())
    });
}
