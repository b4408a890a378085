//! Frames and descriptors over a Unix socket. Only `poll` and `connect` wait, and both with a bound.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recv, recvmsg, sendmsg, socket_with,
};

use super::message::{FRAME_BYTES, SocketMessage, bad, decode, encode};
use crate::error::{Error, Result};
use crate::primitives::sleep;
use crate::wait::{Deadline, poll_until};

/// How long a call that has no timeout of its own waits for something that a running process does at once.
pub const SHORT_WAIT: Duration = Duration::from_secs(1);

/// Room for the most descriptors that a message has, and for the credentials that a user's socket may be set to pass.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2), ScmCredentials(1));

/// A descriptor counts as missing only after this many looks, since another thread may have made room just after each.
const MOST_PEEKS: usize = 100;

pub const CLOSED: Error = Error::PeerGone { reason: "its socket is closed" };

/// What a send waits for when the other process is behind.
pub const PEER_TO_READ: &str = "the other process to read what has been sent; it may be stopped, or out of descriptors";

pub const FREE_DESCRIPTOR: &str = "a free descriptor; this process has as many open as `ulimit -n` allows";

pub enum Arrival {
    Message(SocketMessage, Vec<OwnedFd>),
    /// A message is next whose descriptor this process has no room for. It stays next.
    OutOfDescriptors,
    Nothing,
    End,
}

pub fn failure(error: impl Into<io::Error>) -> Error {
    Error::unavailable("the link's socket", error.into().to_string())
}

/// The error of an attempt that has changed nothing, and may succeed later.
pub fn not_yet(awaited: &'static str) -> Error {
    Error::Timeout { awaited, timeout: Duration::ZERO }
}

/// Sends all of a message, or fails having sent none.
pub fn send(socket: &UnixStream, message: SocketMessage, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let (frame, mut space) = (encode(message), [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    // Linux splits only what is more than half of a socket's buffer, so a frame is never sent in part.
    let (bytes, flags) = ([IoSlice::new(&frame)], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    match retry_on_intr(|| sendmsg(socket, &bytes, &mut control, flags)) {
        Ok(_) => Ok(()),
        Err(Errno::AGAIN) => Err(not_yet(PEER_TO_READ)),
        Err(Errno::TOOMANYREFS) => Err(not_yet("this user's descriptors in flight to fall below `ulimit -n`")),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(CLOSED),
        Err(error) => Err(failure(error)),
    }
}

/// A read closes the descriptors that it has no room for. So this peeks, which gives copies, and only then takes the frame.
pub fn receive(socket: &UnixStream) -> Result<Arrival> {
    for _ in 0..MOST_PEEKS {
        let Some(arrival) = peek(socket)? else { continue };
        if let Arrival::Message(..) = arrival {
            retry_on_intr(|| recv(socket, &mut [0; FRAME_BYTES], RecvFlags::DONTWAIT)).map_err(failure)?;
        }
        return Ok(arrival);
    }
    Err(bad("its descriptor is missing"))
}

/// None for a message that came without its descriptor, although there is room for one now.
fn peek(socket: &UnixStream) -> Result<Option<Arrival>> {
    let (mut frame, mut space) = ([0; FRAME_BYTES], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let read = || recvmsg(socket, &mut [IoSliceMut::new(&mut frame)], &mut control, flags);
    let peeked = match retry_on_intr(read) {
        Ok(peeked) if peeked.bytes > 0 => peeked,
        Ok(_) | Err(Errno::CONNRESET) => return Ok(Some(Arrival::End)),
        Err(Errno::AGAIN) => return Ok(Some(Arrival::Nothing)),
        Err(error) => return Err(failure(error)),
    };
    let (message, mut descriptors) = (decode::<SocketMessage>(&frame[..peeked.bytes])?, Vec::new());
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(copies) = item {
            descriptors.extend(copies);
        }
    }
    // A peek at a frame that has no descriptors can bring those of a later one.
    descriptors.retain(|_| message.has_descriptor());
    // Only the first is needed. A `Hello`'s second is a pidfd, for which the robust mutex can stand in.
    if !message.has_descriptor() || !descriptors.is_empty() {
        return Ok(Some(Arrival::Message(message, descriptors)));
    }
    // gVisor leaves out what it has no room for without saying so.
    let is_short = peeked.flags.contains(ReturnFlags::CTRUNC) || socket.try_clone().is_err();
    Ok(is_short.then_some(Arrival::OutOfDescriptors))
}

/// Waits until one of `watched` has an event, or for `timeout`. A signal may end it early.
pub fn poll(watched: &mut [PollFd<'_>], timeout: Duration) {
    let limit = Timespec::try_from(timeout).expect("timeouts here are short");
    // After any other error, a caller that asked again at once would spin.
    if !matches!(rustix::event::poll(watched, Some(&limit)), Ok(_) | Err(Errno::INTR)) {
        sleep(timeout);
    }
}

/// As `poll`, for one descriptor. Returns whether it has any of `events`, or has been hung up.
pub fn poll_one(descriptor: BorrowedFd<'_>, events: PollFlags, timeout: Duration) -> bool {
    let mut watched = [PollFd::from_borrowed_fd(descriptor, events)];
    poll(&mut watched, timeout);
    !watched[0].revents().is_empty()
}

/// A socket that never blocks, and is not yet bound or connected.
pub fn create() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// If the listener has too many connections waiting, this waits for `SHORT_WAIT`. `refusal` describes any other failure.
pub fn connect(address: &SocketAddrUnix, refusal: impl Fn(io::Error) -> Error) -> Result<UnixStream> {
    let socket = create().map_err(failure)?;
    poll_until(Deadline::after(SHORT_WAIT), "the listener to accept the connections that are ahead", || {
        match rustix::net::connect(&socket, address) {
            Err(Errno::AGAIN) => Ok(false),
            outcome => outcome.map(|()| true).map_err(|error| refusal(error.into())),
        }
    })?;
    Ok(socket.into())
}
