//! A process's end is judged by the process, and not by its socket, which a forked child keeps open and any copy can shut.

use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, process};

use tidegate::{Buffer, ContextProgress, Device, Link, LinkListener, Result, SharedSlice};

use crate::ends::{End, assert_holds, filled, is_gone, is_timeout};
use crate::peers::{Other, refuse_pidfds, with_peer};
use crate::support::{LONG, MOMENT, eventually, on_device};

/// Where a peer of that process listens. Each test has its own `name`.
fn socket_path(test_process: u32, name: &str) -> PathBuf {
    env::temp_dir().join(format!("tidegate-{test_process}-{name}"))
}

/// Sends a pass and a buffer, borrows one, and waits to be killed beside a child.
fn borrow_and_fork(mut parent: Other) -> Result<()> {
    let end = parent.open_link()?;
    let _recorder = end.send_pass(1)?;
    end.hand_over(2)?;
    let _lent: SharedSlice<u32> = end.link.receive()?;
    end.stream.synchronize()?;
    parent.fork_idle_child();
    parent.exchange_cues();
    unreachable!()
}

/// The other side of `borrow_and_fork`.
fn lend_and_kill(device: Device, mut peer: Other) -> Result<()> {
    let end = peer.link(&device)?;
    let (loan, progress) = (end.lend(1)?, end.link.receive::<ContextProgress>()?);
    peer.await_cue();
    let loan = loan.reclaim().unwrap_err().into_inner();
    peer.kill();
    assert!(is_gone(end.send_pass(1)));
    assert!(is_gone(progress.wait(0)) && is_gone(loan.wait()) && is_gone(end.link.receive::<SharedSlice<u32>>()));
    assert_holds(&end.stream, &loan.reclaim()?, 1)?;
    end.expect_buffer(2)
}

/// gVisor may give the caller's own credentials for those of any socket.
fn names_another_process(socket: &UnixStream) -> bool {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the pointers are to locals, and `len` is the value's size.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer.pid.cast_unsigned() != process::id()
}

#[test]
fn a_forked_child_does_not_hide_the_deliberate_kill_of_a_borrower_or_a_producer() {
    with_peer(borrow_and_fork, lend_and_kill);
}

#[test]
fn a_forked_child_does_not_hide_a_deliberate_kill_on_a_system_with_no_pidfds() {
    refuse_pidfds();
    with_peer(borrow_and_fork, lend_and_kill);
}

#[test]
fn with_no_pidfds_a_forked_child_does_not_hide_the_deliberate_kill_of_a_sender_that_has_dropped_its_link() {
    refuse_pidfds();
    with_peer(
        |mut parent| {
            let End { link, stream } = parent.open_link()?;
            let _stall = stream.stall(LONG)?;
            link.hand_over(&stream, filled(&stream, 1)?)?;
            parent.fork_idle_child();
            drop(link);
            parent.exchange_cues();
            unreachable!()
        },
        |device, mut peer| {
            let end = peer.link(&device)?;
            peer.await_cue();
            assert!(is_timeout(end.link.receive_timeout::<Buffer<u32>>(6 * MOMENT)));
            peer.kill();
            end.expect_gone()
        },
    );
}

#[test]
fn a_loan_can_be_reclaimed_after_the_borrowers_deliberate_exec() {
    with_peer(
        |mut parent| {
            let end = parent.open_link()?;
            let _lent: SharedSlice<u32> = end.link.receive()?;
            panic!("{}", Command::new("sleep").arg("600").stdin(Stdio::null()).exec())
        },
        |device, mut peer| {
            let End { link, stream } = peer.link(&device)?;
            let loan = link.lend(&stream, filled(&stream, 1)?)?;
            assert!(is_gone(loan.wait()));
            assert_holds(&stream, &loan.reclaim()?, 1)
        },
    );
}

#[test]
fn a_forked_child_does_not_hide_the_deliberate_kill_of_a_listener() {
    with_peer(
        |parent| {
            let _listener = LinkListener::bind(socket_path(parent_id(), "killed"))?;
            parent.fork_idle_child();
            parent.exchange_cues();
            unreachable!()
        },
        |device, mut server| {
            let (path, stream) = (socket_path(process::id(), "killed"), device.stream()?);
            server.await_cue();
            if !names_another_process(&UnixStream::connect(&path).unwrap()) {
                _ = fs::remove_file(path);
                return Ok(());
            }
            let link = Link::connect(&device, &path)?;
            let loan = link.lend(&stream, filled(&stream, 1)?)?;
            server.kill();
            let refusal = Link::connect(&device, &path).unwrap_err();
            fs::remove_file(path).unwrap();
            assert!(refusal.to_string().contains("has ended"), "{refusal}");
            assert!(is_gone(link.receive::<Buffer<u32>>()) && is_gone(loan.wait()));
            assert_holds(&stream, &loan.reclaim()?, 1)
        },
    );
}

#[test]
fn a_forked_child_keeps_nobody_waiting_on_a_listener_that_has_been_dropped() {
    with_peer(
        |parent| {
            let listener = LinkListener::bind(socket_path(parent_id(), "dropped"))?;
            parent.fork_idle_child();
            parent.exchange_cues();
            drop(listener);
            parent.await_cue();
            Ok(())
        },
        |device, mut server| {
            server.await_cue();
            let link = Link::connect(&device, socket_path(process::id(), "dropped"))?;
            server.cue();
            assert!(is_gone(link.receive::<Buffer<u32>>()));
            server.cue();
            server.join();
            Ok(())
        },
    );
}

#[test]
fn a_child_that_outlives_its_parent_can_serve_on_the_listener_that_it_inherited() {
    with_peer(
        |parent| {
            let listener = LinkListener::bind(socket_path(parent_id(), "inherited"))?;
            // SAFETY: the harness's other threads only wait, so they hold no lock. The parent leaves the file in place.
            unsafe { (libc::fork() != 0).then(|| libc::_exit(0)) };
            let device = Device::from_env()?;
            parent.exchange_cues();
            let link = listener.accept_timeout(&device, LONG)?;
            let _lent: SharedSlice<u32> = link.receive()?;
            parent.exchange_cues();
            process::exit(0)
        },
        |device, mut server| {
            let (path, stream) = (socket_path(process::id(), "inherited"), device.stream()?);
            server.join();
            server.await_cue();
            server.cue();
            let loan = Link::connect(&device, &path)?.lend(&stream, filled(&stream, 1)?)?;
            server.await_cue();
            // The child now counts as the listener, even while it does not accept.
            Link::connect(&device, &path).map(|_| fs::remove_file(path).unwrap())?;
            assert!(is_timeout(loan.wait_timeout(MOMENT)));
            server.cue();
            assert!(is_gone(loan.wait()));
            assert_holds(&stream, &loan.reclaim()?, 1)
        },
    );
}

#[test]
fn a_socket_that_is_shut_under_a_borrower_does_not_free_its_loan() {
    on_device(|device| {
        let ((near, far), stream) = (UnixStream::pair().unwrap(), device.stream()?);
        let copy = far.try_clone().unwrap();
        let (lender, borrower) = (Link::new(&device, near)?, Link::new(&device, far)?);
        let loan = lender.lend(&stream, filled(&stream, 1)?)?;
        let lent: SharedSlice<u32> = borrower.receive()?;
        copy.shutdown(Shutdown::Both).unwrap();
        assert!(is_gone(loan.wait()));
        let mut loan = Some(loan.reclaim().unwrap_err().into_inner());
        drop(lent);
        eventually(|| loan.take().unwrap().reclaim().map_err(|refused| loan = Some(refused.into_inner())).is_ok());
        Ok(())
    });
}
