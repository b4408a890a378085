//! What a sender had finished arrives after it has ended. The receiver here makes its link only then.

use std::os::unix::net::UnixStream;
use std::process;

use tidegate::{Buffer, ContextProgress, Error, Link, Result, SharedSlice};

use crate::links::{End, LEN, assert_holds, filled, is_timeout, other_device, shareable};
use crate::peers::{die, with_peers};
use crate::support::{LONG, MOMENT, on_device};

#[test]
fn what_a_producer_sent_can_be_received_after_it_has_exited() {
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            // It does not even wait for the work.
            stream.sleep(MOMENT)?;
            for value in 0..5 {
                link.hand_over(&stream, filled(&stream, value)?)?;
                drop(link.lend(&stream, filled(&stream, 100 + value)?)?);
            }
            process::exit(0)
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.join();
            let End { link, stream } = producer.link(&device)?;
            for value in 0..5 {
                assert_holds(&stream, &link.receive::<Buffer<u32>>()?, value)?;
                assert_holds(&stream, &link.receive::<SharedSlice<u32>>()?, 100 + value)?;
            }
            assert!(matches!(link.receive::<Buffer<u32>>(), Err(Error::PeerGone { .. })));
            Ok(())
        },
    );
}

#[test]
fn an_exit_waits_for_a_kernel_that_takes_seconds() {
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let mut buffer = shareable(&stream, LEN)?;
            stream.sleep(60 * MOMENT).and_then(|()| stream.fill(&mut buffer, 7))?;
            link.hand_over(&stream, buffer)?;
            process::exit(0)
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.join();
            let End { link, stream } = producer.link(&device)?;
            assert_holds(&stream, &link.receive::<Buffer<u32>>()?, 7)
        },
    );
}

#[test]
fn an_exit_waits_for_promised_work_while_that_gets_done_and_what_is_stuck_is_an_error() {
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let mut buffers = (0..7).map(|_| shareable(&stream, LEN)).collect::<Result<Vec<_>>>()?;
            let mut stuck = buffers.pop().unwrap();
            // Together they take longer than an exit with a stall waits for any one.
            for (mut buffer, value) in buffers.into_iter().zip(0..) {
                stream.sleep(10 * MOMENT).and_then(|()| stream.fill(&mut buffer, value))?;
                link.hand_over(&stream, buffer)?;
            }
            let _stall = stream.stall(LONG)?;
            stream.fill(&mut stuck, 6)?;
            link.hand_over(&stream, stuck)?;
            process::exit(0)
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.join();
            let End { link, stream } = producer.link(&device)?;
            (0..6).try_for_each(|value| assert_holds(&stream, &link.receive::<Buffer<u32>>()?, value))?;
            assert!(matches!(link.receive::<Buffer<u32>>(), Err(Error::PeerGone { .. })));
            Ok(())
        },
    );
}

#[test]
fn what_was_sent_over_a_link_that_has_been_dropped_arrives_when_its_work_has_finished() {
    on_device(|device| {
        let ((near, far), stream, other) = (UnixStream::pair().unwrap(), device.stream()?, other_device(&device)?);
        let (sender, stall) = (Link::new(&device, near)?, stream.stall(LONG)?);
        (0..20).try_for_each(|value| Ok::<_, Error>(sender.hand_over(&stream, filled(&stream, value)?)?))?;
        drop(sender);

        let (receiver, stream) = (Link::new(&other, far)?, other.stream()?);
        assert!(is_timeout(receiver.receive_timeout::<Buffer<u32>>(MOMENT)));
        stall.release();
        (0..20).try_for_each(|value| assert_holds(&stream, &receiver.receive::<Buffer<u32>>()?, value))
    });
}

#[test]
fn a_deliberate_kill_loses_only_the_buffers_whose_own_work_had_not_finished() {
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let (busy, early) = (stream.device().stream()?, filled(&stream, 1)?);
            let [mut late, mut never] = [shareable(&stream, LEN)?, shareable(&stream, LEN)?];
            stream.synchronize()?;
            let _stall = busy.stall(LONG)?;
            stream.fill(&mut late, 2).and_then(|()| busy.fill(&mut never, 3))?;
            [early, never, late].into_iter().try_for_each(|buffer| link.hand_over(&busy, buffer))?;
            stream.synchronize()?;
            die()
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.await_end();
            let End { link, stream } = producer.link(&device)?;
            (1..3).try_for_each(|value| {
                assert_holds(&stream, &link.receive::<Buffer<u32>>()?, value)?;
                assert!(matches!(link.receive::<Buffer<u32>>(), Err(Error::PeerGone { .. })));
                Ok(())
            })
        },
    );
}

#[test]
fn a_deliberate_kill_loses_none_of_ten_thousand_layers_that_had_finished() {
    const LAYERS: usize = 10_000;
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let (mut recorder, progress) = ContextProgress::pair(stream.device(), LAYERS + 1);
            link.send_progress(&mut recorder)?;
            (0..LAYERS).try_for_each(|layer| recorder.record(layer, &stream))?;
            progress.wait(LAYERS - 1)?;
            die()
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.await_end();
            let progress: ContextProgress = producer.link(&device)?.link.receive()?;
            (0..LAYERS).try_for_each(|layer| progress.wait(layer))?;
            assert!(matches!(progress.wait(LAYERS), Err(Error::PeerGone { .. })));
            Ok(())
        },
    );
}

#[test]
fn a_deliberate_kill_inside_a_graph_loses_no_layer_that_had_been_seen_to_finish() {
    with_peers(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let (mut recorder, progress) = ContextProgress::pair(stream.device(), 2);
            let (graph, _stall) = stream.capture(|stream| {
                recorder.record(0, stream)?;
                stream.stall(LONG).and_then(|stall| recorder.record(1, stream).map(|()| stall))
            })?;
            link.send_progress(&mut recorder)?;
            stream.replay_pass(&graph, &mut recorder).and_then(|()| progress.wait(0))?;
            die()
        },
        |device, peers| {
            let mut producer = peers.start();
            producer.await_end();
            let progress: ContextProgress = producer.link(&device)?.link.receive()?;
            progress.wait(0)?;
            assert!(matches!(progress.wait(1), Err(Error::PeerGone { .. })));
            Ok(())
        },
    );
}
