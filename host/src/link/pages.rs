//! Sharing cached memory after the fact, by a string of bytes, as PyTorch does.
//!
//! A descriptor does not fit in a string, so the string names a socket that gives them out. The sender keeps the memory
//! allocated for as long as any receiver has it, by means of its own.

use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use super::message::{Message, bad};
use super::socket::{self, Arrival};
use crate::allocator::ShareableId;
use crate::context::Context;
use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::{Mutex, spawn};
use crate::stream::{Device, QueuedWork};
use crate::timeline::Points;
use crate::wait::Deadline;

/// PyTorch's own allocator takes the first byte for a version, and refuses this one as too new.
const MAGIC: [u8; 8] = *b"tidegat1";

/// How long either end waits for the other's next message.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a server pauses when it cannot accept, as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// Some pages of a process, and how to ask it for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    server: ServerName,
    /// Where they are in that process.
    pub pages: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ServerName(u64);

impl ServerName {
    /// It is in the abstract namespace, so it leaves no file behind.
    fn address(self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tidegate-pages-{:016x}", self.0))
    }
}

impl Ticket {
    /// What `decode` reads.
    pub fn encode(self) -> Vec<u8> {
        let words = [self.server.0, self.pages.start.get(), self.pages.bytes as u64].map(u64::to_le_bytes);
        [&MAGIC, words.as_flattened()].concat()
    }

    /// Fails for another allocator's handle.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let ([MAGIC, server, start, bytes], []) = bytes.as_chunks() else {
            return Err(Error::invalid(
                "the tensor was sent by a process that does not use tidegate; install it in both",
            ));
        };
        let [server, start, bytes] = [server, start, bytes].map(|word| u64::from_le_bytes(*word));
        let pages = checked(Extent { start: DeviceAddress::new(start), bytes: bytes as usize })?;
        Ok(Self { server: ServerName(server), pages })
    }
}

fn checked(pages: Extent) -> Result<Extent> {
    let is_whole = |number: u64| number > 0 && number.is_multiple_of(GRANULE as u64);
    let (start, bytes) = (pages.start.get(), pages.bytes as u64);
    let is_valid = is_whole(start) && is_whole(bytes) && start.checked_add(bytes).is_some();
    is_valid.then_some(pages).ok_or_else(|| bad("it does not name whole pages"))
}

fn each_page(pages: Extent) -> impl Iterator<Item = DeviceAddress> {
    (0..pages.bytes).step_by(GRANULE).map(move |offset| pages.start.byte_add(offset))
}

/// Gives a device's pages to the same user's processes, until this process ends.
#[derive(Debug)]
pub struct PageServer(ServerName);

impl PageServer {
    /// It serves the pages that were mapped since the driver was told to share them.
    pub fn start(device: &Device) -> Result<Self> {
        if !device.info().shareable_memory {
            return Err(Error::unavailable("sharing a tensor", "the device cannot export memory as a file descriptor"));
        }
        let (name, context) = (ServerName(fastrand::u64(..) ^ u64::from(std::process::id())), device.context().clone());
        let listener = name.address().and_then(|address| UnixListener::bind_addr(&address)).map_err(socket::failure)?;
        let listen = move || {
            for connection in listener.incoming() {
                let context = context.clone();
                // A receiver that is not served sees its socket close.
                if !connection.is_ok_and(|socket| spawn("tidegate-pages", move || _ = serve(&context, &socket))) {
                    thread::sleep(PAUSE);
                }
            }
        };
        let no_thread = || Error::unavailable("a thread for sharing tensors", "the process can have no more");
        spawn("tidegate-pages", listen).then_some(Self(name)).ok_or_else(no_thread)
    }

    /// For the pages that `memory` touches.
    pub fn ticket(&self, memory: Extent) -> Ticket {
        Ticket { server: self.0, pages: memory.granules_touched() }
    }
}

fn serve(context: &Context, socket: &UnixStream) -> Result<()> {
    greet(socket)?;
    let Arrival::Message(Message::WantPages(pages), _) = next(socket)? else { return Ok(()) };
    for page in each_page(checked(pages)?) {
        let exported =
            context.driver().export_page(page).inspect_err(|_| _ = socket::send(socket, Message::Farewell, None))?;
        socket::send(
            socket,
            Message::Allocation { id: ShareableId(page.get()), bytes: GRANULE },
            Some(exported.as_fd()),
        )?;
    }
    Ok(())
}

/// An abstract socket has no permissions of its own.
fn greet(socket: &UnixStream) -> Result<()> {
    if rustix::net::sockopt::socket_peercred(socket).map_err(socket::failure)?.uid != rustix::process::geteuid() {
        return Err(Error::invalid("tensors are shared only between the processes of one user"));
    }
    socket::prepare(socket).map_err(socket::failure)
}

fn next(socket: &UnixStream) -> Result<Arrival> {
    let deadline = Deadline::after(PATIENCE);
    loop {
        match socket::receive(socket)? {
            Arrival::Nothing => _ = deadline.remaining("the process that sent the tensor")?,
            arrival => return Ok(arrival),
        }
    }
}

/// Another process's pages, mapped in this one.
pub struct ImportedPages {
    context: Arc<Context>,
    range: Extent,
    mapped_bytes: usize,
    work: Mutex<Points>,
}

impl ImportedPages {
    /// Blocks while the sender exports each page. It must still be running.
    pub fn open(device: &Device, Ticket { server, pages }: Ticket) -> Result<Self> {
        let gone = Error::PeerGone { reason: "the sender of a tensor must keep running until it has been received" };
        let socket =
            server.address().and_then(|address| UnixStream::connect_addr(&address)).map_err(|_| gone.clone())?;
        greet(&socket)?;
        socket::send(&socket, Message::WantPages(pages), None)?;

        let context = device.context().clone();
        let start = context.driver().reserve_addresses(pages.bytes)?.ok_or_else(|| Error::no_addresses(pages.bytes))?;
        let mut imported = Self { context, range: Extent { start, ..pages }, mapped_bytes: 0, work: Mutex::default() };
        for page in each_page(imported.range) {
            let exported = match next(&socket)? {
                Arrival::Message(Message::Allocation { .. }, Some(exported)) => exported,
                Arrival::Message(..) => {
                    let reason = "its sender has freed it, or has too many files open";
                    return Err(Error::unavailable("the tensor's memory", reason));
                }
                Arrival::Nothing | Arrival::End => return Err(gone),
            };
            // SAFETY: the address has just been reserved.
            imported.context.with_room(|| unsafe { imported.context.driver().import_page(exported.as_fd(), page) })?;
            imported.mapped_bytes += GRANULE;
        }
        Ok(imported)
    }

    /// Keeps them mapped, after a drop, until `work` has finished.
    pub fn withhold(&self, work: &QueuedWork) {
        self.work.lock().merge(&work.0);
    }

    /// Where they are in this process.
    pub fn extent(&self) -> Extent {
        self.range
    }
}

impl Drop for ImportedPages {
    fn drop(&mut self) {
        if !self.context.process().is_current() {
            return;
        }
        let (driver, range, mut mapped_bytes) = (self.context.driver().clone(), self.range, self.mapped_bytes);
        // SAFETY: the range is ours, and the janitor has waited for the work on it.
        self.context.janitor().after(std::mem::take(self.work.get_mut()), move || unsafe {
            if mapped_bytes > 0 {
                driver.unmap(Extent { bytes: mapped_bytes, ..range })?;
                mapped_bytes = 0;
            }
            driver.release_addresses(range)
        });
    }
}

impl std::fmt::Debug for ImportedPages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ImportedPages").field(&self.range).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(start: u64, bytes: usize) -> Ticket {
        Ticket { server: ServerName(7), pages: Extent { start: DeviceAddress::new(start), bytes } }
    }

    #[test]
    fn a_ticket_is_read_back_only_if_it_is_whole_and_names_whole_pages() {
        let good = ticket(1 << 40, 3 * GRANULE);
        assert_eq!(Ticket::decode(&good.encode()).unwrap(), good);
        for length in 0..good.encode().len() {
            assert!(
                Ticket::decode(&good.encode()[..length]).unwrap_err().to_string().contains("does not use tidegate")
            );
        }
        for (start, bytes) in [(1 << 40, 0), (1 << 40, 512), (512, GRANULE), (1 << 63, 1 << 63)] {
            assert!(matches!(Ticket::decode(&ticket(start, bytes).encode()), Err(Error::BadMessage { .. })));
        }
    }
}
