//! A process that has stopped holds up nothing, and gets all that was accepted for it when it goes on.

use std::os::unix::process::parent_id;
use std::{fs, process};

use tidegate::{Buffer, ContextProgress, Device, Error, Result, SharedSlice};

use crate::ends::{End, assert_holds, ends, filled, is_timeout, shareable};
use crate::peers::{Other, become_ordinary_user, insist, limit_descriptors, with_peer, with_peer_in_child};
use crate::support::MIB;

/// Far more messages than a socket holds.
const MANY: usize = 10_000;

/// A link to a peer that has answered on it, and has then been stopped.
fn link_and_stop(peer: &mut Other, device: &Device) -> Result<End> {
    let end = peer.link(device)?;
    end.link.receive::<ContextProgress>()?;
    peer.stop();
    Ok(end)
}

/// The peer's side of `link_and_stop`.
fn answer(parent: &mut Other) -> Result<End> {
    let end = parent.open_link()?;
    end.send_pass(0).map(|_| end)
}

/// Hands over buffers of 0, 1, 2 and so on, and returns how many were accepted and the one that was not.
fn hand_over_until_refused(End { link, stream }: &End) -> Result<(u32, Buffer<u32>)> {
    for value in 0..MANY as u32 {
        if let Err(refused) = link.hand_over(stream, filled(stream, value)?) {
            assert!(matches!(refused.error(), Error::Timeout { .. }), "{refused}");
            return Ok((value, refused.into_inner()));
        }
    }
    panic!("none was refused")
}

/// Checks buffers of 0, 1, 2 and so on until the link is dropped, and returns how many there were.
fn receive_all(End { link, stream }: &End) -> Result<u32> {
    let mut count = 0;
    loop {
        match link.receive::<Buffer<u32>>() {
            Err(Error::PeerGone { .. }) => return Ok(count),
            buffer => assert_holds(stream, &buffer?, count)?,
        }
        count += 1;
    }
}

#[test]
fn loans_and_layers_for_a_stopped_process_do_not_wait_for_it_and_all_arrive() {
    with_peer(
        |mut parent| {
            let End { link, stream } = answer(&mut parent)?;
            let progress: ContextProgress = link.receive()?;
            for layer in 0..MANY {
                progress.wait(layer)?;
                let lent: SharedSlice<u32> = link.receive()?;
                assert!(layer % 100 > 0 || stream.download(&lent)? == [layer as u32]);
            }
            stream.device().synchronize()
        },
        |device, mut peer| {
            let End { link, stream } = link_and_stop(&mut peer, &device)?;
            let ((mut recorder, _), mut cache) = (ContextProgress::pair(&device, MANY), shareable(&stream, MANY)?);
            stream.write_sequence(&mut cache, 0, 1).and_then(|()| link.send_progress(&mut recorder))?;
            let lend = |(layer, part)| recorder.record(layer, &stream).and_then(|()| Ok(link.lend(&stream, part)?));
            let loans = cache.into_chunks(1)?.into_iter().enumerate().map(lend).collect::<Result<Vec<_>>>()?;
            drop((recorder, link));
            peer.resume();
            peer.join();
            loans.iter().try_for_each(|loan| loan.wait())
        },
    );
}

#[test]
fn a_buffer_that_a_stopped_process_has_no_room_for_is_given_back_and_can_be_sent_later() {
    with_peer(
        |mut parent| {
            let count = receive_all(&answer(&mut parent)?)?;
            (0..count).for_each(|_| parent.cue());
            Ok(())
        },
        |device, mut peer| {
            let end = link_and_stop(&mut peer, &device)?;
            let (accepted, refused) = hand_over_until_refused(&end)?;
            // Were each to wait as the first did, these would outlast the test's deadline.
            let refused = (0..200).fold(refused, |it, _| end.link.hand_over(&end.stream, it).unwrap_err().into_inner());
            peer.resume();
            end.link.hand_over(&end.stream, refused)?;
            drop(end);
            (0..=accepted).for_each(|_| peer.await_cue());
            peer.join();
            Ok(())
        },
    );
}

#[test]
fn what_waits_for_a_stopped_process_has_a_bound() {
    with_peer(
        |mut parent| {
            let end = answer(&mut parent)?;
            while end.link.receive::<ContextProgress>()?.layer_count() == 0 {}
            Ok(())
        },
        |device, mut peer| {
            let end = link_and_stop(&mut peer, &device)?;
            assert!(is_timeout((0..10 * MANY).try_for_each(|_| end.send_pass(0).map(drop))));
            peer.resume();
            end.send_pass(1)?;
            peer.join();
            Ok(())
        },
    );
}

#[test]
fn returns_to_a_stopped_lender_take_no_thread_and_hold_up_no_allocation() {
    with_peer_in_child(
        |mut parent| {
            let end = parent.open_link()?;
            end.lend_parts(shareable(&end.stream, MANY)?, 1)?.iter().try_for_each(|loan| loan.wait())
        },
        |device, mut peer| {
            let threads = || fs::read_dir("/proc/self/task").unwrap().count();
            let End { link, stream } = peer.link(&device)?;
            let slices = (0..MANY).map(|_| link.receive()).collect::<Result<Vec<SharedSlice<u32>>>>()?;
            let before = threads();
            peer.stop();
            drop((slices, link));
            device.set_memory_limit(Some(4 * MIB))?;
            drop(shareable(&stream, MIB)?);
            stream.alloc::<u8>(4 * MIB).and_then(|_| device.synchronize())?;
            assert!(threads() < before + 8);
            peer.resume();
            peer.join();
            Ok(())
        },
    );
}

#[test]
fn stopped_processes_leave_an_ordinary_users_other_links_descriptors_to_send() {
    with_peer_in_child(
        |mut parent| {
            let end = answer(&mut parent)?;
            become_ordinary_user(parent_id());
            parent.cue();
            receive_all(&end).map(drop)
        },
        |device, first| {
            let [second, third, fourth] = [(); 3].map(|()| Other::start(first.test.clone()));
            let (mut peers, [near, far]) = ([first, second, third, fourth], ends(&device)?);
            let link = |peer: &mut Other| {
                let end = peer.link(&device)?;
                peer.await_cue();
                end.link.receive::<ContextProgress>().map(|_| peer.stop()).map(|()| end)
            };
            let stopped = peers.iter_mut().map(link).collect::<Result<Vec<_>>>()?;
            become_ordinary_user(process::id());
            limit_descriptors(40);
            stopped.iter().try_for_each(|end| hand_over_until_refused(end).map(drop))?;

            insist(filled(&near.stream, 7)?, |buffer| near.link.hand_over(&near.stream, buffer))?;
            far.expect_buffer(7)?;
            drop(stopped);
            peers.iter_mut().for_each(|peer| _ = (peer.resume(), peer.join()));
            Ok(())
        },
    );
}
