//! The sending side of a link. What it has accepted is in the log or in the socket, where it outlives this process.
//!
//! A new buffer or pass is *offered*, and is refused if the peer is too far behind. What follows from one, such as a return or a
//! layer, is *posted*, which never waits and is never refused. So the offers bound the log.

use std::collections::HashMap;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::PATIENCE;
use super::connection::{Connection, own_pidfd};
use super::counters::Counters;
use super::descriptors::{self, InFlight};
use super::log::Log;
use super::message::{Message, Serial};
use super::segment::{Header, Segment};
use super::socket::{self, PEER_TO_READ, not_yet};
use crate::allocator::{Shareable, ShareableId};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::sync::{Threshold, Words};
use crate::wait::{Deadline, poll_until};

/// How long an offer waits for a peer that reads nothing, and yet may be only slow: starting, starved, or held up in the driver.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// The link closes with the last owner of this, which tells the peer that nothing of its own is being read.
pub struct Outbox {
    pub device: Device,
    pub connection: Arc<Connection>,
    pub counters: Counters,
    pub words: Arc<Words>,
    /// Nothing that blocks, and no driver call, happens under this lock.
    state: Mutex<State>,
    serials: AtomicU64,
    /// Why offers are refused.
    refusal: OnceLock<Error>,
    /// Why promises may never be kept.
    failure: OnceLock<Error>,
    on_free: Arc<dyn Fn(ShareableId) + Send + Sync>,
}

struct State {
    log: Log,
    /// The segment's file, until the greeting has gone. That has to wait if the user has too many descriptors in flight.
    greeting: Option<File>,
    /// The allocations that the peer has, for reading.
    lent: HashMap<ShareableId, Serial>,
    in_flight: InFlight,
    /// How the peer stood when an offer last found no room, and since when.
    stalled: Option<(Stall, Instant)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stall {
    /// How much it has taken from the log if that is full, and otherwise from the socket.
    taken: u64,
    /// Whether it is stopped, or out of descriptors.
    is_unable: bool,
}

impl Outbox {
    /// It neither waits nor greets.
    pub fn open(device: &Device, socket: UnixStream, (segment, file): (Segment, File)) -> Result<Arc<Self>> {
        let (Segment { words, log }, in_flight) = (segment, InFlight::default());
        let counters = Counters::new(device, &words)?;
        Ok(Arc::new_cyclic(|outbox: &Weak<Self>| {
            let outbox = outbox.clone();
            Self {
                device: device.clone(),
                connection: Arc::new(Connection::new(socket)),
                counters,
                words,
                state: Mutex::new(State { log, greeting: Some(file), lent: HashMap::new(), in_flight, stalled: None }),
                serials: AtomicU64::new(0),
                refusal: OnceLock::new(),
                failure: OnceLock::new(),
                on_free: Arc::new(move |id| outbox.upgrade().iter().for_each(|outbox| outbox.note_freed(id))),
            }
        }))
    }

    pub fn header(&self) -> &Header {
        Header::of(&self.words)
    }

    pub fn next_serial(&self) -> Serial {
        Serial(self.serials.fetch_add(1, SeqCst))
    }

    /// Fails if no offer can ever be accepted.
    pub fn check(&self) -> Result<()> {
        self.device.context().process().check()?;
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }

    pub fn offer(&self, message: Message) -> Result<()> {
        self.when_there_is_room(|state| self.append(state, [message]))
    }

    /// Offers a buffer, which is whole once all of `needed` have been reached. `describe` is given its allocation's number.
    pub fn offer_buffer(
        &self,
        allocation: &Shareable,
        access: Access,
        needed: &[Threshold],
        describe: impl Fn(Serial) -> Message,
    ) -> Result<()> {
        let known = |state: &State| state.lent.get(&allocation.id).copied().filter(|_| access == Access::Read);
        let is_known = known(&self.state.lock()).is_some();
        let export = || descriptors::open_patiently(&self.connection.socket, || allocation.export());
        let descriptor = (!is_known).then(export).transpose()?;
        self.when_there_is_room(|state| {
            let serial = match (known(state), &descriptor) {
                (Some(serial), _) => serial,
                (None, Some(descriptor)) => self.send_allocation(state, allocation, access, descriptor)?,
                (None, None) => unreachable!("an allocation is forgotten only when it is freed"),
            };
            self.append(state, needed.iter().copied().map(Message::Needs).chain([describe(serial)]))
        })
    }

    /// For what follows from an offer of either end. It never waits, so a drop may call it.
    pub fn post(&self, message: Message) {
        if self.device.context().process().is_current() {
            _ = self.append(&mut self.state.lock(), [message]);
        }
    }

    pub fn refuse_offers(&self, error: Error) {
        _ = self.refusal.set(error);
    }

    /// Tells the peer that it waits in vain.
    pub fn fail(&self, error: Error) {
        self.fail_with(&mut self.state.lock(), error);
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Passes on a fault of the device, after which its streams raise no counter.
    pub fn check_health(&self) {
        if self.failure().is_none()
            && let Err(fault @ Error::Fault { .. }) = self.device.context().driver().check_health()
        {
            self.fail(fault);
        }
    }

    /// Does what no offer may come to do. Returns whether the greeting has gone.
    pub fn catch_up(&self) -> bool {
        let state = &mut *self.state.lock();
        state.in_flight.note_taken(self.header().descriptors_taken.load(SeqCst));
        self.greet(state).is_ok()
    }

    /// Repeats `attempt` for as long as the peer keeps making room. The wait counts from when it last did, so once one offer has
    /// been refused, the next are refused at once.
    fn when_there_is_room(&self, mut attempt: impl FnMut(&mut State) -> Result<()>) -> Result<()> {
        poll_until(Deadline::Never, PEER_TO_READ, || {
            let mut state = self.state.lock();
            self.check()?;
            let Err(error) = self.check_room(&mut state).and_then(|()| attempt(&mut state)) else { return Ok(true) };
            drop(state);
            match (error, self.spent_patience()) {
                // A peer's end is left to the link's thread to report, since that first frees the loans.
                (Error::Timeout { .. } | Error::PeerGone { .. }, None) => Ok(false),
                (Error::Timeout { awaited, .. }, Some(timeout)) => Err(Error::Timeout { awaited, timeout }),
                (error, _) => Err(error),
            }
        })
    }

    fn check_room(&self, state: &mut State) -> Result<()> {
        let events = self.connection.events();
        if events.is_hung_up || events.has_peer_exited {
            return Err(socket::CLOSED);
        }
        self.greet(state)?;
        if Log::is_full(self.header()) { Err(not_yet(PEER_TO_READ)) } else { Ok(()) }
    }

    /// For an offer that has found no room: the time that the peer was given to make some, if that is over.
    fn spent_patience(&self) -> Option<Duration> {
        let header = self.header();
        let taken = if Log::is_full(header) { &header.read } else { &header.descriptors_taken }.load(SeqCst);
        let is_unable = header.is_reader_short.load(SeqCst) != 0 || self.connection.is_peer_stopped();
        let (stall, stalled) = (Stall { taken, is_unable }, &mut self.state.lock().stalled);
        stalled.take_if(|(before, _)| *before != stall);
        let waited = stalled.get_or_insert_with(|| (stall, Instant::now())).1.elapsed();
        Some(if is_unable { PATIENCE } else { LONGEST_WAIT }).filter(|patience| waited >= *patience)
    }

    fn greet(&self, state: &mut State) -> Result<()> {
        let Some(file) = &state.greeting else { return Ok(()) };
        let pidfd = own_pidfd();
        let hello = Message::Hello { device: self.device.info().uuid, pid: std::process::id() };
        let descriptors = Vec::from_iter([file.as_fd()].into_iter().chain(pidfd.as_ref().map(AsFd::as_fd)));
        match socket::send(&self.connection.socket, hello, &descriptors) {
            // A peer that has gone needs none, and may have left something to receive.
            Ok(()) | Err(Error::PeerGone { .. }) => state.greeting = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn send_allocation(
        &self,
        state: &mut State,
        allocation: &Shareable,
        access: Access,
        descriptor: &OwnedFd,
    ) -> Result<Serial> {
        state.in_flight.note_taken(self.header().descriptors_taken.load(SeqCst));
        if !state.in_flight.has_room() {
            return Err(not_yet(PEER_TO_READ));
        }
        let (serial, bytes) = (self.next_serial(), allocation.raw.extent.bytes);
        socket::send(&self.connection.socket, Message::Allocation { serial, bytes, access }, &[descriptor.as_fd()])?;
        state.in_flight.note_sent();
        if access == Access::Read {
            state.lent.insert(allocation.id, serial);
            allocation.call_when_freed(Arc::downgrade(&self.on_free));
        }
        Ok(serial)
    }

    fn note_freed(&self, allocation: ShareableId) {
        let serial = self.state.lock().lent.remove(&allocation);
        serial.into_iter().for_each(|serial| self.post(Message::Freed(serial)));
    }

    /// It fails only if the process has no addresses left. The peer is then told, since it would wait for what was lost.
    fn append(&self, state: &mut State, messages: impl IntoIterator<Item = Message>) -> Result<()> {
        let appended = state.log.append(self.header(), messages);
        if appended.inspect_err(|error| self.fail_with(state, error.clone()))? {
            self.wake_peer(state);
        }
        Ok(())
    }

    /// Under the lock, so that no offer is accepted after the peer has been told.
    fn fail_with(&self, state: &mut State, error: Error) {
        self.refuse_offers(error.clone());
        if self.failure.set(error).is_ok() {
            self.header().set_failed();
            state.in_flight.forget();
            self.wake_peer(state);
        }
    }

    /// If the socket is full, or the greeting is still to come, that will wake it.
    fn wake_peer(&self, state: &State) {
        if state.greeting.is_none() {
            _ = socket::send(&self.connection.socket, Message::Wake, &[]);
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let (context, connection, words) = (self.device.context(), self.connection.clone(), self.words.clone());
        // The peer takes the link's end for the end of the counters.
        self.counters.close(context, move || {
            Header::of(&words).set_closed();
            // Closing it would leave it open in a forked child.
            _ = connection.socket.shutdown(Shutdown::Both);
        });
    }
}
