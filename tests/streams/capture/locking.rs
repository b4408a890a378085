//! A replay's wait for other threads ends, and so does theirs for it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use tidegate::{Error, Result};

use super::{LEN, counter, filled, total_and_counter};
use crate::helpers::{elsewhere, on_streams};
use crate::support::{LONG, MOMENT};

#[test]
fn a_replay_that_a_scope_holds_up_keeps_to_its_timeout_and_can_be_tried_again() {
    on_streams(|_, [stream, other]| {
        let (total, graph) = total_and_counter(&stream)?;
        let replay = || elsewhere(|| other.replay_timeout(&graph, MOMENT));
        let refusal = stream.borrow_raw(|scope| scope.read(&total).map(|_| replay()))?;
        assert!(
            matches!(refusal, Err(Error::Timeout { awaited, timeout: MOMENT, .. }) if awaited.contains("borrow_raw")),
            "{refusal:?}"
        );
        replay()?;
        assert_eq!(stream.download(&total)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_scope_may_replay_a_graph_that_has_none_of_its_buffers() {
    on_streams(|_, [stream]| {
        let [(lent, _first), (other, second)] = [total_and_counter(&stream)?, total_and_counter(&stream)?];
        stream.borrow_raw(|scope| scope.read(&lent).and_then(|_| stream.replay(&second)))?;
        assert_eq!(stream.download(&other)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn scopes_that_always_overlap_do_not_keep_a_replay_out() {
    on_streams(|_, [stream]| {
        let ((total, graph), has_replayed) = (total_and_counter(&stream)?, AtomicBool::new(false));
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
    on_streams(|device, [stream]| {
        let has_read = AtomicBool::new(false);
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

#[test]
fn a_replay_waits_out_a_slow_scope_and_does_not_slow_the_scopes_that_it_is_waiting_for() {
    on_streams(|_, [stream, other]| {
        let (total, graph) = total_and_counter(&stream)?;
        let helper = || (0..100).try_for_each(|_| other.borrow_raw(|scope| scope.read(&total).map(drop)));
        thread::scope(|threads| {
            let replayer = stream.borrow_raw(|scope| -> Result<_> {
                scope.read(&total)?;
                let replayer = threads.spawn(|| other.replay(&graph));
                thread::sleep(Duration::from_secs(3));
                elsewhere(helper).map(|()| replayer)
            })?;
            replayer.join().unwrap()
        })?;
        assert_eq!(stream.download(&total)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_scope_that_has_passed_a_replay_can_wait_for_other_scopes() {
    on_streams(|_, [stream]| {
        let ((total, graph), both) = (total_and_counter(&stream)?, Barrier::new(2));
        let helper = || (0..100).try_for_each(|_| stream.borrow_raw(|scope| scope.read(&total).map(drop)));
        thread::scope(|threads| {
            let second = || {
                stream.borrow_raw(|scope| {
                    scope.read(&total)?;
                    _ = (both.wait(), both.wait());
                    elsewhere(helper)
                })
            };
            let others = stream.borrow_raw(|scope| -> Result<_> {
                scope.read(&total)?;
                let replayer = threads.spawn(|| stream.replay(&graph));
                thread::sleep(MOMENT);
                Ok(([replayer, threads.spawn(second)], both.wait()).0)
            })?;
            both.wait();
            others.into_iter().try_for_each(|other| other.join().unwrap())
        })
    });
}

#[test]
fn of_two_scopes_that_replay_each_others_graphs_one_is_refused_at_once() {
    on_streams(|_, [stream]| {
        let mut totals = [filled(&stream, 0)?, filled(&stream, 0)?];
        let (graphs, both) = ([counter(&stream, &mut totals[0])?, counter(&stream, &mut totals[1])?], Barrier::new(2));
        let cross = |own: usize| {
            stream.borrow_raw(|scope| {
                scope.read(&totals[own])?;
                both.wait();
                stream.replay(&graphs[1 - own])
            })
        };
        let outcomes =
            thread::scope(|threads| [0, 1].map(|own| threads.spawn(move || cross(own))).map(|it| it.join().unwrap()));
        let refusals: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        assert!(matches!(refusals[..], [Error::InvalidArgument { .. }]), "{refusals:?}");
        Ok(())
    });
}

#[test]
fn the_hosts_wait_for_a_replay_does_not_keep_out_the_thread_that_this_replay_waits_for() {
    on_streams(|device, [stream]| {
        let mut output = device.alloc_pinned::<u32>(1)?;
        let (graph, ()) = stream.capture(|stream| stream.fill(&mut output, 7))?;
        let first = stream.stall(LONG)?;
        stream.replay(&graph)?;
        thread::scope(|threads| {
            let reader = threads.spawn(|| output.read_at(0, &mut [0]));
            thread::sleep(MOMENT);
            let second = stream.stall(LONG)?;
            stream.replay(&graph)?;
            first.release();
            thread::sleep(MOMENT);
            stream.replay_timeout(&graph, LONG / 2)?;
            second.release();
            reader.join().unwrap()
        })
    });
}
