//! Groups under the limits on device and pinned memory.

use super::*;

#[test]
fn a_wake_that_does_not_fit_leaves_the_group_asleep_and_whole() {
    let check = |device: Device, [stream]: [Stream; 1]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &[10 * MIB, 10 * MIB + 1, 100])?;
        group.sleep(Keep)?;
        let rival = stream.alloc::<u8>(10 * MIB)?;
        assert!(is_refused(group.wake()) && is_refused(group.wake_timeout(MOMENT)));
        assert_eq!((figures(&device), group.is_asleep()), ([10 * MIB, 10 * MIB, group.bytes()], true));
        // Its memory stays in the cache, which must give it up.
        drop(rival);
        group.wake()?;
        assert!(is_whole(&stream, &buffers)?);
        Ok(())
    };
    with_limit(32 * MIB, check);
    simulated(SimulationOptions::new().memory(32 * MIB), check);
    simulated(SimulationOptions::new().memory(64 * MIB), move |device, streams| {
        device.set_headroom(32 * MIB).and_then(|()| check(device, streams))
    });
}

#[test]
fn an_empty_group_wakes_on_a_device_that_is_over_its_limit() {
    with_streams(|device, [stream]| {
        let (group, _outside) = (group(&device)?, stream.alloc::<u8>(8 * MIB)?);
        group.sleep(Discard).and_then(|()| device.set_memory_limit(Some(2 * MIB)))?;
        group.wake().and_then(|()| device.set_memory_limit(None))?;
        let _stall = drop_behind_stall(&stream, [group.run(|| stream.alloc::<u8>(4 * MIB))?])?;
        assert_eq!((device.trim()?, device.memory_stats().pending_bytes), (0, 4 * MIB));
        Ok(())
    });
}

#[test]
fn a_wake_waits_for_pending_frees_and_for_work_beside() {
    with_limit(16 * MIB, |device, [stream]| {
        let (group, beside) = (group(&device)?, WorkBeside::new());
        let buffers = load(&stream, &group, &[12 * MIB])?;
        group.sleep(Keep)?;
        let (main, _side) = (beside.declare(Role::Main), beside.declare(Role::Side));
        let rival = many(&stream, 1, 12 * MIB)?;
        thread::scope(|threads| {
            let waker = threads.spawn(|| main.run(|| group.wake()));
            await_waiter(&device);
            let stall = drop_behind_stall(&stream, rival)?;
            await_waiter(&device);
            assert!(!waker.is_finished());
            stall.release();
            waker.join().unwrap()
        })?;
        assert!(is_whole(&stream, &buffers)?);
        Ok(())
    });
}

#[test]
fn of_two_groups_that_wake_at_once_in_the_memory_of_one_exactly_one_does() {
    with_limit(24 * MIB, |device, [stream]| {
        let (groups, start) = ([group(&device)?, group(&device)?], Barrier::new(2));
        let put_away = |group| load(&stream, group, &[4 * MIB; 5]).inspect(|_| group.sleep(Keep).unwrap());
        let models = [put_away(&groups[0])?, put_away(&groups[1])?];
        for _ in 0..20 {
            let refused = in_parallel(&groups, |group| Ok((start.wait(), is_refused(group.wake())).1))?;
            assert_eq!([!refused[0], !refused[1]], [refused[1], refused[0]]);
            let winner = usize::from(refused[0]);
            assert!(is_whole(&stream, &models[winner][..1])?);
            groups[winner].sleep(Keep)?;
        }
        assert!(device.memory_stats().peak_held_bytes <= 24 * MIB);
        Ok(())
    });
}

#[test]
fn a_sleep_past_the_pinned_limit_leaves_the_group_awake_and_whole() {
    with_streams(|device, [stream]| {
        let (group, pool) = (group(&device)?, device.pinned_pool());
        pool.set_limit(Some(8 * MIB))?;
        let mut buffers = load(&stream, &group, &[8 * MIB])?;
        group.sleep(Keep).and_then(|()| group.wake())?;
        buffers.extend(load(&stream, &group, &[MIB])?);
        assert!(matches!(group.sleep(Keep), Err(Error::OutOfPinnedMemory { .. })));
        assert!(!group.is_asleep() && is_whole(&stream, &buffers)?);
        assert_eq!((pool.stats().in_use_bytes, pool.stats().peak_held_bytes), (8 * MIB, 8 * MIB));
        Ok(())
    });
}

#[test]
fn pinned_memory_is_released_on_request_unless_it_has_live_contents() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &[MIB])?;
        group.sleep(Keep)?;
        assert_eq!(group.release_pinned(), 0);
        group.wake()?;
        assert_eq!((group.release_pinned(), device.pinned_pool().stats().in_use_bytes), (MIB, 0));
        group.sleep(Keep)?;
        drop(buffers);
        assert_eq!(group.release_pinned(), MIB);
        group.wake()
    });
}

#[test]
fn a_warm_loop_in_a_group_calls_no_driver_and_varying_sizes_do_not_pile_up() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let step = || group.run(|| SIZES.iter().map(|&len| stream.alloc::<u8>(len)).collect::<Result<Vec<_>>>());
        step()?;
        let before = device.driver_calls();
        step()?;
        assert_eq!(device.driver_calls(), before);

        (1..200).try_for_each(|step| group.run(|| stream.alloc::<u8>(40 * MIB + step * KIB).map(drop)))?;
        let stats = device.memory_stats();
        assert!(stats.peak_held_bytes <= stats.peak_live_bytes * 3 / 2 + 4 * GRANULE, "{stats:?}");
        Ok(())
    });
}

#[test]
fn memory_with_work_on_it_goes_to_no_other_stream() {
    with_streams(|device, [first, second]| {
        let group = group(&device)?;
        let buffers = group.run(|| many(&first, 1, MIB))?;
        let address = buffers[0].address();
        let _stall = drop_behind_stall(&first, buffers)?;
        let [theirs, ours] = [second, first].map(|stream| group.run(|| stream.alloc::<u8>(MIB)).unwrap());
        assert_eq!((theirs.address() == address, ours.address() == address), (false, true));
        Ok(())
    });
}

#[test]
fn if_it_fits_it_runs_whatever_the_groups_have_freed() {
    const LIMIT: usize = 64 * MIB;
    with_limit(LIMIT, |device, streams: [Stream; 2]| {
        let (groups, mut random) = ([group(&device)?, group(&device)?], fastrand::Rng::with_seed(2));
        let (mut live, mut refusals) = (Vec::<Buffer<u8>>::new(), 0);
        for _ in 0..1500 {
            let (stream, power) = (&streams[random.usize(..2)], random.usize(16..26));
            let bytes = random.usize(1..1 << power);
            let allocate = || stream.alloc::<u8>(bytes);
            match groups.get(random.usize(..3)).map_or_else(allocate, |group| group.run(allocate)) {
                Ok(buffer) => stream.fill(&mut live.push_mut(buffer).view_mut(..1)?, 1)?,
                Err(error) => {
                    assert!(touched(&live) + bytes.next_multiple_of(GRANULE) > LIMIT, "{error}");
                    refusals += 1;
                    live.retain(|_| random.bool());
                }
            }
        }
        device.synchronize().and_then(|()| device.trim())?;
        assert!(refusals > 20 && device.memory_stats().peak_held_bytes <= LIMIT);
        assert_eq!(device.memory_stats().held_bytes, touched(&live));
        Ok(())
    });
}
