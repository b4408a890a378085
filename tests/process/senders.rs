//! What a sender had finished arrives after it has ended. The receiver here makes its link only then.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process;

use tidegate::{Buffer, ContextProgress, Result};

use crate::ends::{End, LEN, filled, is_gone, is_timeout, other_device, shareable};
use crate::peers::{die, with_peer};
use crate::support::{LONG, MOMENT, on_device};

/// Runs `send` in a peer, which must end with `signal`, or with success if there is none. Then runs `receive`.
fn after_the_sender(signal: Option<i32>, send: fn(End) -> Result<()>, receive: fn(End) -> Result<()>) {
    with_peer(
        move |mut parent| send(parent.open_link()?),
        move |device, mut sender| {
            let status = sender.await_end();
            assert!(status.signal() == signal && (signal.is_some() || status.success()), "it ended with {status}");
            receive(sender.link(&device)?)
        },
    );
}

#[test]
fn what_a_producer_sent_can_be_received_after_it_has_exited() {
    after_the_sender(
        None,
        |End { link, stream }| {
            // It does not even wait for the work.
            stream.sleep(MOMENT)?;
            for value in 0..5 {
                link.hand_over(&stream, filled(&stream, value)?)?;
                drop(link.lend(&stream, filled(&stream, 100 + value)?)?);
            }
            process::exit(0)
        },
        |end| {
            for value in 0..5 {
                end.expect_buffer(value)?;
                end.expect_loan(100 + value)?;
            }
            end.expect_gone()
        },
    );
}

#[test]
fn an_exit_waits_for_a_kernel_that_takes_seconds() {
    after_the_sender(
        None,
        |End { link, stream }| {
            let mut buffer = shareable(&stream, LEN)?;
            stream.sleep(60 * MOMENT).and_then(|()| stream.fill(&mut buffer, 7))?;
            link.hand_over(&stream, buffer)?;
            process::exit(0)
        },
        |end| end.expect_buffer(7),
    );
}

#[test]
fn an_exit_waits_for_promised_work_while_that_gets_done_and_what_is_stuck_is_an_error() {
    after_the_sender(
        None,
        |End { link, stream }| {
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
        |end| {
            (0..6).try_for_each(|value| end.expect_buffer(value))?;
            end.expect_gone()
        },
    );
}

#[test]
fn what_was_sent_over_a_link_that_has_been_dropped_arrives_when_its_work_has_finished() {
    on_device(|device| {
        let (near, far) = UnixStream::pair().unwrap();
        let sender = End::new(&device, near)?;
        let stall = sender.stream.stall(LONG)?;
        (0..20).try_for_each(|value| sender.hand_over(value))?;
        drop(sender.link);

        let receiver = End::new(&other_device(&device)?, far)?;
        assert!(is_timeout(receiver.link.receive_timeout::<Buffer<u32>>(MOMENT)));
        stall.release();
        (0..20).try_for_each(|value| receiver.expect_buffer(value))
    });
}

#[test]
fn a_deliberate_kill_loses_only_the_buffers_whose_own_work_had_not_finished() {
    after_the_sender(
        Some(libc::SIGKILL),
        |End { link, stream }| {
            let (busy, early) = (stream.device().stream()?, filled(&stream, 1)?);
            let [mut late, mut never] = [shareable(&stream, LEN)?, shareable(&stream, LEN)?];
            stream.synchronize()?;
            let _stall = busy.stall(LONG)?;
            stream.fill(&mut late, 2).and_then(|()| busy.fill(&mut never, 3))?;
            [early, never, late].into_iter().try_for_each(|buffer| link.hand_over(&busy, buffer))?;
            stream.synchronize()?;
            die()
        },
        |end| {
            (1..3).try_for_each(|value| {
                end.expect_buffer(value)?;
                end.expect_gone()
            })
        },
    );
}

#[test]
fn a_deliberate_kill_loses_none_of_ten_thousand_layers_that_had_finished() {
    const LAYERS: usize = 10_000;
    after_the_sender(
        Some(libc::SIGKILL),
        |End { link, stream }| {
            let (mut recorder, progress) = ContextProgress::pair(stream.device(), LAYERS + 1);
            link.send_progress(&mut recorder)?;
            (0..LAYERS).try_for_each(|layer| recorder.record(layer, &stream))?;
            progress.wait(LAYERS - 1)?;
            die()
        },
        |end| {
            let progress: ContextProgress = end.link.receive()?;
            (0..LAYERS).try_for_each(|layer| progress.wait(layer))?;
            assert!(is_gone(progress.wait(LAYERS)));
            Ok(())
        },
    );
}

#[test]
fn a_deliberate_kill_inside_a_graph_loses_no_layer_that_had_been_seen_to_finish() {
    after_the_sender(
        Some(libc::SIGKILL),
        |End { link, stream }| {
            let (mut recorder, progress) = ContextProgress::pair(stream.device(), 2);
            let (graph, _stall) = stream.capture(|stream| {
                recorder.record(0, stream)?;
                stream.stall(LONG).and_then(|stall| recorder.record(1, stream).map(|()| stall))
            })?;
            link.send_progress(&mut recorder)?;
            stream.replay_pass(&graph, &mut recorder).and_then(|()| progress.wait(0))?;
            die()
        },
        |end| {
            let progress: ContextProgress = end.link.receive()?;
            progress.wait(0)?;
            assert!(is_gone(progress.wait(1)));
            Ok(())
        },
    );
}
