//! `Link`, which joins a sending side to a receiving side.

use std::fmt;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::loan::Loan;
use super::parcel::Parcel;
use super::receive::inbox::Inbox;
use super::receive::reader::Reader;
use super::send::outbox::Outbox;
use super::send::{buffer, progress};
use super::transport::message::LogMessage;
use super::transport::shared_memory::SharedMemory;
use crate::buffer::Buffer;
use crate::driver::ProcessLocal;
use crate::error::{Refused, Result};
use crate::stream::{Device, Stream};
use crate::sync::ProgressRecorder;
use crate::wait::{Wait, block};

/// One end of a connection between two processes that trust each other. Either can send buffers of
/// [`Source::Shareable`](crate::Source::Shareable), with no copy, and the progress of a pass.
///
/// What a call has accepted arrives, however slow the other process is, and even if this one then ends. An exit waits for the
/// work on what was sent, for as long as another buffer or layer finishes every minute, or every 2 s if a
/// [`Stall`](crate::Stall) is held. If the other process dies, each wait for it fails with
/// [`PeerGone`](crate::Error::PeerGone), and what it had sent stays.
///
/// A call that sends waits for room once a few hundred allocations or 65,536 messages are unread. It fails with
/// [`Timeout`](crate::Error::Timeout), and can be tried again, after 1 s if the other process is stopped or out of descriptors,
/// and after 10 s if it reads nothing for any other reason. Later calls then fail at once, until that process goes on.
///
/// Memory crosses as a file descriptor, and a link works within any `ulimit -n`. It has at most a third of the sender's limit in
/// flight, and less if other links have some too. The simulated device needs a descriptor for each shareable buffer.
///
/// ```
/// use std::os::unix::net::UnixStream;
/// use tidegate::{AllocOptions, Device, Link, SharedSlice, Source};
///
/// let (near, far) = UnixStream::pair().unwrap();
/// let stream = Device::simulated()?.stream()?;
/// let link = Link::new(stream.device(), near)?;
/// let mut layer = stream.alloc_with::<u32>(4, AllocOptions::new().source(Source::Shareable))?;
/// stream.fill(&mut layer, 7)?;
/// let loan = link.lend(&stream, layer)?;
///
/// // In the other process:
/// let consumer = Device::simulated()?.stream()?;
/// let lent: SharedSlice<u32> = Link::new(consumer.device(), far)?.receive()?; // waits for the fill
/// assert_eq!(consumer.download(&lent)?, [7; 4]);
/// drop(lent);
///
/// loan.wait()?;
/// stream.fill(&mut loan.reclaim()?, 8)?;
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Link {
    outbox: ProcessLocal<Arc<Outbox>>,
    inbox: ProcessLocal<Arc<Inbox>>,
}

impl Link {
    /// A link over a connected socket, for memory on `device`. It never waits, for the other process or for the GPU.
    ///
    /// It keeps two descriptors and a thread. It pins 128 KiB if the limit on pinned memory has room, and otherwise the other
    /// process's waits wake a little later.
    pub fn new(device: &Device, socket: UnixStream) -> Result<Self> {
        Self::start(device, socket, SharedMemory::create()?, false)
    }

    pub(super) fn start(
        device: &Device,
        socket: UnixStream,
        memory: (SharedMemory, File),
        is_client: bool,
    ) -> Result<Self> {
        device.enter()?;
        let link =
            Self { outbox: ProcessLocal::new(Outbox::open(device, socket, memory)?), inbox: ProcessLocal::default() };
        Reader::start(&link.outbox, &link.inbox, is_client)?;
        link.outbox.catch_up();
        Ok(link)
    }

    /// Lets the other process read `buffer`, which may be a part, once the writes that are queued have finished. `stream`
    /// is ordered after them. Neither the host nor any other work waits for them.
    ///
    /// Until the loan ends, a graph that writes the buffer is refused a replay. Lending a part maps its whole allocation in the
    /// other process, once: later loans from it need no driver call to map it.
    pub fn lend<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<Loan<T>, Refused<Buffer<T>>> {
        let (loan, loans) = (self.outbox.next_serial(), &self.inbox.loans);
        let lent = self.outbox.check().and_then(|()| {
            let status = loans.open(loan, buffer.ban_writing_graphs(), &self.outbox)?;
            let sent = buffer::send(&self.outbox, stream, &buffer, Some(loan));
            sent.map(|()| status).inspect_err(|_| loans.close(loan))
        });
        match lent {
            Ok(status) => Ok(Loan { buffer, status, outbox: self.outbox.clone() }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Moves `buffer`, which must be whole, to the other process. That can write it once all the work that is queued on it
    /// has finished. `stream` is ordered after that work.
    ///
    /// A buffer that this process took over while half of its descriptors were open is copied when it is sent on.
    pub fn hand_over<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<(), Refused<Buffer<T>>> {
        let checked = self.outbox.check().and_then(|()| buffer.check_sole_owner());
        let sent = checked.and_then(|()| buffer::send(&self.outbox, stream, &buffer, None));
        sent.map_err(|error| Refused::new(error, buffer))
    }

    /// Gives the other process a [`ContextProgress`](crate::ContextProgress) for this recorder's pass, with the layers so
    /// far and those to come. Recording never waits for that process, and goes on working if it goes.
    pub fn send_progress(&self, recorder: &mut ProgressRecorder) -> Result<()> {
        self.outbox.check().and_then(|()| progress::send(&self.outbox, recorder))
    }

    /// Blocks until the next [`Parcel`] of this kind has come and, if it is memory, the other process's work on it has
    /// finished. A buffer that is handed over then waits for room, as [`Stream::alloc`] does.
    ///
    /// After an error it is still next, so one that was asked for as the wrong type can be asked for again. Only a buffer whose
    /// sender died or faulted before finishing it is passed over, once it has given [`PeerGone`](crate::Error::PeerGone).
    ///
    /// A buffer on another device, or of another element size, gives [`BadMessage`](crate::Error::BadMessage). If this process
    /// has no descriptor left for one, the call fails after 2 s with a [`Timeout`](crate::Error::Timeout) that says so.
    pub fn receive<P: Parcel>(&self) -> Result<P> {
        block(self.next(Wait::FOREVER))
    }

    /// As [`receive`](Self::receive), for `timeout` at most.
    pub fn receive_timeout<P: Parcel>(&self, timeout: Duration) -> Result<P> {
        block(self.next(Wait::at_most(timeout)))
    }

    /// As [`receive`](Self::receive), as a future. If it is dropped before it ends, nothing is lost.
    pub async fn receive_async<P: Parcel>(&self) -> Result<P> {
        self.next(Wait::Awaited).await
    }

    async fn next<P: Parcel>(&self, wait: Wait) -> Result<P> {
        self.inbox.get()?[P::KIND].receive(P::ELEMENT, wait).await.map(P::from_item)
    }
}

/// Loans, passes and what has been received all go on, and what has been sent still arrives. What has come and was not
/// received is given back.
impl Drop for Link {
    fn drop(&mut self) {
        if let Ok(outbox) = self.outbox.get() {
            outbox.notify(LogMessage::LinkDropped);
            self.inbox.close();
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("device", &self.outbox.device.id()).finish_non_exhaustive()
    }
}
