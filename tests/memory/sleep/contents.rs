//! What a group has in it, and what comes back.

use super::*;

#[test]
fn kept_contents_come_back_and_only_the_first_sleep_pins() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &SIZES)?;
        let (bytes, pages) = (SIZES.iter().sum(), touched(&buffers));
        for round in 0..3 {
            assert_eq!((figures(&device), group.is_asleep()), ([bytes, pages, 0], false));
            let pins = calls_during(&device, DriverCall::Pin, || group.sleep(Keep))?;
            assert_eq!((figures(&device), group.is_asleep(), group.bytes()), ([0, 0, bytes], true, bytes));
            assert_eq!(pins > 0, round == 0);
            group.wake()?;
            assert!(is_whole(&stream, &buffers)?);
        }
        Ok(())
    });
}

#[test]
fn discarded_contents_are_written_with_zeros_and_pin_nothing() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &SIZES)?;
        stream.synchronize()?;
        group.sleep(Discard)?;
        assert_eq!(device.pinned_pool().stats().in_use_bytes, 0);
        // New pages may happen to be zeros.
        assert!(calls_during(&device, DriverCall::Launch, || group.wake())? > 0);
        assert!(is_zeros(&stream, &buffers)?);
        Ok(())
    });
}

#[test]
fn sleeping_or_waking_again_changes_nothing_but_to_discard() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        group.sleep(Keep).and_then(|()| group.wake())?;
        let buffers = load(&stream, &group, &SIZES[..5])?;
        group.wake()?;
        group.sleep(Keep).and_then(|()| group.sleep(Keep))?;
        group.wake().and_then(|()| group.wake())?;
        assert!(is_whole(&stream, &buffers)?);
        [Keep, Discard, Keep].into_iter().try_for_each(|contents| group.sleep(contents))?;
        group.wake()?;
        assert!(is_zeros(&stream, &buffers)?);
        Ok(())
    });
}

#[test]
fn a_group_that_grows_and_shrinks_between_sleeps_and_during_them_keeps_what_is_left() {
    with_streams(|device, [stream]| {
        let (group, mut buffers, mut random) = (group(&device)?, Vec::new(), fastrand::Rng::with_seed(1));
        for _ in 0..12 {
            let sizes: Vec<_> = (0..10).map(|_| random.usize(10..23)).collect();
            let sizes: Vec<_> = sizes.into_iter().map(|power| random.usize(1..1 << power)).collect();
            buffers.extend(load(&stream, &group, &sizes)?);
            buffers.retain(|_| random.u8(..5) > 0);
            group.sleep(Keep)?;
            buffers.retain(|_| random.u8(..5) > 0);
            group.wake()?;
            assert_eq!(figures(&device), [buffers.iter().map(Buffer::len).sum(), touched(&buffers), 0]);
            assert!(is_whole(&stream, &buffers)?);
        }
        Ok(())
    });
}

#[test]
fn many_small_buffers_share_their_pages_and_their_copies() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &Vec::from_iter(1..=3000))?;
        assert_eq!(device.memory_stats().held_bytes, 3 * GRANULE);
        assert_eq!(calls_during(&device, DriverCall::Copy, || group.sleep(Keep).and_then(|()| group.wake()))?, 2);
        assert!(is_whole(&stream, &buffers)?);
        Ok(())
    });
}

#[test]
fn a_strict_simulation_knows_what_a_wake_has_written() {
    simulated(SimulationOptions::new().strict(true), |device, [stream]| {
        let group = group(&device)?;
        let (written, unwritten) = (load(&stream, &group, &[100])?, group.run(|| many(&stream, 1, 100))?);
        group.sleep(Keep).and_then(|()| group.wake())?;
        assert!(is_whole(&stream, &written)?);
        assert!(matches!(stream.download(&unwritten[0]), Err(Error::Race { .. })));
        let never_named = group.run(|| many(&stream, 1, 100))?;
        group.sleep(Discard).and_then(|()| group.wake())?;
        assert!(is_zeros(&stream, &unwritten)? && is_zeros(&stream, &never_named)?);
        Ok(())
    });
}

#[test]
fn a_group_has_only_its_own_threads_allocations_from_the_default_source_in_its_innermost_scope() {
    with_streams(|device, [stream]| {
        let (outer, inner) = (group(&device)?, group(&device)?);
        let bytes = |len| stream.alloc::<u8>(len);
        let _buffers = outer.run(|| -> Result<_> {
            let nested = [inner.run(|| bytes(1))?, MemoryGroup::outside(|| bytes(2))?];
            let elsewhere = in_parallel([4], bytes)?;
            let awaited = block_on(stream.alloc_async(8, AllocOptions::new(), None))?;
            Ok((nested, elsewhere, [awaited, bytes(16)?, alloc_from(&stream, Source::Plain, 32)?]))
        })?;
        let _after = stream.alloc::<u8>(64)?;
        assert_eq!((outer.bytes(), inner.bytes()), (8 + 16, 1));
        Ok(())
    });
}

#[test]
fn each_device_has_its_own_innermost_group() {
    on_simulation(SimulationOptions::new().devices(3), |simulation| {
        let devices = simulation.devices();
        let (first, second) = (group(&devices[0])?, group(&devices[1])?);
        let on_each = || devices.iter().zip(1..).map(|(it, len)| it.stream()?.alloc(len)).collect();
        let _buffers: Vec<Buffer<u8>> = first.run(|| second.run::<Result<_>>(on_each))?;
        assert_eq!((first.bytes(), second.bytes()), (1, 2));
        Ok(())
    });
}

#[test]
fn what_kernels_trust_is_never_discarded() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let (sparse, pages, mut both, gather) = group.run(|| -> Result<_> {
            let sparse = stream.upload_graph(&CsrGraph::random(10, 30, 1)?)?;
            let (pages, mut both) = (stream.alloc_zeroed::<u32>(3)?.into_chunks(1)?, stream.alloc(2)?);
            let (gather, ()) = stream.capture(|stream| stream.gather(&[&pages[2], &pages[0]], &mut both))?;
            Ok((sparse, pages, both, gather))
        })?;
        group.sleep(Discard)?;
        let degrees = stream.download(&sparse.copy_u_sum(&stream.upload(&[1.0; 10])?, 1)?)?;
        assert_eq!(degrees.iter().sum::<f32>(), 30.0);
        group.wake()?;
        pages.into_iter().zip(5..).try_for_each(|(mut page, value)| stream.fill(&mut page, value))?;
        stream.fill(&mut both, 1).and_then(|()| stream.replay(&gather))?;
        assert_eq!(stream.download(&both)?, [7, 5]);
        Ok(())
    });
}

#[test]
fn a_device_without_virtual_memory_has_no_groups() {
    simulated(SimulationOptions::new().virtual_memory(false), |device, []| {
        assert!(matches!(group(&device), Err(Error::Unavailable { .. })));
        Ok(())
    });
}
