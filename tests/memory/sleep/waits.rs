//! What a sleep waits for.

use super::*;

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
fn a_sleep_waits_for_another_threads_raw_scope() {
    with_streams(|device, [stream]| {
        let group = group(&device)?;
        let buffers = load(&stream, &group, &[8])?;
        let sleep_elsewhere = || thread::scope(|threads| threads.spawn(|| group.sleep_timeout(Keep, MOMENT)).join());
        let in_scope = stream.borrow_raw(|scope| scope.read(&buffers[0]).map(|_| sleep_elsewhere().unwrap()))?;
        assert!(matches!(in_scope, Err(Error::Timeout { .. })));
        assert!(is_whole(&stream, &buffers)?);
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
