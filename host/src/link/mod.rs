//! Memory and progress between two processes, over a Unix socket.
//!
//! A buffer or a layer is sent at once, with a promise: a word of shared memory that rises when the work on it has finished.
//! Only the receiver's host waits on that, so no stream ever depends on a process that might die. A process's death is the end
//! of its socket.

mod inbox;
mod listener;
mod loan;
mod message;
mod pages;
mod parcel;
mod socket;
mod wire;

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use self::inbox::{Inbox, Reader};
pub use self::listener::LinkListener;
pub use self::loan::Loan;
use self::message::{Elements, Message};
pub use self::pages::{ImportedPages, PageServer, Ticket};
use self::parcel::Next;
pub use self::parcel::Parcel;
use self::wire::{Herald, Wire};
use crate::driver::Access;
use crate::error::{Error, Refused, Result};
use crate::memory::{Buffer, Operand, Region, Route};
use crate::primitives::{spawn, spin_loop};
use crate::reactor::stepping;
use crate::signal::Signal;
use crate::stream::{Device, Stream};
use crate::sync::ProgressRecorder;
use crate::wait::{Deadline, poll_pausing};

/// One end of a connection between two processes that trust each other. Either can send buffers of
/// [`Source::Shareable`](crate::Source::Shareable), and the progress of a pass. Nothing is copied.
///
/// If the other process dies, each wait for it fails with [`PeerGone`](Error::PeerGone), and what has been received stays.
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
    wire: Arc<Wire>,
    inbox: Arc<Signal<Inbox>>,
}

impl Link {
    /// A link over a connected socket, for memory on `device`. It does not wait for the other process.
    pub fn new(device: &Device, socket: UnixStream) -> Result<Self> {
        device.context().process().check()?;
        socket::prepare(&socket).map_err(socket::failure)?;
        let socket = Arc::new(socket);
        let link = Self { wire: Wire::open(device, socket.clone())?, inbox: Arc::default() };
        let reader = Reader::new(socket, link.inbox.clone(), &link.wire);
        let is_started = spawn("tidegate-link", || reader.run());
        is_started
            .then_some(link)
            .ok_or_else(|| Error::unavailable("a thread for the link", "the process can have no more"))
    }

    /// Fails if the other process has gone, or nothing more can be sent to it.
    fn check(&self) -> Result<()> {
        self.wire.device.context().process().check()?;
        self.inbox.read(|inbox| inbox.ended.clone()).map_or_else(|| self.wire.check(), Err)
    }

    /// Lets the other process read `buffer`, which may be a part, once the writes that are queued have finished. `stream`
    /// is ordered after them. Neither the host nor any other work waits.
    ///
    /// Until the loan ends, a graph that writes the buffer is refused a replay.
    pub fn lend<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<Loan<T>, Refused<Buffer<T>>> {
        let lent = self.check().and_then(|()| {
            let (serial, embargoes) = (self.wire.next_serial(), buffer.embargo_writers());
            let embargoes = embargoes.into_iter().map(|embargo| (embargo, self.wire.clone())).collect();
            let elements = self.describe(stream, &buffer, Access::Read)?;
            self.inbox
                .change(|inbox| inbox.loans.insert(serial, if inbox.is_peer_dead { Vec::new() } else { embargoes }));
            let sent = self.wire.send(Message::Lend(serial, elements));
            sent.map(|()| serial).inspect_err(|_| _ = self.inbox.change(|inbox| inbox.loans.remove(&serial)))
        });
        match lent {
            Ok(serial) => Ok(Loan { buffer, serial, inbox: self.inbox.clone(), wire: self.wire.clone() }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Moves `buffer`, which must be whole, to the other process. That can write it once all the work that is queued on it
    /// has finished. `stream` is ordered after that work.
    pub fn hand_over<T: Pod>(&self, stream: &Stream, buffer: Buffer<T>) -> Result<(), Refused<Buffer<T>>> {
        let described = self
            .check()
            .and_then(|()| buffer.check_sole_owner())
            .and_then(|()| self.describe(stream, &buffer, Access::Write));
        described
            .and_then(|elements| self.wire.send(Message::HandOver(elements)))
            .map_err(|error| Refused::new(error, buffer))
    }

    /// Gives the other process a [`ContextProgress`](crate::ContextProgress) for this recorder's pass, with the layers so
    /// far and those to come. Recording goes on working if that process goes.
    pub fn send_progress(&self, recorder: &mut ProgressRecorder) -> Result<()> {
        self.check()?;
        let ((device, layers), pass) = (recorder.shape(), self.wire.next_serial());
        self.wire.device.context().check_same(device.id())?;
        self.wire.send(Message::Pass { pass, layers })?;
        recorder.add_listener(Box::new(Herald { wire: self.wire.clone(), pass }));
        Ok(())
    }

    /// Blocks until the next [`Parcel`] of this kind has come and, if it is memory, the other process's work on it has
    /// finished. After an error it is still next, so one that was asked for as the wrong type can be asked for again.
    pub fn receive<P: Parcel>(&self) -> Result<P> {
        self.receive_by(Deadline::Never)
    }

    /// As [`receive`](Self::receive), for `timeout` at most.
    pub fn receive_timeout<P: Parcel>(&self, timeout: Duration) -> Result<P> {
        self.receive_by(Deadline::after(timeout))
    }

    /// As [`receive`](Self::receive), as a future. If it is dropped before it ends, nothing is lost.
    pub async fn receive_async<P: Parcel>(&self) -> Result<P> {
        let context = self.wire.device.context();
        loop {
            context.process().check()?;
            let next = self.inbox.taken(std::future::pending(), next::<P>).await??;
            context.in_background(stepping(move || Ok(next.prepare()?.then_some(())))).await?;
            if let Some(parcel) = self.inbox.change(|inbox| P::take(&mut inbox.waiting)) {
                return Ok(parcel);
            }
        }
    }

    fn receive_by<P: Parcel>(&self, deadline: Deadline) -> Result<P> {
        self.wire.device.context().process().check()?;
        loop {
            let next = self.inbox.wait(deadline, "the other process to send", || Ok(()), next::<P>)??;
            poll_pausing(spin_loop, deadline, "the other process's work to finish", || next.prepare())?;
            // Another thread may have taken it.
            if let Some(parcel) = self.inbox.change(|inbox| P::take(&mut inbox.waiting)) {
                return Ok(parcel);
            }
        }
    }

    /// Sends the buffer's allocation if need be, and promises that the work which conflicts with `access` will finish.
    fn describe<T: Pod>(&self, stream: &Stream, buffer: &Buffer<T>, access: Access) -> Result<Elements> {
        let queue = stream.uncaptured(if access == Access::Read { "lend" } else { "hand_over" })?;
        let (allocation, region, context) = (buffer.shareable()?, Region::of(buffer), self.wire.device.context());
        context.check_same(region.place.device)?;
        context.check_same(stream.device().id())?;
        self.wire.introduce(allocation)?;
        let mut ready = None;
        Route::now(queue, &[Operand { region, access }], || {
            self.wire.promise_tail(queue).map(|place| ready = Some(place))
        })?;
        Ok(Elements {
            allocation: allocation.id,
            offset: region.extent.start.bytes_from(allocation.raw.extent.start),
            bytes: region.extent.bytes,
            element_bytes: size_of::<T>(),
            ready: ready.expect("the work has been done"),
        })
    }
}

/// None while one may still come.
fn next<P: Parcel>(inbox: &mut Inbox) -> Option<Result<Next>> {
    P::next(&inbox.waiting).map(Ok).or_else(|| inbox.ended.clone().map(Err))
}

/// Loans, passes and what has been received all go on. What has come and was not received is given back.
impl Drop for Link {
    fn drop(&mut self) {
        if self.wire.device.context().process().is_current() {
            let _unreceived = self.inbox.change(|inbox| {
                inbox.is_closed = true;
                std::mem::take(&mut inbox.waiting)
            });
            _ = self.wire.send(Message::Farewell);
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("device", &self.wire.device.id()).finish_non_exhaustive()
    }
}
