//! Dropping a group, and failing half way.

use super::*;

#[test]
fn buffers_graphs_and_the_group_can_be_dropped_in_any_order_asleep_or_awake() {
    with_streams(|device, [stream]| {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            for contents in [None, Some(Keep), Some(Discard)] {
                let group = group(&device)?;
                let buffers = load(&stream, &group, &[100, 3 * MIB])?;
                let (graph, ()) = group.run(|| stream.capture(|stream| stream.alloc_copy(&buffers[1]).map(drop)))?;
                stream.replay(&graph)?;
                contents.map_or(Ok(()), |contents| group.sleep(contents))?;
                let mut owners: [Option<Box<dyn Send>>; 3] =
                    [Some(Box::new(group)), Some(Box::new(buffers)), Some(Box::new(graph))];
                order.into_iter().for_each(|at| owners[at] = None);
                assert_nothing_left(&device)?;
            }
        }
        Ok(())
    });
}

#[test]
fn buffers_outlive_their_group_as_it_left_them() {
    with_streams(|device, [stream]| {
        let (awake, asleep) = (load(&stream, &group(&device)?, &[100])?, group(&device)?);
        let lost = load(&stream, &asleep, &[100])?;
        asleep.sleep(Keep)?;
        drop(asleep);
        assert!(is_whole(&stream, &awake)?);
        assert_asleep(stream.download(&lost[0]));
        assert_eq!(device.pinned_pool().stats().in_use_bytes, 0);
        Ok(())
    });
}

#[test]
fn whichever_driver_call_fails_the_group_is_whole_and_nothing_leaks() {
    use DriverCall::*;
    for kind in [ReserveAddresses, MapPage, UnmapPage, Pin, Copy, Launch, CreateEvent, RecordEvent, QueryEvent, Other] {
        for (k, contents) in (1..12).flat_map(|k| [(k, Keep), (k, Discard)]) {
            on_simulation(SimulationOptions::new(), move |simulation| {
                let device = &simulation.devices()[0];
                let (stream, group) = (device.stream()?, group(device)?);
                let buffers = load(&stream, &group, &[100, 3 * MIB, 3 * MIB + 1])?;
                simulation.fail_call(device, kind, k)?;

                drop(group.run(|| stream.alloc::<u8>(300 * MIB)));
                if group.sleep(contents).is_err() {
                    assert!(kind == UnmapPage || !group.is_asleep() && is_whole(&stream, &buffers)?);
                    group.sleep(contents)?;
                }
                assert_eq!(figures(device), [0, 0, group.bytes()]);
                if group.wake().is_err() {
                    assert_eq!((figures(device), group.is_asleep()), ([0, 0, group.bytes()], true));
                    group.wake()?;
                }
                // The failure may be still to come.
                let check = || if contents == Keep { is_whole(&stream, &buffers) } else { is_zeros(&stream, &buffers) };
                assert!(check().or_else(|_| check())?);
                drop((buffers, group));
                assert_nothing_left(device).or_else(|_| assert_nothing_left(device))
            });
        }
    }
}

#[test]
fn a_fault_ends_a_sleep_that_is_waiting() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let (stream, group) = (device.stream()?, group(device)?);
        let _stall = drop_behind_stall(&stream, group.run(|| many(&stream, 1, MIB))?)?;
        thread::scope(|threads| {
            let sleeper = threads.spawn(|| group.sleep(Keep));
            eventually(|| group.is_asleep());
            simulation.raise_fault(device)?;
            assert!(matches!(sleeper.join().unwrap(), Err(Error::Fault { .. })));
            Ok(())
        })
    });
}
