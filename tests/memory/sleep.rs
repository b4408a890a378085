//! Memory groups: sleeping, waking, and what is refused in between.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use tidegate::Contents::{Discard, Keep};
use tidegate::{
    AllocOptions, Buffer, CsrGraph, Device, DriverCall, Error, GraphPool, MemoryGroup, PageSet, Result, Role,
    SimulationOptions, Source, Stream, WorkBeside,
};

use crate::helpers::{
    calls_during, drop_behind_stall, in_parallel, is_refused, many, simulated, with_limit, with_streams,
};
use crate::support::futures::block_on;
use crate::support::{GRANULE, KIB, LONG, MIB, MOMENT, alloc_from, await_waiter, eventually, on_simulation, touched};

/// Small and large, with some that share their first and last pages, and one of several steps.
const SIZES: [usize; 8] = [1, 700, MIB, MIB + 1, 3 * MIB, 4 * MIB, 5 * MIB + 123, 70 * MIB];

fn group(device: &Device) -> Result<MemoryGroup> {
    MemoryGroup::new(device, "model")
}

/// Bytes that differ between seeds, and that would differ if they moved by a block or a page.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| ((at + seed) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

fn load(stream: &Stream, group: &MemoryGroup, sizes: &[usize]) -> Result<Vec<Buffer<u8>>> {
    group.run(|| sizes.iter().map(|&len| stream.upload(&pattern(len, len))).collect())
}

fn is_whole(stream: &Stream, buffers: &[Buffer<u8>]) -> Result<bool> {
    buffers.iter().try_fold(true, |all, it| Ok(all && stream.download(it)? == pattern(it.len(), it.len())))
}

fn is_zeros(stream: &Stream, buffers: &[Buffer<u8>]) -> Result<bool> {
    buffers.iter().try_fold(true, |all, it| Ok(all && stream.download(it)? == vec![0; it.len()]))
}

#[track_caller]
fn assert_asleep<T>(outcome: Result<T>) {
    let error = outcome.err();
    assert!(matches!(&error, Some(Error::Asleep { group, .. }) if group == "model"), "{error:?}");
}

/// The live, the held and the sleeping bytes.
fn figures(device: &Device) -> [usize; 3] {
    let stats = device.memory_stats();
    [stats.live_bytes, stats.held_bytes, stats.sleeping_bytes]
}

#[track_caller]
fn assert_nothing_left(device: &Device) -> Result<()> {
    device.synchronize().and_then(|()| device.trim())?;
    assert_eq!((figures(device), device.pinned_pool().stats().in_use_bytes), ([0; 3], 0));
    Ok(())
}

// Contents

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

// What is in a group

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

// Using what sleeps

#[test]
fn every_use_of_sleeping_memory_is_an_error_that_names_the_group() {
    with_streams(|device, [stream]| {
        let (group, mut awake) = (group(&device)?, stream.alloc_zeroed::<u32>(4)?);
        let new = || group.run(|| stream.upload(&[7u32; 4]));
        let (mut buffer, mut front, shared, mut joined) = (new()?, new()?, new()?.into_shared(), new()?);
        let (mut back, rest) = (front.split_off(2)?, joined.split_off(1)?);
        joined.join(rest)?;
        let cache = new()?;
        let mut set = PageSet::new(&stream, &cache, 4)?;
        stream.update_pages(&mut set, vec![cache], &[])?;
        group.sleep(Keep)?;

        assert_asleep(stream.fill(&mut buffer, 1));
        assert_asleep(stream.fill(&mut buffer.view_mut(..)?.split_at(1)?.1, 1));
        assert_asleep(stream.verify_fill(&buffer.view(1..)?, 7));
        assert_asleep(stream.copy(&buffer, &mut awake));
        assert_asleep(stream.copy(&awake, &mut buffer));
        assert_asleep(stream.upload_into(&[1; 4], &mut buffer));
        assert_asleep(stream.download(&buffer));
        assert_asleep(block_on(stream.download_async(&buffer)));
        assert_asleep(stream.fill(&mut back, 1));
        assert_asleep(stream.fill(&mut front.split_off(1)?, 1));
        assert_asleep(stream.download(&joined));
        assert_asleep(stream.download(&shared.slice(1..)?));
        assert_asleep(stream.gather_from_set(&set, &[0], &mut awake));
        assert_asleep(stream.update_pages(&mut set, Vec::new(), &[0]).map_err(Error::from));
        assert_asleep(stream.borrow_raw(|scope| scope.read(&buffer)));
        // SAFETY: the buffer has no other work.
        assert_asleep(stream.fill(&mut unsafe { buffer.untracked() }.split_at(1)?.0, 1));
        assert_asleep(stream.capture(|stream| stream.fill(&mut buffer, 1)));
        assert_asleep(stream.capture(|stream| stream.borrow_raw(|scope| scope.read(&buffer))));
        assert_asleep(group.run(|| stream.capture(|stream| stream.alloc::<u8>(1))));
        assert_asleep(group.run(|| stream.alloc::<u8>(1)));
        assert_asleep(group.run(|| block_on(stream.alloc_async::<u8>(1, AllocOptions::new(), None))));

        group.wake()?;
        stream.gather_from_set(&set, &[0], &mut awake)?;
        assert_eq!([stream.download(&buffer)?, stream.download(&awake)?, stream.download(&shared)?], [[7; 4]; 3]);
        Ok(())
    });
}

#[test]
fn an_awaited_download_gives_the_values_at_its_call_whatever_the_group_does_next() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        // With no room to stage it, the download takes a copy on the device.
        for limit in [None, Some(0)] {
            device.pinned_pool().set_limit(limit)?;
            let buffers = load(&stream, &group, &[10 * MIB])?;
            let download = group.run(|| stream.download_async(&buffers[0]));
            group.sleep(Discard)?;
            assert!(block_on(download)? == pattern(10 * MIB, 10 * MIB));
            group.wake()?;
        }
        Ok(())
    });
}

#[test]
fn a_peer_is_refused_during_a_sleep_and_its_graph_works_after_it() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [ours, theirs] = [0, 1].map(|at| simulation.devices()[at].stream().unwrap());
        let group = group(ours.device())?;
        let (source, mut target) = (group.run(|| ours.upload(&[3u32, 4]))?, theirs.alloc(2)?);
        let (graph, ()) = theirs.capture(|theirs| theirs.gather(&[&source], &mut target))?;

        let stall = theirs.stall(LONG)?;
        theirs.replay(&graph)?;
        assert!(matches!(group.sleep_timeout(Keep, MOMENT), Err(Error::Timeout { .. })));
        stall.release();
        group.sleep(Keep)?;
        assert_asleep(theirs.verify_fill(&source, 3));
        assert_asleep(theirs.copy(&source, &mut target));
        assert_asleep(theirs.replay(&graph));

        group.wake()?;
        theirs.fill(&mut target, 0).and_then(|()| theirs.replay(&graph))?;
        assert_eq!(theirs.download(&target)?, [3, 4]);
        Ok(())
    });
}

// Graphs

#[test]
fn a_graph_and_its_temporaries_sleep_with_the_group_and_replay_after_it() {
    with_streams(|device, [stream]| {
        let (group, mut input) = (group(&device)?, stream.alloc::<u32>(MIB)?);
        let chain = |stream: &Stream| stream.alloc_copy(&stream.alloc_copy(&stream.alloc_copy(&input)?)?);
        let (graph, output) = group.run(|| stream.capture(chain))?;
        device.synchronize().and_then(|()| device.trim())?;
        for (value, contents) in [(1, Keep), (2, Discard)] {
            group.sleep(contents)?;
            assert_eq!(figures(&device)[..2], [4 * MIB; 2]);
            assert_asleep(stream.replay(&graph));
            assert_asleep(stream.download(&output));
            stream.fill(&mut input, value)?;
            group.wake().and_then(|()| stream.replay(&graph))?;
            assert!(stream.download(&output)? == vec![value; MIB]);
        }
        Ok(())
    });
}

#[test]
fn a_graph_needs_every_group_that_it_uses_awake() {
    with_streams(|device, [stream]| {
        let groups = [group(&device)?, group(&device)?, group(&device)?];
        let (tracked, untracked) = (groups[0].run(|| stream.upload(&[1]))?, groups[1].run(|| stream.upload(&[2]))?);
        let (graph, output) = stream.capture(|stream| {
            let mut output = groups[2].run(|| stream.alloc(2))?;
            stream.copy(&tracked, &mut output.view_mut(..1)?)?;
            // SAFETY: nothing writes it after its upload, which is on the same stream.
            stream.copy(&unsafe { untracked.untracked() }, &mut output.view_mut(1..)?).map(|()| output)
        })?;
        drop(tracked);
        for group in groups {
            group.sleep(Keep)?;
            assert_asleep(stream.replay(&graph));
            group.wake().and_then(|()| stream.replay(&graph))?;
            assert_eq!(stream.download(&output)?, [1, 2]);
        }
        Ok(())
    });
}

#[test]
fn graphs_of_one_pool_share_memory_only_within_a_group() {
    with_streams(|device, [stream]| {
        let (group, pool) = (group(&device)?, GraphPool::new());
        let capture = || stream.capture_in(&pool, |stream| stream.alloc_zeroed::<u8>(MIB).map(drop));
        let (_before, _inside, (after, ())) = (capture()?, [group.run(capture)?, group.run(capture)?], capture()?);
        group.sleep(Discard)?;
        let stats = device.memory_stats();
        assert_eq!((stats.live_bytes, stats.sleeping_bytes), (MIB, MIB));
        stream.replay(&after).and_then(|()| stream.synchronize())
    });
}

// What a sleep waits for

#[test]
fn a_sleep_waits_for_each_kind_of_work_on_the_group_and_a_timeout_leaves_it_awake() {
    with_streams(|device, [home]| {
        type Use = fn(&Stream, &mut Buffer<u8>) -> Result<()>;
        let uses: [Use; 6] = [
            |stream, buffer| stream.fill(buffer, 1),
            |stream, buffer| stream.alloc_copy(buffer).map(drop),
            |stream, buffer| stream.replay(&stream.capture(|stream| stream.fill(buffer, 1))?.0),
            |stream, buffer| stream.borrow_raw(|scope| scope.read(buffer).map(drop)),
            // SAFETY: the buffer's earlier work has finished, and the sleep waits for this.
            |stream, buffer| stream.fill(&mut unsafe { buffer.untracked() }, 1),
            |stream, buffer| buffer.record_stream(stream),
        ];
        for queue_use in uses {
            let (group, stream) = (group(&device)?, device.stream()?);
            let mut buffer = group.run(|| home.upload(&[1]))?;
            // Pinning could wait for the stall.
            group.sleep(Keep).and_then(|()| group.wake())?;
            let stall = stream.stall(LONG)?;
            queue_use(&stream, &mut buffer)?;
            assert!(matches!(group.sleep_timeout(Keep, MOMENT), Err(Error::Timeout { .. })));
            assert!(!group.is_asleep());
            stall.release();
            group.sleep(Keep).and_then(|()| group.wake())?;
            assert_eq!(home.download(&buffer)?, [1]);
        }
        Ok(())
    });
}

#[test]
fn a_sleep_waits_for_the_work_on_a_dropped_buffer_and_for_no_other_memorys() {
    with_streams(|device, [stream, unrelated]| {
        let group = group(&device)?;
        let _kept = load(&stream, &group, &[MIB])?;
        let stall = drop_behind_stall(&stream, group.run(|| many(&stream, 1, 4 * MIB))?)?;
        assert_eq!(device.memory_stats().pending_bytes, 4 * MIB);
        assert!(matches!(group.sleep_timeout(Discard, MOMENT), Err(Error::Timeout { .. })));
        stall.release();

        let _stall = drop_behind_stall(&unrelated, many(&unrelated, 1, 1)?)?;
        group.sleep(Discard).and_then(|()| group.wake())?;
        assert!(!unrelated.query()?);
        Ok(())
    });
}

#[test]
fn a_sleep_waits_for_another_threads_capture_which_goes_on_whole() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let source = group.run(|| stream.upload(&[5]))?;
        let (graph, output) = thread::scope(|threads| {
            let mut sleeper = None;
            let captured = group.run(|| {
                stream.capture(|stream| {
                    let first = stream.alloc_copy(&source)?;
                    sleeper = Some(threads.spawn(|| group.sleep(Keep)));
                    eventually(|| group.is_asleep());
                    stream.alloc_copy(&first)
                })
            });
            sleeper.expect("the capture has run").join().unwrap().and(captured)
        })?;
        assert_asleep(stream.replay(&graph));
        group.wake().and_then(|()| stream.replay(&graph))?;
        assert_eq!(stream.download(&output)?, [5]);
        Ok(())
    });
}

#[test]
fn a_sleep_that_would_wait_for_its_own_thread_is_refused() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &[8])?;
        let in_scope = stream.borrow_raw(|scope| scope.read(&buffers[0]).map(|_| group.sleep(Keep)))?;
        assert!(matches!(in_scope, Err(Error::InvalidArgument { .. })));
        assert!(matches!(stream.capture(|_| group.sleep(Keep)), Err(Error::NotCapturable { .. })));
        assert!(is_whole(&stream, &buffers)?);
        Ok(())
    });
}

#[test]
fn threads_that_race_with_sleeps_either_do_their_work_whole_or_are_refused() {
    with_streams(|device, streams: [Stream; 3]| {
        let (group, is_over, (served, services)) = (group(&device)?, AtomicBool::new(false), mpsc::channel());
        let work = |stream: &Stream| -> Result<()> {
            let (mut buffer, mut value) = (until_awake(|| group.run(|| stream.alloc::<u32>(MIB / 4)))?, 0);
            let (graph, copy) = until_awake(|| group.run(|| stream.capture(|stream| stream.alloc_copy(&buffer))))?;
            while !is_over.load(SeqCst) {
                value += 1;
                until_awake(|| stream.upload_into(&vec![value; MIB / 4], &mut buffer))?;
                until_awake(|| stream.replay(&graph))?;
                let fresh = until_awake(|| group.run(|| stream.alloc_copy(&copy.view(value as usize % 999..)?)))?;
                assert!(until_awake(|| stream.download(&fresh))? == vec![value; fresh.len()]);
                served.send(()).unwrap();
            }
            Ok(())
        };
        thread::scope(|threads| {
            let workers = threads.spawn(|| in_parallel(&streams, work));
            let (mut rounds, mut outcome) = (0, Ok(()));
            while rounds < 60 && outcome.is_ok() && !workers.is_finished() {
                outcome = in_parallel([(); 2], |()| group.sleep(Keep).and_then(|()| group.wake())).map(drop);
                rounds += usize::from(services.recv_timeout(MOMENT / 50).is_ok());
            }
            is_over.store(true, SeqCst);
            outcome.and(workers.join().unwrap().map(drop))
        })
    });
}

fn until_awake<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match work() {
            Err(Error::Asleep { .. }) => thread::yield_now(),
            outcome => return outcome,
        }
    }
}

// Limits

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

// Dropping and failing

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
