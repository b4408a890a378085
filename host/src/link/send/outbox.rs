//! Writes to the peer. What it has accepted is in the log or in the socket, where it outlives this process.
//!
//! A new buffer or pass goes by `send`, which waits for room and is refused if the peer is too far behind. What follows from
//! one, such as a return or a layer, goes by `notify`, which never waits and is never refused. So the sends bound the log, and a
//! stopped peer holds up nothing else.

use std::collections::HashMap;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::counters::Counters;
use crate::allocator::{Shareable, ShareableId};
use crate::error::{Error, Result};
use crate::link::transport::connection::{Connection, own_pidfd};
use crate::link::transport::descriptors::{self, InFlight};
use crate::link::transport::message::{BufferMessage, LogMessage, Serial, SocketMessage};
use crate::link::transport::shared_memory::{Header, SharedMemory};
use crate::link::transport::socket::{self, PEER_TO_READ, SHORT_WAIT, not_yet};
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::sync::{Threshold, Words};
use crate::timeline::{Mark, Mirror, Point, Queue};
use crate::wait::reactor::{Rank, stepping};
use crate::wait::{Deadline, poll_until};

/// How long a send waits for a peer that reads nothing, and yet may be only slow: starting, starved, or held up in the driver.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// After this many failed queries of one event in a row, the reactor stops asking and the link fails.
const MOST_FAILED_QUERIES: u32 = 100;

/// The link closes with the last owner of this, which tells the peer that nothing of its own is being read.
pub struct Outbox {
    pub device: Device,
    pub connection: Arc<Connection>,
    pub counters: Counters,
    pub words: Arc<Words>,
    /// Nothing that blocks, and no driver call, happens under this lock.
    state: Mutex<State>,
    serials: AtomicU64,
    /// Why sends are refused: a failure, or the peer has dropped its link.
    refusal: OnceLock<Error>,
    /// Why the counters may never rise again.
    failure: OnceLock<Error>,
    on_free: Arc<dyn Fn(ShareableId) + Send + Sync>,
}

struct State {
    memory: SharedMemory,
    /// The memory's file, until the `Hello` has gone. That has to wait if the user has too many descriptors in flight.
    unsent_file: Option<File>,
    /// The allocations that the peer has, for reading.
    lent: HashMap<ShareableId, Serial>,
    in_flight: InFlight,
    /// How the peer stood when a send last found no room, and since when.
    blocked: Option<(PeerProgress, Instant)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct PeerProgress {
    /// How much it has taken from the log if that is full, and otherwise from the socket.
    taken: u64,
    /// Whether it is stopped, or out of descriptors.
    is_unable: bool,
}

impl Outbox {
    /// It does not wait, and does not send the `Hello` yet.
    pub fn open(device: &Device, socket: UnixStream, (memory, file): (SharedMemory, File)) -> Result<Arc<Self>> {
        let (words, in_flight) = (memory.words.clone(), InFlight::default());
        let counters = Counters::new(device, &words)?;
        Ok(Arc::new_cyclic(|outbox: &Weak<Self>| {
            let outbox = outbox.clone();
            Self {
                device: device.clone(),
                connection: Arc::new(Connection::new(socket)),
                counters,
                words,
                state: Mutex::new(State {
                    memory,
                    unsent_file: Some(file),
                    lent: HashMap::new(),
                    in_flight,
                    blocked: None,
                }),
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

    /// Fails if no send can ever be accepted.
    pub fn check(&self) -> Result<()> {
        self.device.enter()?;
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }

    pub fn send(&self, message: LogMessage) -> Result<()> {
        self.when_there_is_room(|state| self.append(state, [message]))
    }

    /// Sends `allocation`, unless the peer has it already, and then the messages that `messages` makes from its serial.
    pub fn send_allocation<M: Iterator<Item = BufferMessage>>(
        &self,
        allocation: &Shareable,
        is_writable: bool,
        messages: impl Fn(Serial) -> M,
    ) -> Result<()> {
        let (socket, bytes) = (&self.connection.socket, allocation.raw.extent.bytes);
        let known = |state: &State| state.lent.get(&allocation.id).copied().filter(|_| !is_writable);
        let is_known = known(&self.state.lock()).is_some();
        let descriptor =
            (!is_known).then(|| descriptors::open_with_retries(socket, || allocation.export())).transpose()?;
        let send_descriptor = |state: &mut State| {
            let descriptor = descriptor.as_ref().expect("an allocation is forgotten only when it is freed");
            state.in_flight.note_taken(self.header().descriptors_taken.load(SeqCst));
            if !state.in_flight.has_room() {
                return Err(not_yet(PEER_TO_READ));
            }
            let serial = self.next_serial();
            socket::send(socket, SocketMessage::Allocation { serial, bytes, is_writable }, &[descriptor.as_fd()])?;
            state.in_flight.note_sent();
            if !is_writable {
                state.lent.insert(allocation.id, serial);
                allocation.call_when_freed(Arc::downgrade(&self.on_free));
            }
            Ok(serial)
        };
        self.when_there_is_room(|state| {
            let serial = known(state).map_or_else(|| send_descriptor(state), Ok)?;
            self.append(state, messages(serial).map(LogMessage::Buffer))
        })
    }

    /// For what follows from a send of either end. It never waits, so a drop may call it.
    pub fn notify(&self, message: LogMessage) {
        if self.device.enter().is_ok() {
            _ = self.append(&mut self.state.lock(), [message]);
        }
    }

    /// Makes sure that the counter of `point`'s stream reaches `rank`, and returns where the peer will see that.
    ///
    /// `queue` is given if `point` is its tail, and its stream then writes the counter. Otherwise the reactor watches `mark`,
    /// and keeps the link open meanwhile. The reactor also stands in after work that followed another device and may have been
    /// lost, and on a driver whose streams cannot write a word.
    pub fn promise(
        self: &Arc<Self>,
        (point, rank): (Point, Rank),
        queue: Option<&Queue>,
        mark: impl FnOnce() -> Result<Arc<Mark>>,
    ) -> Result<Threshold> {
        if point.is_finished() {
            return Ok(Threshold::REACHED);
        }
        let counter = self.counters.until(point)?;
        if !queue.is_some_and(|queue| self.counters.write_from(queue, &counter)) {
            let (outbox, counter, mark, mut failures) = (self.clone(), counter.clone(), mark()?, 0);
            let awaited = mark.clone();
            let step = move || {
                let outcome = awaited.poll();
                failures = if outcome.is_err() { failures + 1 } else { 0 };
                match outcome {
                    Ok(true) => counter.raise(awaited.rank()),
                    Err(error) if error.is_fatal() || failures == MOST_FAILED_QUERIES => outbox.fail(error),
                    Ok(false) | Err(_) => return Ok(None),
                }
                Ok(Some(()))
            };
            mark.in_order(stepping(step))?.detach();
        }
        Ok(counter.promise(rank))
    }

    pub fn refuse_sends(&self, error: Error) {
        _ = self.refusal.set(error);
    }

    /// Refuses all later sends, and tells the peer that the counters may never rise again.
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

    /// Counts the descriptors that the peer has taken, and tries the `Hello` again. A send does both too, but the program may
    /// make none. Returns whether the `Hello` has gone.
    pub fn catch_up(&self) -> bool {
        let state = &mut *self.state.lock();
        state.in_flight.note_taken(self.header().descriptors_taken.load(SeqCst));
        self.say_hello(state).is_ok()
    }

    /// Repeats `attempt` for as long as the peer keeps making room. The wait counts from when it last did, so once one send has
    /// been refused, the next are refused at once.
    fn when_there_is_room(&self, mut attempt: impl FnMut(&mut State) -> Result<()>) -> Result<()> {
        poll_until(Deadline::Never, PEER_TO_READ, || {
            let mut state = self.state.lock();
            self.check()?;
            let Err(error) = self.check_room(&mut state).and_then(|()| attempt(&mut state)) else { return Ok(true) };
            drop(state);
            match (error, self.expired_wait()) {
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
        self.say_hello(state)?;
        if self.header().log.is_full() { Err(not_yet(PEER_TO_READ)) } else { Ok(()) }
    }

    /// For a send that has found no room: the time that the peer was given to make some, if that is over.
    fn expired_wait(&self) -> Option<Duration> {
        let header = self.header();
        let taken = if header.log.is_full() { &header.log.read } else { &header.descriptors_taken }.load(SeqCst);
        let is_unable = header.is_reader_short.load(SeqCst) != 0 || self.connection.is_peer_stopped();
        let (progress, blocked) = (PeerProgress { taken, is_unable }, &mut self.state.lock().blocked);
        blocked.take_if(|(before, _)| *before != progress);
        let waited = blocked.get_or_insert_with(|| (progress, Instant::now())).1.elapsed();
        Some(if is_unable { SHORT_WAIT } else { LONGEST_WAIT }).filter(|longest| waited >= *longest)
    }

    fn say_hello(&self, state: &mut State) -> Result<()> {
        let Some(file) = &state.unsent_file else { return Ok(()) };
        let pidfd = own_pidfd();
        let hello = SocketMessage::Hello { device: self.device.info().uuid, pid: std::process::id() };
        let descriptors = Vec::from_iter([file.as_fd()].into_iter().chain(pidfd.as_ref().map(AsFd::as_fd)));
        match socket::send(&self.connection.socket, hello, &descriptors) {
            // A peer that has gone needs none, and may have left something to receive.
            Ok(()) | Err(Error::PeerGone { .. }) => state.unsent_file = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn note_freed(&self, allocation: ShareableId) {
        let serial = self.state.lock().lent.remove(&allocation);
        serial.into_iter().for_each(|serial| self.notify(LogMessage::Buffer(BufferMessage::Freed(serial))));
    }

    /// It fails only if the process has no addresses left. The peer is then told, since it would wait for what was lost.
    fn append(&self, state: &mut State, messages: impl IntoIterator<Item = LogMessage>) -> Result<()> {
        if state.memory.append(messages).inspect_err(|error| self.fail_with(state, error.clone()))? {
            self.wake_peer(state);
        }
        Ok(())
    }

    /// Under the lock, so that no send is accepted after the peer has been told.
    fn fail_with(&self, state: &mut State, error: Error) {
        self.refuse_sends(error.clone());
        if self.failure.set(error).is_ok() {
            self.header().set_failed();
            state.in_flight.forget();
            self.wake_peer(state);
        }
    }

    /// If the socket is full, or the `Hello` is still to come, that will wake it.
    fn wake_peer(&self, state: &State) {
        if state.unsent_file.is_none() {
            _ = socket::send(&self.connection.socket, SocketMessage::Wake, &[]);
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
