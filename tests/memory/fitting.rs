//! If it fits, it runs: at the sizes of a real card, under limits that move, and for the driver's own needs.

use std::thread;

use fastrand::Rng;
use tidegate::{Buffer, Device, DriverCall, Result, SimulationOptions, Source, Stream};

use crate::helpers::{
    SOURCES, calls_during, drop_behind_stall, in_parallel, is_refused, round_trip, simulated, touch, with_limit,
    with_streams,
};
use crate::support::{GIB, GRANULE, MIB, alloc_from, on_device, touched};

/// Results of 2 to 4 MiB, left behind between large temporaries.
fn survivors(stream: &Stream, count: usize) -> Result<Vec<Buffer<u8>>> {
    let mut random = Rng::with_seed(1);
    let mut pair = || {
        Ok((stream.alloc::<u8>(random.usize(16 * MIB..=128 * MIB))?, stream.alloc(random.usize(2 * MIB..=4 * MIB))?))
    };
    let (_temporaries, results): (Vec<_>, Vec<_>) = (0..count).map(|_| pair()).collect::<Result<_>>()?;
    Ok(results)
}

#[test]
fn small_survivors_leave_every_source_the_rest_of_the_limit_and_no_more() {
    with_limit(32 * GIB, |device, [stream]| {
        drop(stream.alloc::<u8>(30 * GIB)?);
        let results = survivors(&stream, 375)?;
        let rest = 32 * GIB - touched(&results);
        for source in SOURCES {
            drop(alloc_from(&stream, source, rest)?);
            assert!(is_refused(alloc_from(&stream, source, rest + 2 * GRANULE)));
        }
        assert!(device.memory_stats().peak_held_bytes <= 32 * GIB);
        Ok(())
    });
}

#[test]
fn the_whole_limit_can_be_had_when_nothing_is_live() {
    with_limit(40 * GIB, |_, [stream]| {
        let (first, second) = (stream.alloc::<u8>(6000 * MIB)?, stream.alloc::<u8>(6000 * MIB)?);
        drop(first);
        drop((stream.alloc::<u8>(30_000 * MIB)?, second));
        stream.alloc::<u8>(40 * GIB).map(drop)
    });
}

#[test]
fn a_lowered_limit_binds_what_is_cached_or_pending() {
    with_streams(|device, [stream]| {
        for has_finished in [false, true] {
            device.set_memory_limit(None)?;
            let stall = drop_behind_stall(&stream, [stream.alloc(GIB)?])?;
            device.set_memory_limit(Some(64 * MIB))?;
            if has_finished {
                drop(stall);
                stream.synchronize()?;
            }
            assert!(is_refused(stream.alloc::<u8>(512 * MIB)));
            let _all = [stream.alloc::<u8>(32 * MIB)?, stream.alloc(32 * MIB)?];
            assert!(is_refused(stream.alloc::<u8>(1)));
        }
        assert_eq!(device.memory_stats().held_bytes, 64 * MIB);
        Ok(())
    });
}

#[test]
fn what_fits_under_a_lowered_limit_runs() {
    with_streams(|device, [stream]| {
        drop(stream.alloc::<u8>(GIB)?);
        let _survivor = stream.alloc::<u8>(2 * MIB)?;
        device.set_memory_limit(Some(32 * MIB))?;
        assert_eq!(device.memory_stats().held_bytes, 2 * MIB);
        SOURCES.into_iter().try_for_each(|source| {
            [256, 30 * MIB].into_iter().try_for_each(|bytes| alloc_from(&stream, source, bytes).map(drop))
        })
    });
}

#[test]
fn threads_that_all_just_fit_are_never_refused() {
    on_device(|device| {
        for (sources, bytes) in [(&[Source::Plain][..], MIB / 2), (&[Source::Plain], 16 * MIB), (&SOURCES, 16 * MIB)] {
            device.set_memory_limit(Some(8 * bytes))?;
            in_parallel(0..8, |number| {
                let (stream, mut sources) = (device.stream()?, sources.iter().cycle().skip(number).take(150));
                sources.try_for_each(|&source| touch(&stream, &mut alloc_from(&stream, source, bytes)?))
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_request_that_cannot_wait_is_served_while_another_thread_is_refused() {
    simulated(SimulationOptions::new().memory(64 * MIB).virtual_memory(false), |_, [stream]| {
        let _survivor = stream.alloc::<u8>(1)?;
        thread::scope(|scope| {
            // By a count of the bytes it would fit, so each time it fails alone before it is refused.
            let refused = scope.spawn(|| (0..200).all(|_| is_refused(stream.alloc::<u8>(63 * MIB))));
            while !refused.is_finished() {
                stream.try_alloc::<u8>(256)?;
            }
            assert!(refused.join().unwrap());
            Ok(())
        })
    });
}

#[test]
fn pages_move_once_into_a_window_that_a_quick_search_overlooks() {
    with_streams(|device, [stream]| {
        let (mut busy, mut gaps, mut holes, mut walls) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let lay = |into: &mut Vec<_>, mebibytes| stream.alloc::<u8>(mebibytes * MIB).map(|block| into.push(block));
        for _ in 0..2 {
            lay(&mut busy, 48).and(lay(&mut gaps, 4)).and(lay(&mut busy, 48)).and(lay(&mut walls, 2))?;
        }
        (0..9).try_for_each(|_| lay(&mut busy, 60).and(lay(&mut walls, 2)))?;
        (0..9).try_for_each(|_| lay(&mut holes, 20).and(lay(&mut walls, 2)))?;
        drop(gaps);
        device.trim()?;
        drop(holes);
        device.set_memory_limit(Some(device.memory_stats().held_bytes))?;

        let _stall = drop_behind_stall(&stream, busy)?;
        let pages = calls_during(&device, DriverCall::MapPage, || stream.try_alloc::<u8>(100 * MIB))?;
        assert!(pages <= 4, "{pages}");
        Ok(())
    });
}

#[test]
fn without_virtual_memory_growing_sizes_hold_at_most_twice_what_is_live() {
    simulated(SimulationOptions::new().virtual_memory(false), |device, [stream]| {
        for step in 1..=40 {
            touch(&stream, &mut stream.alloc::<u8>(step * 100 * MIB)?)?;
            assert!(device.memory_stats().held_bytes <= 2 * step * 100 * MIB, "{step}: {:?}", device.memory_stats());
        }
        Ok(())
    });
}

/// Fills the card, and drops it all behind work that is not known to have finished.
fn cache_the_whole_card(device: &Device) -> Result<()> {
    let (stream, mut blocks) = (device.default_stream(), Vec::new());
    for bytes in [8 * GIB, 256 * MIB, GRANULE] {
        blocks.extend(std::iter::from_fn(|| stream.try_alloc::<u8>(bytes).ok()));
    }
    assert!(device.free_memory()? < 2 * GRANULE);
    drop(blocks);
    Ok(())
}

#[test]
fn an_idle_cache_gives_way_to_streams_events_and_modules() {
    with_streams(|device, [stream]| {
        let module =
            include_str!("../../host/kernels.ptx").split("\n.version").nth(1).map(|rest| format!(".version{rest}"));
        let needs: [&dyn Fn() -> Result<()>; 3] = [
            &|| (0..500).map(|_| device.stream()).collect::<Result<Vec<_>>>().map(drop),
            &|| (0..12).map(|_| device.load_module(module.as_ref().unwrap())).collect::<Result<Vec<_>>>().map(drop),
            &|| {
                // With no room for an event, only what is known to be idle can give way.
                if device.id().is_simulated() {
                    device.synchronize()?;
                }
                (0..40_000).map(|_| stream.record_timed_event()).collect::<Result<Vec<_>>>().map(drop)
            },
        ];
        for need in needs {
            cache_the_whole_card(&device)?;
            // A real driver may have had room set aside.
            assert!(calls_during(&device, DriverCall::UnmapPage, need)? > 0 || !device.id().is_simulated());
            device.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn headroom_stays_free_whichever_source_asks() {
    simulated(SimulationOptions::new().memory(GIB), |device, [stream]| {
        drop(stream.alloc::<u8>(GIB)?);
        device.set_headroom(100 * MIB)?;
        assert_eq!(device.free_memory()?, 100 * MIB);
        let _survivor = stream.alloc::<u8>(24 * MIB)?;
        for source in SOURCES {
            let _rest = alloc_from(&stream, source, 900 * MIB)?;
            assert_eq!(device.free_memory()?, 100 * MIB);
            let refusal = alloc_from(&stream, source, GRANULE).unwrap_err().to_string();
            assert!(refusal.ends_with("1.0 GiB on the device, headroom 100.0 MiB"), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn headroom_counts_what_other_libraries_hold() {
    with_streams(|device, [stream]| {
        let headroom = device.free_memory()? - 256 * MIB;
        device.set_headroom(headroom)?;
        let blocks: Vec<_> = std::iter::from_fn(|| stream.alloc::<u8>(16 * MIB).ok()).collect();
        assert!((15..=16).contains(&blocks.len()) && device.free_memory()? + GRANULE >= headroom);
        Ok(())
    });
}

#[test]
fn a_device_of_the_largest_size_works() {
    simulated(SimulationOptions::new().memory(usize::MAX), |_, [stream]| {
        SOURCES.into_iter().try_for_each(|source| alloc_from(&stream, source, 4 * MIB).map(drop))?;
        round_trip(&stream, &[7u8])?;
        assert!(stream.alloc::<u8>(1 << 60).unwrap_err().to_string().contains("address space"));
        Ok(())
    });
}
