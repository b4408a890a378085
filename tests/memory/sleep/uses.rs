//! Using what sleeps, directly or in a graph.

use super::*;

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
