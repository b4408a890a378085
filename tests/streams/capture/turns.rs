//! A replay's wait for other threads ends, and so does theirs for it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use tidegate::{Error, Result};

use super::{LEN, counter, filled};
use crate::support::{LONG, MOMENT, on_device};

#[test]
fn a_scope_that_waits_for_a_thread_that_replays_is_not_left_to_hang() {
    on_device(|device| {
        let (stream, other) = (device.stream()?, device.stream()?);
        let mut total = filled(&stream, 0)?;
        let graph = counter(&stream, &mut total)?;
        let elsewhere = || thread::scope(|threads| threads.spawn(|| other.replay(&graph)).join().unwrap());
        let refusal = stream.borrow_raw(|scope| scope.read(&total).map(|_| elsewhere()))?;
        assert!(
            matches!(refusal, Err(Error::Timeout { awaited, .. }) if awaited.contains("borrow_raw")),
            "{refusal:?}"
        );
        elsewhere()?;
        assert_eq!(stream.download(&total)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_scope_may_replay_a_graph_that_has_none_of_its_buffers() {
    on_device(|device| {
        let stream = device.stream()?;
        let [mut lent, mut other] = [filled(&stream, 0)?, filled(&stream, 0)?];
        let (_first, second) = (counter(&stream, &mut lent)?, counter(&stream, &mut other)?);
        stream.borrow_raw(|scope| scope.read(&lent).and_then(|_| stream.replay(&second)))?;
        assert_eq!(stream.download(&other)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn scopes_that_always_overlap_do_not_keep_a_replay_out() {
    on_device(|device| {
        let stream = device.stream()?;
        let mut total = filled(&stream, 0)?;
        let (graph, has_replayed) = (counter(&stream, &mut total)?, AtomicBool::new(false));
        let ((to_first, first), (to_second, second), (began, begun)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        // Each scope stays open until the other thread has opened one, or has been kept from that for a while.
        let lend = |opened: mpsc::Sender<()>, other: mpsc::Receiver<()>| -> Result<()> {
            while !has_replayed.load(SeqCst) {
                stream.borrow_raw(|scope| {
                    scope.read(&total)?;
                    other.try_iter().for_each(drop);
                    _ = (opened.send(()), began.send(()), other.recv_timeout(4 * MOMENT));
                    Ok::<_, Error>(())
                })?;
            }
            Ok(())
        };
        thread::scope(|threads| {
            let lenders = [(to_second, first), (to_first, second)].map(|(to, from)| threads.spawn(|| lend(to, from)));
            begun.iter().take(4).for_each(drop);
            let outcome = stream.replay(&graph);
            has_replayed.store(true, SeqCst);
            lenders.into_iter().try_for_each(|lender| lender.join().unwrap()).and(outcome)
        })
    });
}

#[test]
fn the_host_reads_a_graphs_memory_although_another_thread_always_has_a_replay_in_flight() {
    on_device(|device| {
        let (stream, has_read) = (device.stream()?, AtomicBool::new(false));
        let mut output = device.alloc_pinned::<u32>(1)?;
        let (graph, ()) = stream.capture(|stream| stream.fake_attention(&mut output, 7, MOMENT / 5))?;
        stream.replay(&graph)?;
        let replay = || -> Result<()> {
            while !has_read.load(SeqCst) {
                let earlier = stream.record_event()?;
                (0..2).try_for_each(|_| stream.replay(&graph)).and_then(|()| earlier.synchronize())?;
            }
            Ok(())
        };
        thread::scope(|threads| {
            let (replayer, mut seen) = (threads.spawn(replay), [0]);
            let outcome = output.read_at_timeout(0, &mut seen, LONG);
            has_read.store(true, SeqCst);
            replayer.join().unwrap().and(outcome).map(|()| assert_eq!(seen, [7]))
        })
    });
}
