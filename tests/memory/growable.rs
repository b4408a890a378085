//! Buffers that grow in place: their memory, their graphs, and both together with sleeping.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use tidegate::Contents::{Discard, Keep};
use tidegate::{
    Device, DriverCall, Error, GrowableBuffer, MemoryGroup, Result, Role, SimulationOptions, Stream, WorkBeside,
};

use crate::helpers::{calls_during, drop_behind_stall, is_refused, simulated, with_limit, with_streams};
use crate::support::{GIB, GRANULE, LONG, MIB, MOMENT, await_waiter, eventually, on_simulation};

/// The elements of a page.
const PAGE: usize = GRANULE / size_of::<u32>();

fn growable(stream: &Stream, len: usize, value: u32) -> Result<GrowableBuffer<u32>> {
    let mut buffer = stream.alloc_growable(1024 * PAGE)?;
    buffer.resize(len).and_then(|()| stream.fill(&mut buffer, value)).map(|()| buffer)
}

/// The live, the held and the pending bytes.
fn figures(device: &Device) -> [usize; 3] {
    let stats = device.memory_stats();
    [stats.live_bytes, stats.held_bytes, stats.pending_bytes]
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().map(|error| error.to_string());
    assert!(error.as_ref().is_some_and(|error| error.contains(cause)), "{error:?}");
}

// Memory

#[test]
fn it_keeps_its_address_and_contents_and_holds_only_the_pages_of_its_length() {
    with_limit(64 * MIB, |device, [stream]| {
        let mut buffer = stream.alloc_growable::<u32>(100 * GIB)?;
        let (address, mut expected) = (buffer.address(), Vec::new());
        for (value, len) in (1..).zip([0, 1, PAGE, PAGE + 1, 32 * PAGE, 3 * PAGE - 1, 5 * PAGE, 0, 7]) {
            buffer.resize(len)?;
            stream.fill(&mut buffer.view_mut(expected.len().min(len)..)?, value)?;
            expected.resize(len, value);
            assert!(stream.download(&buffer)? == expected);
            assert_eq!((buffer.address(), buffer.len(), buffer.max_len()), (address, len, 100 * GIB));
            eventually(|| figures(&device) == [4 * len, (4 * len).next_multiple_of(GRANULE), 0]);
        }
        drop(buffer);
        eventually(|| figures(&device) == [0; 3]);
        Ok(())
    });
}

#[test]
fn a_length_that_cannot_be_had_leaves_it_as_it_was() {
    with_limit(8 * MIB, |device, [stream]| {
        let mut buffer = growable(&stream, PAGE + 1, 5)?;
        assert!(is_refused(buffer.resize(4 * PAGE + 1)));
        assert_refused(buffer.resize(usize::MAX), "whose greatest length is 536870912 cannot grow to");
        assert!(matches!(stream.capture(|_| buffer.resize(1)), Err(Error::NotCapturable { .. })));
        assert!(matches!(stream.alloc_growable::<u32>(usize::MAX / 2), Err(Error::TooLarge { .. })));
        assert_refused(stream.alloc_growable::<u8>(1 << 62), "address");
        assert_eq!((buffer.len(), figures(&device)), (PAGE + 1, [GRANULE + 4, 2 * GRANULE, 0]));
        assert_eq!(stream.verify_fill(&buffer, 5)?.wait()?, None);
        buffer.resize(4 * PAGE)
    });
}

#[test]
fn shortening_never_waits_and_its_pages_outlast_the_work_on_them() {
    with_streams(|device, [a, b]| {
        let mut buffer = growable(&a, 8 * PAGE, 1)?;
        let stall = b.stall(LONG)?;
        let check = b.verify_fill(&buffer, 1)?;
        let [_, before, _] = figures(&device);
        buffer.resize(PAGE)?;
        thread::sleep(MOMENT);
        assert_eq!(figures(&device)[1..], [before, 7 * GRANULE]);

        // Lengthening takes back what has not gone, and work on that follows the read.
        assert_eq!(calls_during(&device, DriverCall::MapPage, || buffer.resize(3 * PAGE))?, 0);
        a.fill(&mut buffer, 2)?;
        stall.release();
        assert_eq!(check.wait()?, None);
        eventually(|| figures(&device)[1] == before - 5 * GRANULE);
        assert_eq!(a.verify_fill(&buffer, 2)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn an_earlier_shortening_does_not_take_the_pages_of_a_later_one() {
    simulated(SimulationOptions::new(), |device, [a, b]| {
        let mut buffer = growable(&a, 4 * PAGE, 1)?;
        let first = a.stall(LONG)?;
        a.fill(&mut buffer, 2)?;
        buffer.resize(0).and_then(|()| buffer.resize(2 * PAGE))?;
        let second = b.stall(LONG)?;
        b.fill(&mut buffer, 3).and_then(|()| buffer.resize(0))?;
        first.release();
        eventually(|| figures(&device) == [0, 2 * GRANULE, 2 * GRANULE]);
        second.release();
        eventually(|| figures(&device) == [0; 3]);
        device.synchronize()
    });
}

#[test]
fn if_it_fits_it_runs_between_growable_buffers_and_the_cache() {
    with_limit(32 * MIB, |device, [stream]| {
        let mut buffer = stream.alloc_growable::<u8>(GIB)?;
        let stall = drop_behind_stall(&stream, [stream.alloc::<u8>(32 * MIB)?])?;
        assert!(is_refused(buffer.resize_timeout(32 * MIB, MOMENT)));
        thread::scope(|threads| {
            let waiter = threads.spawn(|| buffer.resize(32 * MIB));
            await_waiter(&device);
            stall.release();
            waiter.join().unwrap()
        })?;

        let stall = stream.stall(LONG)?;
        stream.fill(&mut buffer, 1).and_then(|()| buffer.resize(2 * MIB))?;
        let waiter = thread::spawn(move || stream.alloc::<u8>(30 * MIB));
        await_waiter(&device);
        stall.release();
        waiter.join().unwrap().map(drop)
    });
}

#[test]
fn whichever_driver_call_fails_it_is_whole_and_nothing_leaks() {
    for call in 1..=6 {
        on_simulation(SimulationOptions::new(), move |simulation| {
            let (device, stream) = (&simulation.devices()[0], simulation.devices()[0].stream()?);
            let mut buffer = growable(&stream, PAGE, 1)?;
            simulation.fail_call(device, DriverCall::MapPage, call)?;
            assert!(buffer.resize(7 * PAGE).is_err());
            assert_eq!(figures(device), [GRANULE, GRANULE, 0]);
            buffer.resize(7 * PAGE)?;
            simulation.fail_call(device, DriverCall::UnmapPage, call)?;
            drop(buffer);
            eventually(|| figures(device) == [0; 3]);
            Ok(())
        });
    }
}

#[test]
fn no_request_waits_for_a_page_that_the_driver_will_not_take_back() {
    on_simulation(SimulationOptions::new().memory(4 * MIB), |simulation| {
        let (device, stream) = (&simulation.devices()[0], simulation.devices()[0].stream()?);
        let mut buffer = stream.alloc_growable::<u8>(GIB)?;
        buffer.resize(4 * MIB)?;
        (1..=3).try_for_each(|call| simulation.fail_call(device, DriverCall::UnmapPage, call))?;
        buffer.resize(0).and_then(|()| device.synchronize())?;
        assert!(is_refused(stream.alloc::<u8>(4 * MIB)));
        drop(buffer);
        stream.alloc::<u8>(4 * MIB).map(drop)
    });
}

#[test]
fn a_strict_simulation_knows_that_new_elements_are_unwritten() {
    simulated(SimulationOptions::new().strict(true), |_, [stream]| {
        let mut buffer = growable(&stream, 2, 1)?;
        buffer.resize(3)?;
        assert_eq!(stream.download(&buffer.view(..2)?)?, [1, 1]);
        assert_refused(stream.download(&buffer), "written");
        Ok(())
    });
}

#[test]
fn a_device_without_virtual_memory_has_none() {
    simulated(SimulationOptions::new().virtual_memory(false), |_, [stream]| {
        assert!(matches!(stream.alloc_growable::<u8>(1), Err(Error::Unavailable { .. })));
        Ok(())
    });
}

// Graphs

#[test]
fn a_graph_is_refused_while_a_fixed_range_has_gone() {
    with_streams(|_, [stream]| {
        let (mut buffer, mut copy) = (growable(&stream, 2 * PAGE, 1)?, stream.alloc::<u32>(2)?);
        let (fill, ()) = stream.capture(|stream| stream.fill(&mut buffer, 2))?;
        let (read, ()) = stream.capture(|stream| stream.copy(&buffer.view(PAGE - 1..=PAGE)?, &mut copy))?;
        buffer.resize(PAGE + 1)?;
        assert_refused(stream.replay(&fill), "the graph uses 4194304 bytes of the buffer");
        stream.replay(&read)?;
        assert_eq!(stream.download(&copy)?, [1, 1]);
        buffer.resize(0)?;
        assert_refused(stream.replay(&read), "which has been shortened to 0");

        // These are other pages.
        eventually(|| stream.device().memory_stats().pending_bytes == 0);
        buffer.resize(3 * PAGE).and_then(|()| stream.fill(&mut buffer, 3))?;
        stream.replay(&fill).and_then(|()| stream.replay(&read))?;
        assert_eq!(stream.download(&copy)?, [2, 2]);
        assert_eq!(stream.download(&buffer.view(2 * PAGE - 1..=2 * PAGE)?)?, [2, 3]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_a_dropped_buffer_at_its_last_length() {
    with_streams(|device, [stream]| {
        let mut buffer = growable(&stream, 3 * PAGE, 1)?;
        let (graph, ()) = stream.capture(|stream| stream.fill(&mut buffer.view_mut(..PAGE)?, 2))?;
        buffer.resize(PAGE)?;
        drop(buffer);
        eventually(|| figures(&device) == [GRANULE, GRANULE, 0]);
        stream.replay(&graph)?;
        drop(graph);
        eventually(|| figures(&device) == [0; 3]);
        device.synchronize()
    });
}

#[test]
fn a_thread_that_replays_never_reaches_what_another_cuts_off() {
    with_streams(|device, [stream]| {
        let (mut buffer, is_over) = (growable(&stream, PAGE + 1, 1)?, AtomicBool::new(false));
        let (graph, ()) = stream.capture(|stream| stream.fill(&mut buffer.view_mut(PAGE..)?, 2))?;
        thread::scope(|threads| {
            threads.spawn(|| {
                while !is_over.load(SeqCst) {
                    let outcome = stream.replay(&graph);
                    assert!(matches!(outcome, Ok(()) | Err(Error::InvalidArgument { .. })), "{outcome:?}");
                }
            });
            let outcome = (0..200).try_for_each(|_| {
                buffer.resize(PAGE)?;
                eventually(|| figures(&device)[1] == GRANULE);
                buffer.resize(PAGE + 1)
            });
            is_over.store(true, SeqCst);
            outcome
        })?;
        device.synchronize()
    });
}

#[test]
fn a_peers_graph_reaches_pages_that_came_after_its_capture() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [ours, theirs] = [0, 1].map(|at| simulation.devices()[at].stream().unwrap());
        let (mut source, mut target) = (growable(&ours, 2, 1)?, theirs.alloc(2)?);
        let (graph, ()) = theirs.capture(|theirs| theirs.gather(&[&source], &mut target))?;
        source.resize(0)?;
        eventually(|| figures(ours.device()) == [0; 3]);
        source.resize(2).and_then(|()| ours.fill(&mut source, 3))?;
        theirs.replay(&graph)?;
        assert_eq!(theirs.download(&target)?, [3, 3]);
        Ok(())
    });
}

// Sleeping

#[test]
fn it_sleeps_and_wakes_with_its_group_at_whatever_length_it_has() {
    with_streams(|device, [stream]| {
        let group = MemoryGroup::new(&device, "cache")?;
        let (mut buffer, _empty) =
            group.run(|| Ok::<_, Error>((growable(&stream, 0, 0)?, growable(&stream, 0, 0)?)))?;
        for (len, contents, value) in [(3 * PAGE + 1, Keep, 7), (PAGE - 1, Keep, 7), (2 * PAGE, Discard, 0)] {
            buffer.resize(len).and_then(|()| stream.fill(&mut buffer, 7))?;
            device.synchronize().and_then(|()| group.sleep(contents))?;
            assert_eq!(
                (device.trim().map(|_| figures(&device))?, device.memory_stats().sleeping_bytes),
                ([0; 3], 4 * len)
            );
            assert!(matches!(buffer.resize(1), Err(Error::Asleep { .. })));
            assert!(matches!(group.run(|| stream.alloc_growable::<u8>(1)), Err(Error::Asleep { .. })));
            group.wake()?;
            assert_eq!(figures(&device), [4 * len, (4 * len).next_multiple_of(GRANULE), 0]);
            assert!(stream.download(&buffer)? == vec![value; len]);
        }
        Ok(())
    });
}

#[test]
fn it_can_be_dropped_while_its_group_sleeps_or_wakes() {
    with_streams(|device, [stream]| {
        let group = MemoryGroup::new(&device, "cache")?;
        let mut buffers: Vec<_> =
            group.run(|| (0..40).map(|_| growable(&stream, 2 * PAGE, 5)).collect::<Result<_>>())?;
        let kept = buffers.swap_remove(20);
        thread::scope(|threads| {
            let dropper = threads.spawn(|| buffers.into_iter().for_each(|_| thread::sleep(MOMENT / 10)));
            while !dropper.is_finished() {
                group.sleep(Keep).and_then(|()| group.wake())?;
            }
            Ok::<_, Error>(())
        })?;
        eventually(|| figures(&device) == [2 * GRANULE, 2 * GRANULE, 0]);
        assert_eq!(stream.verify_fill(&kept, 5)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn a_drop_during_a_wake_that_waits_for_room_holds_nothing_up() {
    with_limit(8 * MIB, |device, [stream]| {
        let (group, beside) = (MemoryGroup::new(&device, "cache")?, WorkBeside::new());
        let buffer = group.run(|| growable(&stream, PAGE, 1))?;
        group.sleep(Discard)?;
        let (_main, all) = (beside.declare(Role::Main), stream.alloc::<u8>(8 * MIB)?);
        thread::scope(|threads| {
            let waker = threads.spawn(|| beside.declare(Role::Side).run(|| group.wake()));
            await_waiter(&device);
            drop(buffer);
            device.synchronize()?;
            drop(all);
            waker.join().unwrap()
        })
    });
}

#[test]
fn a_resize_that_waits_for_room_does_not_hold_up_a_sleep() {
    with_limit(8 * MIB, |device, [stream]| {
        let (group, beside) = (MemoryGroup::new(&device, "cache")?, WorkBeside::new());
        let mut buffer = group.run(|| stream.alloc_growable::<u8>(GIB))?;
        let (_main, all) = (beside.declare(Role::Main), stream.alloc::<u8>(8 * MIB)?);
        thread::scope(|threads| {
            let resizer = threads.spawn(|| beside.declare(Role::Side).run(|| buffer.resize(1)));
            await_waiter(&device);
            group.sleep(Discard)?;
            drop(all);
            assert!(matches!(resizer.join().unwrap(), Err(Error::Asleep { .. })));
            Ok(())
        })
    });
}

#[test]
fn a_sleep_waits_for_the_stream_that_reserved_it_if_another_library_has_that() {
    with_streams(|device, [stream]| {
        let group = MemoryGroup::new(&device, "cache")?;
        let (_raw, mut buffer) = (stream.expose_raw(), group.run(|| stream.alloc_growable::<u8>(GIB))?);
        let _stall = buffer.resize(1).and_then(|()| stream.stall(LONG))?;
        assert!(matches!(group.sleep_timeout(Discard, MOMENT), Err(Error::Timeout { .. })));
        Ok(())
    });
}
