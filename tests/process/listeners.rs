//! Making links, one after another.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use tidegate::{Buffer, Link, LinkListener, Result, SharedSlice};

use crate::ends::{assert_holds, ends, filled, is_timeout, other_device};
use crate::heap;
use crate::support::{LONG, MIB, eventually, on_device, on_device_in_child};

/// A listener at a path in a folder of its own.
fn listen() -> Result<(TempDir, PathBuf, LinkListener)> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    LinkListener::bind(&path).map(|listener| (folder, path, listener))
}

#[test]
fn a_listener_is_for_its_owner_alone_and_leaves_no_file() {
    on_device(|device| {
        let ((_folder, path, listener), stream) = (listen()?, device.stream()?);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(LinkListener::bind(&path).is_err() && is_timeout(listener.accept_timeout(&device, Duration::ZERO)));

        let (far, near) = (Link::connect(&device, &path)?, listener.accept_timeout(&device, LONG)?);
        far.hand_over(&stream, filled(&stream, 3)?)?;
        assert_holds(&stream, &near.receive::<Buffer<u32>>()?, 3)?;
        drop(listener);
        assert!(!path.exists() && Link::connect(&device, &path).is_err());
        Ok(())
    });
}

#[test]
fn a_listener_that_is_dropped_leaves_its_successors_socket_alone() {
    on_device(|device| {
        let (_folder, path, old) = listen()?;
        fs::remove_file(&path).unwrap();
        let _new = LinkListener::bind(&path)?;
        drop(old);
        Link::connect(&device, &path).map(drop)
    });
}

#[test]
fn connecting_to_a_listener_that_never_accepts_ends() {
    on_device(|device| {
        let (_folder, path, _listener) = listen()?;
        // A connection waits to be accepted even when it has been closed.
        (0..128).for_each(|_| drop(UnixStream::connect(&path).unwrap()));
        assert!(is_timeout((0..10).try_for_each(|_| Link::connect(&device, &path).map(drop))));
        Ok(())
    });
}

/// Each link that has ended leaves memory that cannot be unpinned until the device is idle.
#[test]
fn links_are_accepted_and_work_while_a_busy_stream_keeps_the_pinned_limit_full() {
    on_device(|device| {
        let (_folder, path, listener) = listen()?;
        let (other, stream, busy) = (other_device(&device)?, device.stream()?, device.stream()?);
        let stall = busy.stall(LONG)?;
        device.pinned_pool().set_limit(Some(MIB))?;
        let connect = || Ok((Link::connect(&other, &path)?, listener.accept_timeout(&device, LONG)?));
        (0..16).try_for_each(|_| connect().map(drop) as Result<()>)?;

        let (client, server) = connect()?;
        server.hand_over(&stream, filled(&stream, 1)?)?;
        let received: Buffer<u32> = client.receive()?;
        assert!(is_timeout(busy.synchronize_timeout(Duration::ZERO)), "they waited for the stall to run out");
        stall.release();
        assert_holds(&other.stream()?, &received, 1)
    });
}

/// A server lends its weights to each client that connects.
#[test]
fn a_buffer_that_is_lent_over_link_after_link_leaks_nothing() {
    on_device_in_child(|device| {
        let (stream, entries) = (device.stream()?, |folder| fs::read_dir(folder).unwrap().count());
        let mut weights = Some(filled(&stream, 1)?);
        let mut serve = |clients| {
            (0..clients).try_for_each(|_| {
                let [server, client] = ends(&device)?;
                let loan = server.link.lend(&stream, weights.take().unwrap())?;
                drop(client.link.receive::<SharedSlice<u32>>()?);
                loan.wait().and_then(|()| Ok(loan.reclaim()?)).map(|buffer| weights = Some(buffer))
            })?;
            device.synchronize()
        };
        serve(100)?;
        let (bytes, descriptors, threads) = (heap::bytes(), entries("/proc/self/fd"), entries("/proc/self/task"));
        serve(500)?;
        eventually(|| entries("/proc/self/fd") <= descriptors && entries("/proc/self/task") <= threads);
        eventually(|| heap::bytes() < bytes + 500 * 32);
        Ok(())
    });
}
