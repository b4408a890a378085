//! Memory and progress between two processes.
//!
//! Each end writes to a *segment* of shared memory that the other has mapped: a *log* of its messages, and a *counter* for
//! each of its streams. A Unix socket carries only what memory cannot, which is descriptors and wakes. So whatever a call has
//! accepted is out of this process's hands, and arrives even if the process is then killed.
//!
//! A buffer or a layer is sent at once, with a promise: the value that a counter will have when the work on it has finished.
//! Only the receiver's host waits on that, so no stream ever depends on a process that might die.
//!
//! | | Files |
//! |---|---|
//! | Sending | `outbox`, `counters`, `pass`, `loan`, `exit` |
//! | Receiving | `reader` → `peer` → `inbox` → `parcel`; `import` and `incoming` for a buffer; `wait_list` for futures |
//! | Between the two | `message`, `segment`, `log`, `socket`, `connection`, `lifeline`, `descriptors` |

mod connection;
mod counters;
mod descriptors;
mod exit;
mod import;
mod inbox;
mod incoming;
mod lifeline;
mod listener;
mod loan;
mod log;
mod message;
mod outbox;
mod pages;
mod parcel;
mod pass;
mod peer;
mod reader;
mod segment;
mod socket;
mod wait_list;

use std::fmt;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use self::inbox::Inbox;
pub use self::listener::LinkListener;
pub use self::loan::Loan;
use self::message::{Elements, Message};
use self::outbox::Outbox;
pub use self::pages::{ImportedPages, PageServer, PagesHandle};
pub use self::parcel::Parcel;
use self::pass::PassSender;
use self::reader::Reader;
use self::segment::Segment;
use crate::allocator::Source;
use crate::buffer::{AllocOptions, Buffer, Region};
use crate::driver::Access;
use crate::error::{Refused, Result};
use crate::stream::{Device, Stream};
use crate::sync::ProgressRecorder;
use crate::wait::Deadline;

/// How long a call that has no timeout of its own waits for something that a running process does at once.
const PATIENCE: Duration = Duration::from_secs(1);

/// One end of a connection between two processes that trust each other. Either can send buffers of
/// [`Source::Shareable`](crate::Source::Shareable), with no copy, and the progress of a pass.
///
/// What a call has accepted arrives, however slow the other process is, and even if this one then ends. If the other has
/// stopped and a lot is waiting for it, a call that sends fails with [`Timeout`](crate::Error::Timeout), and can be tried
/// again. If it dies, each wait for it fails with [`PeerGone`](crate::Error::PeerGone), and what it had sent stays.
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
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
}

impl Link {
    /// A link over a connected socket, for memory on `device`. It never waits, for the other process or for the GPU.
    pub fn new(device: &Device, socket: UnixStream) -> Result<Self> {
        Self::start(device, socket, Segment::create()?, false)
    }

    fn start(device: &Device, socket: UnixStream, segment: (Segment, File), is_client: bool) -> Result<Self> {
        device.context().process().check()?;
        let link = Self { outbox: Outbox::open(device, socket, segment)?, inbox: Arc::default() };
        Reader::start(&link.outbox, &link.inbox, is_client)?;
        link.outbox.catch_up();
        Ok(link)
    }

    /// Lets the other process read `buffer`, which may be a part, once the writes that are queued have finished. `stream`
    /// is ordered after them. Neither the host nor any other work waits for them.
    ///
    /// Until the loan ends, a graph that writes the buffer is refused a replay.
    pub fn lend<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<Loan<T>, Refused<Buffer<T>>> {
        let (loan, loans) = (self.outbox.next_serial(), &self.inbox.loans);
        let lent = self.outbox.check().and_then(|()| {
            let status = loans.open(loan, buffer.embargo_writers(), &self.outbox)?;
            let sent = self.send(stream, &buffer, Access::Read, |elements| Message::Lend(loan, elements));
            sent.map(|()| status).inspect_err(|_| loans.close(loan))
        });
        match lent {
            Ok(status) => Ok(Loan { buffer, status, outbox: self.outbox.clone() }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Moves `buffer`, which must be whole, to the other process. That can write it once all the work that is queued on it
    /// has finished. `stream` is ordered after that work.
    pub fn hand_over<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<(), Refused<Buffer<T>>> {
        let checked = self.outbox.check().and_then(|()| buffer.check_sole_owner());
        let sent = checked.and_then(|()| self.send(stream, &buffer, Access::Write, Message::HandOver));
        sent.map_err(|error| Refused::new(error, buffer))
    }

    /// Gives the other process a [`ContextProgress`](crate::ContextProgress) for this recorder's pass, with the layers so
    /// far and those to come. Recording never waits for that process, and goes on working if it goes.
    pub fn send_progress(&self, recorder: &mut ProgressRecorder) -> Result<()> {
        self.outbox.check()?;
        let ((device, layers), pass) = (recorder.shape(), self.outbox.next_serial());
        self.outbox.device.context().check_same(device.id())?;
        self.outbox.offer(Message::Pass { pass, layers })?;
        recorder.add_listener(Box::new(PassSender { outbox: self.outbox.clone(), pass, layers_left: layers }));
        Ok(())
    }

    /// Blocks until the next [`Parcel`] of this kind has come and, if it is memory, the other process's work on it has
    /// finished. A buffer that is handed over then waits for room, as [`Stream::alloc`] does.
    ///
    /// After an error it is still next, so one that was asked for as the wrong type can be asked for again. Only a buffer whose
    /// sender died or faulted before finishing it is passed over, once it has given [`PeerGone`](crate::Error::PeerGone).
    pub fn receive<P: Parcel>(&self) -> Result<P> {
        P::receive_from(self.inbox()?, Deadline::Never)
    }

    /// As [`receive`](Self::receive), for `timeout` at most.
    pub fn receive_timeout<P: Parcel>(&self, timeout: Duration) -> Result<P> {
        P::receive_from(self.inbox()?, Deadline::after(timeout))
    }

    /// As [`receive`](Self::receive), as a future. If it is dropped before it ends, nothing is lost.
    pub async fn receive_async<P: Parcel>(&self) -> Result<P> {
        let inbox = self.inbox()?;
        P::await_from(inbox).await
    }

    fn inbox(&self) -> Result<&Inbox> {
        self.outbox.device.context().process().check().map(|()| &*self.inbox)
    }

    /// Offers a buffer, with the promise that the work which conflicts with `access` will finish.
    fn send<T: Pod>(
        &self,
        stream: &Stream,
        buffer: &Buffer<T>,
        access: Access,
        message: impl Fn(Elements) -> Message,
    ) -> Result<()> {
        let queue = stream.uncaptured(if access == Access::Read { "lend" } else { "hand_over" })?;
        let (allocation, region, context) = (buffer.shareable()?, Region::of(buffer), self.outbox.device.context());
        context.check_same(region.place.device)?;
        context.check_same(stream.device().id())?;
        if !allocation.can_be_exported() {
            let mut copy =
                stream.alloc_with(buffer.len(), AllocOptions::new().source(Source::Shareable).timeout(PATIENCE))?;
            return stream.copy(buffer, &mut copy).and_then(|()| self.send(stream, &copy, access, message));
        }

        let mut work = buffer.order_before_sending(queue, access)?;
        // Work that another library has queued may be on the buffer too.
        work.extend(Some(queue.tail()).filter(|tail| tail.is_exposed()));
        work.forget_finished();
        let needed = work.iter().map(|point| self.outbox.counters.mirror(point)).collect::<Result<Vec<_>>>()?;
        let ready = self.outbox.promise_tail(queue)?;

        let (offset, bytes) = (region.extent.start.bytes_from(allocation.raw.extent.start), region.extent.bytes);
        self.outbox.offer_buffer(allocation, access, &needed, |allocation| {
            message(Elements { allocation, offset, bytes, element_bytes: size_of::<T>(), ready })
        })
    }
}

/// Loans, passes and what has been received all go on, and what has been sent still arrives. What has come and was not
/// received is given back.
impl Drop for Link {
    fn drop(&mut self) {
        if let Ok(inbox) = self.inbox() {
            self.outbox.post(Message::Farewell);
            inbox.close();
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("device", &self.outbox.device.id()).finish_non_exhaustive()
    }
}
