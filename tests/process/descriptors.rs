//! Nothing is lost to a limit on descriptors, whether open or in flight.

use std::fs::File;
use std::os::unix::process::parent_id;
use std::{process, thread};

use tidegate::{Buffer, ContextProgress, Result, SharedSlice};

use crate::ends::{End, assert_holds, filled};
use crate::peers::{become_ordinary_user, insist, limit_descriptors, with_peer, with_peer_in_child};
use crate::support::MOMENT;
use crate::support::futures::block_on;

/// Several times the limits that are set here.
const BUFFERS: u32 = 400;

fn send_both_kinds(End { link, stream }: &End, count: u32) -> Result<()> {
    (0..count).try_for_each(|value| {
        insist(filled(stream, value)?, |buffer| link.hand_over(stream, buffer))?;
        insist(filled(stream, !value)?, |buffer| link.lend(stream, buffer)).map(drop)
    })
}

type BothKinds = (Vec<SharedSlice<u32>>, Vec<Buffer<u32>>);

/// The loans first, although they were not sent so.
fn receive_both_kinds(End { link, stream }: &End, count: u32) -> Result<BothKinds> {
    let lent = (0..count).map(|_| link.receive()).collect::<Result<Vec<SharedSlice<u32>>>>()?;
    let owned = (0..count).map(|_| link.receive()).collect::<Result<Vec<Buffer<u32>>>>()?;
    for ((lent, owned), value) in lent.iter().zip(&owned).zip(0u32..) {
        assert_holds(stream, lent, !value).and_then(|()| assert_holds(stream, owned, value))?;
    }
    Ok((lent, owned))
}

#[test]
fn a_receiver_with_few_descriptors_keeps_hundreds_of_buffers_takes_them_in_any_order_and_sends_them_on() {
    with_peer(
        |mut parent| {
            let end = parent.open_link()?;
            limit_descriptors(24);
            parent.cue();
            end.link.receive::<ContextProgress>()?;
            let (_lent, owned) = receive_both_kinds(&end, BUFFERS)?;
            File::open("/dev/null").expect("the link has left the program no descriptor");
            for (buffer, value) in owned.into_iter().zip(0..) {
                match value % 2 {
                    0 => insist(buffer, |buffer| end.link.hand_over(&end.stream, buffer))?,
                    _ => insist(buffer, |buffer| end.link.lend(&end.stream, buffer))?.wait()?,
                }
            }
            Ok(())
        },
        |device, mut peer| {
            let end = peer.link(&device)?;
            peer.await_cue();
            send_both_kinds(&end, BUFFERS)?;
            end.send_pass(0)?;
            for value in (0..BUFFERS).step_by(2) {
                end.expect_buffer(value)?;
                end.expect_loan(value + 1)?;
            }
            peer.join();
            Ok(())
        },
    );
}

#[test]
fn a_receiver_with_no_descriptor_left_is_told_so_gets_layers_meanwhile_and_loses_nothing() {
    with_peer_in_child(
        |mut parent| {
            let end = parent.open_link()?;
            let mut recorder = end.send_pass(1)?;
            parent.await_cue();
            send_both_kinds(&end, 10)?;
            recorder.record(0, &end.stream)
        },
        |device, mut peer| {
            let end = peer.link(&device)?;
            let progress: ContextProgress = end.link.receive()?;
            // The driver sets up what a wait needs on first use.
            device.synchronize()?;
            limit_descriptors(24);
            let files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            peer.cue();
            progress.wait(0)?;
            peer.join();

            let errors = thread::scope(|scope| {
                let blocking = scope.spawn(|| end.link.receive::<SharedSlice<u32>>().unwrap_err());
                [
                    end.link.receive_timeout::<Buffer<u32>>(MOMENT).unwrap_err(),
                    block_on(end.link.receive_async::<Buffer<u32>>()).unwrap_err(),
                    blocking.join().unwrap(),
                ]
            });
            assert!(errors.iter().all(|error| error.to_string().contains("a free descriptor")), "{errors:?}");
            drop(files);
            receive_both_kinds(&end, 10).map(drop)
        },
    );
}

#[test]
fn one_free_descriptor_is_enough_to_make_a_link_and_receive() {
    with_peer_in_child(
        |mut parent| send_both_kinds(&parent.open_link()?, 20),
        |device, mut peer| {
            peer.join();
            // The driver sets up what these need on first use.
            device.stream().and_then(|stream| assert_holds(&stream, &filled(&stream, 0)?, 0))?;
            device.synchronize()?;
            // A GPU's driver opens some of its own as it maps.
            let free = if device.id().is_simulated() { 1 } else { 8 };
            limit_descriptors(24);
            let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            files.drain(..free);
            receive_both_kinds(&peer.link(&device)?, 20).map(drop)
        },
    );
}

#[test]
fn an_ordinary_user_with_few_descriptors_in_flight_sends_hundreds_of_buffers() {
    with_peer(
        |mut parent| {
            let end = parent.open_link()?;
            become_ordinary_user(process::id());
            limit_descriptors(24);
            send_both_kinds(&end, 2).map(|()| parent.cue())?;
            parent.await_cue();
            send_both_kinds(&end, BUFFERS)
        },
        |device, mut peer| {
            peer.await_cue();
            let end = peer.link(&device)?;
            receive_both_kinds(&end, 2).map(|_| peer.cue())?;
            receive_both_kinds(&end, BUFFERS).map(|_| peer.join())
        },
    );
}

#[test]
fn a_link_can_be_made_while_more_is_in_flight_to_it_than_its_own_limit() {
    with_peer_in_child(
        |mut parent| {
            let end = parent.open_link()?;
            become_ordinary_user(parent_id());
            send_both_kinds(&end, 100).map(|()| parent.cue())?;
            end.expect_buffer(7)
        },
        |device, mut peer| {
            peer.await_cue();
            become_ordinary_user(process::id());
            assert!(limit_descriptors(24) < 200);
            let end = peer.link(&device)?;
            receive_both_kinds(&end, 100)?;
            insist(filled(&end.stream, 7)?, |buffer| end.link.hand_over(&end.stream, buffer)).map(|()| peer.join())
        },
    );
}
