//! Frames and descriptors over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use super::message::{Frame, Message, bad};
use crate::error::{Error, Result};

/// How long a receive blocks, and so how soon a fault or a broken wire is seen.
const RECEIVE_TIMEOUT: Duration = Duration::from_millis(100);

/// A peer always reads, so one that leaves no room for this long has been stopped.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// A frame is sent in one piece, so the rest of one is not waited for long.
const REST_TIMEOUT: Duration = Duration::from_millis(500);

pub enum Arrival {
    Message(Message, Option<OwnedFd>),
    Nothing,
    End,
}

pub fn failure(error: impl Into<io::Error>) -> Error {
    Error::unavailable("the link's socket", error.into().to_string())
}

pub fn prepare(socket: &UnixStream) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(RECEIVE_TIMEOUT))?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))
}

pub fn send(socket: &UnixStream, message: Message, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
    let (frame, mut space) = (message.encode(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let bytes = [IoSlice::new(bytemuck::bytes_of(&frame))];
    match retry_on_intr(|| sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL)) {
        Ok(sent) if sent == size_of::<Frame>() => Ok(()),
        Ok(_) | Err(Errno::AGAIN) => Err(Error::PeerGone { reason: "it has stopped reading" }),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(Error::PeerGone { reason: "its socket is closed" }),
        Err(error) => Err(failure(error)),
    }
}

pub fn receive(socket: &UnixStream) -> Result<Arrival> {
    let (mut frame, mut filled, mut descriptor, mut latest) = (Frame::zeroed(), 0, None, Instant::now());
    while filled < size_of::<Frame>() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, rest) =
            (RecvAncillaryBuffer::new(&mut space), &mut bytemuck::bytes_of_mut(&mut frame)[filled..]);
        match recvmsg(socket, &mut [IoSliceMut::new(rest)], &mut control, RecvFlags::CMSG_CLOEXEC).map(|it| it.bytes) {
            Ok(0) | Err(Errno::CONNRESET) if filled == 0 => return Ok(Arrival::End),
            Err(Errno::AGAIN | Errno::INTR) if filled == 0 => return Ok(Arrival::Nothing),
            Err(Errno::AGAIN | Errno::INTR) if latest.elapsed() < REST_TIMEOUT => {}
            Ok(0) | Err(Errno::CONNRESET | Errno::AGAIN | Errno::INTR) => {
                return Err(bad(format!("it is cut short, at {filled} of {} bytes", size_of::<Frame>())));
            }
            Ok(bytes) => (filled, latest) = (filled + bytes, Instant::now()),
            Err(error) => return Err(failure(error)),
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
            descriptor = descriptors.next();
        }
        if filled >= Frame::HEADER_BYTES {
            frame.check_header()?;
        }
    }
    let message = Message::decode(frame)?;
    if message.has_descriptor() && descriptor.is_none() {
        return Err(bad("its descriptor is missing; this process may have too many files open"));
    }
    Ok(Arrival::Message(message, descriptor))
}
