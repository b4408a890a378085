//! Large pages: how few a block needs, and how they serve later blocks of other sizes by being split or stitched.

use fastrand::Rng;
use tidegate::{Buffer, Device, DriverCall, Error, RaceKind, Result, SimulationOptions, Stream};

use crate::helpers::{calls_during, drop_behind_stall, in_parallel, many, simulated, with_limit, with_streams};
use crate::support::{GIB, GRANULE, LONG, MIB, MOMENT, on_device, touched};

/// Two holes of `bytes`, as yet unfreed, and the block between them.
fn holes(stream: &Stream, bytes: usize) -> Result<([Buffer<u8>; 2], Buffer<u8>)> {
    let [first, wall, second] = [stream.alloc(bytes)?, stream.alloc(bytes)?, stream.alloc(bytes)?];
    Ok(([first, second], wall))
}

fn page_calls<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, [u64; 2])> {
    let (before, result) = (device.driver_calls(), work()?);
    let calls = device.driver_calls().since(&before);
    Ok((result, [DriverCall::MapPage, DriverCall::UnmapPage].map(|kind| calls.of(kind))))
}

#[test]
fn a_models_tensors_take_fewer_pages_than_if_each_were_20_mib() {
    with_streams(|device, [stream]| {
        let sizes = [32, 8, 8, 32, 112, 112, 112].repeat(160);
        let all = || sizes.iter().map(|size| stream.alloc::<u8>(size * MIB)).collect::<Result<Vec<_>>>();
        let pages = calls_during(&device, DriverCall::MapPage, all)?;
        assert!(pages < sizes.iter().sum::<usize>() / 20 * 2 / 3, "{pages}");
        assert_eq!(calls_during(&device, DriverCall::UnmapPage, || device.trim())?, pages);
        Ok(())
    });
}

#[test]
fn a_survivor_in_what_was_a_large_page_keeps_only_its_own_granules() {
    with_streams(|device, [stream]| {
        for has_work in [false, true] {
            let large = stream.alloc::<u8>(4 * GIB)?;
            let stall = if has_work { Some(drop_behind_stall(&stream, [large])?) } else { (None, drop(large)).0 };
            let survivors: Vec<_> = many(&stream, 200, 9 * MIB + 256)?.into_iter().step_by(7).collect();
            drop(stall);
            device.synchronize()?;
            device.trim()?;
            assert_eq!(device.memory_stats().held_bytes, touched(&survivors));
        }
        Ok(())
    });
}

#[test]
fn with_room_to_spare_the_host_never_waits_to_split_a_page() {
    with_streams(|device, [stream]| {
        let _stall = drop_behind_stall(&stream, [stream.alloc::<u8>(GIB)?])?;
        let (blocks, [_, unmapped]) = page_calls(&device, || many(&stream, 100, 10 * MIB))?;
        assert!(!stream.query()? && unmapped == 0 && blocks.len() == 100);
        Ok(())
    });
}

#[test]
fn holes_with_work_on_them_are_stitched_once_and_then_serve_with_no_driver_call() {
    with_streams(|device, [stream]| {
        let stall = stream.stall(LONG)?;
        let round = |value: u8| {
            let (mut holes, mut wall) = holes(&stream, 128 * MIB)?;
            holes.iter_mut().chain([&mut wall]).try_for_each(|block| stream.fill(block, !value))?;
            drop(holes);
            let mut stitched = stream.alloc::<u8>(256 * MIB)?;
            stream.fill(&mut stitched, value).map(|()| (stitched, wall))
        };
        drop(round(1)?);
        let warm = device.driver_calls();
        let (stitched, wall) = round(2)?;
        let calls = device.driver_calls().since(&warm);
        assert_eq!(calls.total(), calls.of(DriverCall::Launch), "{calls:?}");
        assert_eq!(device.memory_stats().peak_held_bytes, 384 * MIB);

        stall.release();
        assert_eq!(stream.verify_fill(&stitched, 2)?.wait()?, None);
        assert_eq!(stream.verify_fill(&wall, !2)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn a_stitch_follows_the_work_of_each_part_and_each_part_that_of_the_stitch() {
    with_limit(48 * MIB, |device, [a, b, c]| {
        let ([mut first, mut second], _wall) = holes(&a, 16 * MIB)?;
        let (stall_a, stall_b) = (a.stall(LONG)?, b.stall(LONG)?);
        a.fill(&mut first, 1).and(b.fill(&mut second, 2))?;
        drop((first, second));

        let mut stitched = c.try_alloc::<u8>(32 * MIB)?;
        c.fill(&mut stitched, 3)?;
        let check = c.verify_fill(&stitched, 3)?;
        drop(stitched);
        let late = device.stream()?;
        late.fill(&mut late.try_alloc::<u8>(16 * MIB)?, 4)?;
        for stall in [stall_a, stall_b] {
            assert!(matches!(late.synchronize_timeout(MOMENT), Err(Error::Timeout { .. })));
            stall.release();
        }
        assert_eq!(check.wait()?, None);
        Ok(())
    });
}

#[test]
fn the_race_checker_sees_that_a_stitch_and_its_parts_are_the_same_memory() {
    simulated(SimulationOptions::new().memory(48 * MIB), |_, [a, b]| {
        let (holes, _wall) = holes(&a, 16 * MIB)?;
        let _stall = b.stall(LONG)?;
        // SAFETY: not quite, since `b` is not recorded. That is the bug which the checker is to find.
        b.fill(&mut unsafe { holes[1].untracked() }, 1)?;
        drop(holes);
        let refusal = a.fill(&mut a.alloc::<u8>(32 * MIB)?, 2);
        assert!(matches!(&refusal, Err(Error::Race { report, .. }) if report.kind == RaceKind::ReusedWhileInUse));
        Ok(())
    });
}

#[test]
fn a_stitch_is_mended_after_one_of_its_pages_has_been_split_or_given_back() {
    with_limit(192 * MIB, |device, [stream]| {
        let (holes, _wall) = holes(&stream, 64 * MIB)?;
        drop(holes);
        let (mut addresses, sizes) = (Vec::new(), [3 * MIB, 21 * MIB, MIB, 47 * MIB + 512]);
        for (value, bytes) in (0..).zip(sizes) {
            let mut stitched = stream.alloc::<u8>(128 * MIB)?;
            stream.fill(&mut stitched, value)?;
            assert_eq!(stream.verify_fill(&stitched, value)?.wait()?, None);
            addresses.push(stitched.address());
            drop(stitched);
            drop(many(&stream, 2, bytes)?);
        }
        assert_eq!(addresses[0], addresses[1]);
        assert!(device.driver_calls().of(DriverCall::UnmapPage) > 0);
        Ok(())
    });
}

#[test]
fn stitches_that_are_never_used_again_make_way_for_new_ones() {
    simulated(SimulationOptions::new().memory(96 * GIB), |device, [stream]| {
        let (holes, _wall) = holes(&stream, 32 * GIB)?;
        drop(holes);
        // Together they need far more addresses than a process has.
        for round in 0..4000 {
            drop(stream.try_alloc::<u8>(64 * GIB - round * GRANULE)?);
        }
        assert_eq!(device.memory_stats().held_bytes, 96 * GIB);
        Ok(())
    });
}

#[test]
fn blocks_of_any_size_keep_their_contents_while_threads_split_and_stitch_around_them() {
    on_device(|device| {
        device.set_memory_limit(Some(400 * MIB))?;
        in_parallel(0..4, |seed| {
            let (streams, mut random, mut live) =
                ([device.stream()?, device.stream()?], Rng::with_seed(seed), Vec::new());
            for value in (0..=u8::MAX).cycle().take(600) {
                let stream = &streams[random.usize(..2)];
                if live.len() == 4 {
                    let (block, value): (Buffer<u8>, u8) = live.swap_remove(random.usize(..4));
                    for start in (0..block.len() - 256).step_by(MIB) {
                        assert_eq!(stream.download(&block.view(start..start + 1)?)?, [value]);
                    }
                    stream.sleep(MOMENT / 100)?;
                    stream.copy(&block.view(..1)?, &mut stream.alloc::<u8>(1)?)?;
                }
                let mut block = stream.alloc::<u8>(random.usize(MIB..20 * MIB))?;
                for start in (0..block.len() - 256).step_by(MIB) {
                    stream.fill(&mut block.view_mut(start..start + 1)?, value)?;
                }
                live.push((block, value));
            }
            Ok(())
        })?;
        // One range for each arena, and one for each stitch.
        assert!(device.driver_calls().of(DriverCall::ReserveAddresses) > 20, "nothing was stitched");
        Ok(())
    });
}
