//! A link's socket, and the process at its other end.
//!
//! A socket's end is no proof that a process has ended, nor the reverse: a forked child keeps the socket open, and any holder of
//! a copy can shut it. So each end sends the other a pidfd of its own process, and where there are none its robust mutex
//! serves. The socket's credentials would not do, since they are of whoever made the socket.

use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, io};

use bytemuck::Pod;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};

use super::robust_mutex::Owner;
use super::shared_memory::Header;
use super::socket;
use crate::sync::Words;

pub struct Connection {
    pub socket: UnixStream,
    /// It is set by the peer's `Hello`.
    pub peer: OnceLock<PeerProcess>,
}

/// The three ways to see what has become of the peer.
pub struct PeerProcess {
    /// It is only a hint, since it may be of another namespace.
    pub pid: u32,
    /// Unless its system has none, or either end had no descriptor to spare.
    pub pidfd: Option<OwnedFd>,
    /// Its shared memory, which has its robust mutex.
    pub words: Arc<Words>,
}

#[derive(Clone, Copy, Default)]
pub struct Events {
    pub is_hung_up: bool,
    /// By a pidfd, this also means that it has closed its files, the driver's among them.
    pub has_peer_exited: bool,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, peer: OnceLock::new() }
    }

    /// Whether the peer seems to have been stopped, by a signal or a debugger.
    pub fn is_peer_stopped(&self) -> bool {
        matches!(self.peer.get().and_then(|peer| state_of(peer.pid)), Some(b'T' | b't'))
    }

    /// What the peer's robust mutex shows.
    pub fn mutex_owner(&self) -> Owner {
        self.peer.get().map_or(Owner::Unknown, |peer| Header::of(&peer.words).mutex.owner())
    }

    /// Whether anything but the socket would show the peer's exit.
    pub fn can_see_peer_exit(&self) -> bool {
        self.pidfd().is_some() || self.mutex_owner() != Owner::Unknown
    }

    /// What has happened so far.
    pub fn events(&self) -> Events {
        self.poll(Some(PollFlags::empty()), Duration::ZERO)
    }

    /// Waits for the peer's pidfd, and unless `on_socket` is `None`, for those events or a hang-up.
    pub fn poll(&self, on_socket: Option<PollFlags>, timeout: Duration) -> Events {
        let (socket, pidfd) =
            (PollFd::new(&self.socket, on_socket.unwrap_or(PollFlags::empty()) | PollFlags::RDHUP), self.pidfd());
        let mut both = [socket.clone(), pidfd.map_or(socket, |pidfd| PollFd::new(pidfd, PollFlags::IN))];
        socket::poll(&mut both[usize::from(on_socket.is_none())..1 + usize::from(pidfd.is_some())], timeout);
        Events {
            is_hung_up: both[0].revents().intersects(PollFlags::HUP | PollFlags::RDHUP),
            has_peer_exited: pidfd.map_or_else(|| self.mutex_owner() == Owner::Dead, |_| !both[1].revents().is_empty()),
        }
    }

    fn pidfd(&self) -> Option<&OwnedFd> {
        self.peer.get()?.pidfd.as_ref()
    }
}

/// A pidfd of this process. Linux has had them since 5.3, and a sandbox may refuse them.
pub fn own_pidfd() -> Option<OwnedFd> {
    pidfd_open(getpid(), PidfdFlags::empty()).ok()
}

/// Who called `listen`, for a listening socket or one that has connected to it. For an accepted socket, who connected.
pub fn credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let [pid, uid, gid] = option::<[u32; 3]>(socket, libc::SO_PEERCRED)?;
    Ok(libc::ucred { pid: pid.cast_signed(), uid, gid })
}

/// Whether the process in the socket's [`credentials`] is known to have exited.
pub fn has_listener_exited(socket: impl AsFd) -> bool {
    let has_exited = |pidfd: OwnedFd| socket::poll_one(pidfd.as_fd(), PollFlags::IN, Duration::ZERO);
    if let Ok(pidfd) = option(&socket, libc::SO_PEERPIDFD) {
        // SAFETY: the call has opened it for us.
        return has_exited(unsafe { OwnedFd::from_raw_fd(pidfd) });
    }
    // Before Linux 6.5 there is only the number, which is zero for a process that this one cannot see.
    let Some(pid) = credentials(&socket).ok().and_then(|it| Pid::from_raw(it.pid)) else { return false };
    let is_dead = |_| test_kill_process(pid) == Err(Errno::SRCH) || state_of(pid) == Some(b'Z');
    pidfd_open(pid, PidfdFlags::empty()).map_or_else(is_dead, has_exited)
}

/// The letter that `ps` shows.
fn state_of(pid: impl Display) -> Option<u8> {
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // It follows the name, which is in brackets and may hold anything.
    status.rsplit(|&byte| byte == b')').next()?.get(1).copied()
}

fn option<T: Pod>(socket: impl AsFd, name: libc::c_int) -> io::Result<T> {
    let (mut value, mut len) = (T::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the pointers are to locals, `len` is the value's size, and any bytes are a valid `T`.
    match unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len)
    } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}
