//! The threads that give out a process's pages.
//!
//! Each page is a descriptor, and a user may have only so many in flight. So each receiver has a few, and only so many
//! receivers are served at once that together they have half of the limit.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{bind, listen};

use super::handle::{PagesHandle, ServerName, check_same_user, whole_pages};
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::link::transport::descriptors;
use crate::link::transport::message::SocketMessage;
use crate::link::transport::socket::{self, Arrival, SHORT_WAIT};
use crate::primitives::{sleep, spawn};
use crate::stream::Device;
use crate::timeline::Context;
use crate::wait::{Deadline, poll_until};

/// The most pages in flight to one receiver.
const WINDOW: usize = 16;

/// What a frame takes of a socket's buffer, at least, with the kernel's own bookkeeping.
const BUFFER_PER_FRAME: usize = 768;

/// How long the server pauses when it cannot accept, as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(10);

/// Gives a device's pages to the same user's processes, until this process ends.
#[derive(Debug)]
pub struct PageServer {
    name: ServerName,
    device: Device,
}

impl PageServer {
    /// It serves the pages that were mapped since the driver was told to share them.
    pub fn start(device: &Device) -> Result<Self> {
        if !device.info().shareable_memory {
            return Err(Error::unavailable("sharing a tensor", "the device cannot export memory as a file descriptor"));
        }
        let (name, context) = (ServerName::new(), device.context().clone());
        let listener = listen_at(name).map_err(socket::failure)?;
        let no_thread = || Error::unavailable("a thread for sharing tensors", "the process can have no more");
        let server = Self { name, device: device.clone() };
        spawn("tidegate-pages", move || accept(&context, &listener)).then_some(server).ok_or_else(no_thread)
    }

    /// For the pages that `memory` touches.
    pub fn handle(&self, memory: Extent) -> PagesHandle {
        let page_of = |byte: Extent| self.device.context().driver().page_around(byte.start).unwrap_or(byte);
        let (first, last) = (page_of(Extent { bytes: 1, ..memory }), page_of(memory.top(1)));
        PagesHandle { server: self.name, pages: Extent::between(first.start, last.end()).granules_touched() }
    }
}

fn listen_at(name: ServerName) -> io::Result<UnixListener> {
    let listener = UnixListener::from(socket::create()?);
    bind(&listener, &name.address())?;
    listen(&listener, libc::SOMAXCONN)?;
    listener.set_nonblocking(false).map(|()| listener)
}

fn accept(context: &Arc<Context>, listener: &UnixListener) {
    // Each receiver's thread has a clone.
    let shared = Arc::new(context.clone());
    let has_room = || Ok(Arc::strong_count(&shared) as u64 <= (descriptors::limit() / 2 / WINDOW as u64).max(1));
    while poll_until(Deadline::Never, "a receiver to be served", has_room).is_ok() {
        let context = shared.clone();
        let start = |(socket, _)| spawn("tidegate-pages", move || _ = serve(&context, &socket));
        if !listener.accept().is_ok_and(start) {
            sleep(PAUSE);
        }
    }
}

fn serve(context: &Context, socket: &UnixStream) -> Result<()> {
    check_same_user(socket)?;
    // Linux doubles what it is given.
    set_socket_send_buffer_size(socket, WINDOW * BUFFER_PER_FRAME / 2).map_err(socket::failure)?;
    socket::poll_one(socket.as_fd(), PollFlags::IN, SHORT_WAIT);
    // The answer to a request of another version tells its sender which version this is.
    let request = socket::receive(socket).inspect_err(|_| _ = send(socket, SocketMessage::NoPage, &[]))?;
    let Arrival::Message(SocketMessage::WantPages { start, bytes }, _) = request else { return Ok(()) };
    let mut left = whole_pages(start, bytes)?;
    while left.bytes > 0 {
        let is_next = |page: &Extent| page.start == left.start && page.bytes <= left.bytes;
        let export = || descriptors::open_with_retries(socket, || context.driver().export_page(left.start)).ok();
        let page = context.driver().page_around(left.start).filter(is_next);
        let Some((Extent { bytes, .. }, exported)) = page.and_then(|page| Some((page, export()?))) else {
            return send(socket, SocketMessage::NoPage, &[]);
        };
        send(socket, SocketMessage::Page { bytes }, &[exported.as_fd()])?;
        left = left.top(left.bytes - bytes);
    }
    // Until the last pages have been taken they are in flight, so their receiver counts until it hangs up.
    socket::poll_one(socket.as_fd(), PollFlags::IN, SHORT_WAIT);
    Ok(())
}

fn send(socket: &UnixStream, message: SocketMessage, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let attempt = || match socket::send(socket, message, descriptors) {
        Err(Error::Timeout { .. }) => Ok(false),
        outcome => outcome.map(|()| true),
    };
    poll_until(Deadline::after(SHORT_WAIT), socket::PEER_TO_READ, || {
        Ok(attempt()? || socket::poll_one(socket.as_fd(), PollFlags::OUT, SHORT_WAIT) && attempt()?)
    })
}
