//! Asking another process for its pages, and mapping them.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;

use super::handle::{PagesHandle, ServerName, check_same_user, whole_pages};
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::link::transport::connection::has_listener_exited;
use crate::link::transport::message::{SocketMessage, bad};
use crate::link::transport::socket::{self, Arrival};
use crate::primitives::{Mutex, sleep};
use crate::stream::{Device, Stream};
use crate::timeline::{Context, Points};

/// A receiver waits for a page in rounds of this length. It counts them and not the time, during which it may itself have
/// been stopped.
const ROUND: Duration = Duration::from_millis(20);
const MOST_ROUNDS: u32 = 1500;

const GONE: Error = Error::PeerGone { reason: "the sender of a tensor must keep running until it has been received" };

/// The pages that are still to come from a server.
struct Request {
    server: ServerName,
    pages: Extent,
    socket: UnixStream,
}

impl Request {
    fn send(server: ServerName, pages: Extent) -> Result<Self> {
        let refusal = |_| match server.is_in_another_namespace() {
            true => Error::unavailable(
                "the tensor's memory",
                "its sender is in another network namespace, which an abstract socket does not cross; \
                 run both processes in one, as with `docker run --network container:NAME`",
            ),
            false => GONE,
        };
        let socket = socket::connect(&server.address(), refusal)?;
        check_same_user(&socket)?;
        match socket::send(&socket, SocketMessage::WantPages { start: pages.start.get(), bytes: pages.bytes }, &[]) {
            // If the server has hung up, `next_page` finds that.
            Ok(()) | Err(Error::PeerGone { .. }) => Ok(Self { server, pages, socket }),
            Err(error) => Err(error),
        }
    }

    /// Its descriptor and its size.
    fn next_page(&mut self) -> Result<(OwnedFd, usize)> {
        let mut awaited = "the process that sent the tensor";
        for round in 0..MOST_ROUNDS {
            match socket::receive(&self.socket)? {
                Arrival::Message(SocketMessage::Page { bytes }, mut exported) => {
                    let left = self.pages.bytes.checked_sub(whole_pages(self.pages.start.get(), bytes)?.bytes);
                    self.pages = self.pages.top(left.ok_or_else(|| bad("its page is larger than was asked for"))?);
                    return Ok((exported.swap_remove(0), bytes));
                }
                Arrival::Message(..) => {
                    let reason = "its sender has freed it, or has too many files open";
                    return Err(Error::unavailable("the tensor's memory", reason));
                }
                // A child that the sender forked may be keeping its sockets open.
                Arrival::Nothing if round > 0 && has_listener_exited(&self.socket) => return Err(GONE),
                Arrival::Nothing => _ = socket::poll_one(self.socket.as_fd(), PollFlags::IN, ROUND),
                Arrival::OutOfDescriptors => {
                    awaited = socket::FREE_DESCRIPTOR;
                    sleep(ROUND);
                }
                Arrival::End => {
                    awaited =
                        "the process that sent the tensor, which hangs up; it may have another version of tidegate";
                    sleep(ROUND);
                    *self = Self::send(self.server, self.pages)?;
                }
            }
        }
        Err(Error::Timeout { awaited, timeout: ROUND * MOST_ROUNDS })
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
    pub fn open(device: &Device, PagesHandle { server, pages }: PagesHandle) -> Result<Self> {
        let (mut request, context) = (Request::send(server, pages)?, device.context().clone());
        let start = context.driver().reserve_addresses(pages.bytes)?.ok_or_else(|| Error::no_addresses(pages.bytes))?;
        let mut imported = Self { context, range: Extent { start, ..pages }, mapped_bytes: 0, work: Mutex::default() };
        while imported.mapped_bytes < pages.bytes {
            let (exported, bytes) = request.next_page()?;
            let page = Extent { start: start.byte_add(imported.mapped_bytes), bytes };
            // SAFETY: the addresses have just been reserved.
            imported.context.with_room(|| unsafe { imported.context.driver().import_page(exported.as_fd(), page) })?;
            imported.mapped_bytes += bytes;
        }
        Ok(imported)
    }

    /// Keeps them mapped, after a drop, until the work on `stream` so far has finished.
    pub fn withhold(&self, stream: &Stream) {
        self.work.lock().insert(stream.queue().tail());
    }

    /// Where they are in this process.
    pub fn extent(&self) -> Extent {
        self.range
    }
}

impl Drop for ImportedPages {
    fn drop(&mut self) {
        let (driver, range, mut mapped_bytes) = (self.context.driver().clone(), self.range, self.mapped_bytes);
        // SAFETY: the range is ours, and the reclaimer has waited for the work on it.
        self.context.reclaimer().after(std::mem::take(self.work.get_mut()), move || unsafe {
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
