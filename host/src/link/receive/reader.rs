//! A link's thread. It takes in what the peer sends, and notices its end, whatever the program is doing.
//!
//! | What it finds | Waits for the peer | Loans |
//! |---|---|---|
//! | The peer has exited, or has closed the link | fail | can be reclaimed |
//! | A fault at either end, a bad message, or a socket that was shut under a live peer | fail | stay, until they are returned or the above |

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::inbox::{Inbox, Kind};
use super::peer::Peer;
use crate::error::{Error, Result};
use crate::link::send::outbox::Outbox;
use crate::link::transport::connection::{Connection, Events, PeerProcess, has_listener_exited};
use crate::link::transport::message::{SocketMessage, bad};
use crate::link::transport::robust_mutex::Owner;
use crate::link::transport::shared_memory::Header;
use crate::link::transport::socket::{self, Arrival, SHORT_WAIT};
use crate::primitives::{sleep, spawn};
use crate::wait::{Deadline, Signal};

/// How often it checks what cannot wake it, such as the device.
const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// How often it tries again while it lacks descriptors, to open or to send.
const RETRY_PERIOD: Duration = Duration::from_millis(2);

/// How long a peer whose socket has closed is given to exit. The driver takes a while to stop a process's work.
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub struct Reader {
    connection: Arc<Connection>,
    /// The thread ends with it.
    outbox: Weak<Outbox>,
    inbox: Arc<Inbox>,
    peer: Option<Peer>,
    /// Whether the socket was connected to a listener, whose process stands for the peer until its `Hello`.
    is_client: bool,
    input: Input,
    hung_up_at: Option<Instant>,
    listener_exited_at: Option<Instant>,
    checked_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// All that had come has been read.
    Drained,
    OutOfDescriptors,
    /// There was a message that cannot be used, so no later one can be believed.
    Ignored,
}

enum Ending {
    /// The peer can read nothing any more.
    Gone(Error),
    Failed(Error),
}

impl Reader {
    /// Returns once the thread holds the robust mutex. Nothing may say hello to the peer before that.
    pub fn start(outbox: &Arc<Outbox>, inbox: &Arc<Inbox>, is_client: bool) -> Result<()> {
        let reader = Self {
            connection: outbox.connection.clone(),
            outbox: Arc::downgrade(outbox),
            inbox: inbox.clone(),
            peer: None,
            is_client,
            input: Input::Drained,
            hung_up_at: None,
            listener_exited_at: None,
            checked_at: Instant::now(),
        };
        let is_holding = Arc::<Signal<bool>>::default();
        let (inbox, words, report) = (inbox.clone(), outbox.words.clone(), is_holding.clone());
        let run = move || {
            // SAFETY: a link has one thread, and no other process has its memory before the `Hello`.
            let guard = unsafe { Header::of(&words).mutex.lock() };
            report.change(|is_holding| *is_holding = true);
            reader.run(Header::of(&words));
            drop(guard);
            drop(words);
            while inbox.unblock() {
                sleep(CHECK_PERIOD);
            }
        };
        let no_thread = || Error::unavailable("a thread for the link", "the process can have no more");
        spawn("tidegate-link", run).then_some(()).ok_or_else(no_thread)?;
        is_holding.wait(Deadline::Never, "the link's thread", || Ok(()), |is_holding| is_holding.then_some(()))
    }

    /// Returns when either end has closed.
    fn run(mut self, own: &Header) {
        let mut events = Events::default();
        while let Some(outbox) = self.outbox.upgrade() {
            if self.step(&outbox, events) {
                return;
            }
            let has_said_hello = outbox.catch_up();
            drop(outbox);
            events = self.wait(if has_said_hello { CHECK_PERIOD } else { RETRY_PERIOD });
        }
        // The peer still waits for work that was promised, and would not see this process die meanwhile.
        while !own.is_closed() {
            sleep(CHECK_PERIOD);
        }
    }

    /// Returns whether there will never be anything more to do.
    fn step(&mut self, outbox: &Arc<Outbox>, events: Events) -> bool {
        let is_check_due = self.checked_at.elapsed() >= CHECK_PERIOD;
        // Before reading, since all that the peer sent comes before its end.
        let (ending, had_peer) = (self.ending(outbox, events, is_check_due), self.peer.is_some());
        let was_hung_up = self.hung_up_at.is_some();
        self.take_input(outbox, is_check_due);
        if (had_peer, was_hung_up) != (self.peer.is_some(), self.hung_up_at.is_some()) {
            // A `Hello`, or the socket's end, tells more than was known without it.
            return self.step(outbox, self.connection.events());
        }
        if is_check_due {
            self.checked_at = Instant::now();
            self.inbox.unblock();
            outbox.check_health();
        }

        let is_short = self.input == Input::OutOfDescriptors;
        let is_gone = matches!(ending, Some(Ending::Gone(_)));
        match ending {
            // The `Hello` is still in the socket.
            _ if is_short && !had_peer => {}
            Some(Ending::Gone(error)) => {
                // First, so that whoever hears that the peer has gone can reclaim.
                self.inbox.loans.close_all(&error);
                outbox.fail(error);
            }
            Some(Ending::Failed(error)) => outbox.fail(error),
            None => {}
        }
        self.end_waits(outbox.failure());
        is_gone && !is_short
    }

    fn ending(&mut self, outbox: &Outbox, events: Events, is_check_due: bool) -> Option<Ending> {
        if events.is_hung_up {
            self.hung_up_at.get_or_insert_with(Instant::now);
        }
        let is_overdue = self.hung_up_at.is_some_and(|at| at.elapsed() >= EXIT_WAIT);
        let gone = |reason| Some(Ending::Gone(Error::PeerGone { reason }));
        let failed = |reason| Some(Ending::Failed(Error::PeerGone { reason }));
        match (self.peer.as_ref().map(|peer| peer.memory.header()), self.hung_up_at) {
            (Some(header), _) if header.is_closed() => gone("it has closed the link"),
            (Some(_), _) if events.has_peer_exited => gone("it has ended"),
            (_, Some(_)) if !self.connection.can_see_peer_exit() => gone("its socket is closed"),
            _ if is_overdue && self.connection.mutex_owner() == Owner::Dead => gone("it runs another program now"),
            (Some(header), _) if header.is_failed() => failed("its device has faulted, or it could not use a message"),
            (Some(_), _) if is_overdue => failed("its socket is closed"),
            // A child of the listener's process has the socket. It may accept for a moment, and after that must never read.
            (None, None) if self.is_client && is_check_due && has_listener_exited(&self.connection.socket) => {
                let is_too_late = self.listener_exited_at.get_or_insert_with(Instant::now).elapsed() >= SHORT_WAIT;
                gone("it ended before it accepted the connection").filter(|_| is_too_late && outbox.header().revoke())
            }
            _ => None,
        }
    }

    fn take_input(&mut self, outbox: &Arc<Outbox>, is_check_due: bool) {
        let before = self.input;
        if before != Input::Ignored {
            self.input = self.read(outbox).map_err(|error| outbox.fail(error)).unwrap_or(Input::Ignored);
        }
        if is_check_due || self.input != before {
            let is_short = self.input == Input::OutOfDescriptors;
            self.peer.iter().for_each(|peer| peer.memory.header().is_reader_short.store(is_short.into(), SeqCst));
            self.inbox[Kind::Lent].note_shortage(is_short);
            self.inbox[Kind::HandedOver].note_shortage(is_short);
            self.inbox[Kind::Progress].note_shortage(is_short && self.peer.is_none());
        }
    }

    /// Reads all that it can.
    fn read(&mut self, outbox: &Arc<Outbox>) -> Result<Input> {
        loop {
            let has_more = self.peer.as_mut().map_or(Ok(false), |peer| peer.read_log(outbox, &self.inbox))?;
            match socket::receive(&self.connection.socket)? {
                Arrival::Message(message, descriptors) => self.take_frame(outbox, message, descriptors)?,
                _ if has_more => {}
                Arrival::OutOfDescriptors => return Ok(Input::OutOfDescriptors),
                // A descriptor is sent before the message that needs it.
                _ if self.peer.as_ref().is_some_and(Peer::lacks_descriptor) => {
                    return Err(bad("its memory was never sent"));
                }
                Arrival::Nothing => return Ok(Input::Drained),
                // Not every system's `poll` reports it.
                Arrival::End => {
                    self.hung_up_at.get_or_insert_with(Instant::now);
                    return Ok(Input::Drained);
                }
            }
        }
    }

    fn take_frame(&mut self, outbox: &Outbox, message: SocketMessage, descriptors: Vec<OwnedFd>) -> Result<()> {
        let mut descriptors = descriptors.into_iter();
        match (&mut self.peer, message, descriptors.next()) {
            (None, SocketMessage::Hello { device, pid }, Some(memory)) => {
                let words = self.peer.insert(Peer::new(device, memory)?).memory.words.clone();
                _ = self.connection.peer.set(PeerProcess { pid, pidfd: descriptors.next(), words });
            }
            (None, ..) => return Err(bad("it came before any `Hello`")),
            (Some(peer), SocketMessage::Allocation { serial, bytes, is_writable }, Some(descriptor)) => {
                peer.add_import(&outbox.device, serial, descriptor, bytes, is_writable)?;
            }
            (Some(_), SocketMessage::Wake, _) => {}
            _ => return Err(bad(format!("{message:?} is not possible here"))),
        }
        Ok(())
    }

    /// Ends the waits that cannot succeed after the link's failure, or after the peer has dropped its link.
    fn end_waits(&mut self, failure: Option<&Error>) {
        if let Some(error) = failure {
            self.inbox.loans.fail(error);
            self.peer.iter_mut().for_each(|peer| peer.fail(error));
        }
        if let Some(error) = self.peer.as_ref().and_then(|peer| peer.dropped.as_ref()).or(failure) {
            match self.input {
                // Buffers are still to come.
                Input::OutOfDescriptors if self.peer.is_some() => self.inbox[Kind::Progress].end(error),
                _ => self.inbox.end(error),
            }
        }
    }

    /// An event that lasts is waited for only once, or the thread would spin.
    fn wait(&self, timeout: Duration) -> Events {
        match self.input {
            Input::OutOfDescriptors => {
                sleep(RETRY_PERIOD);
                self.connection.events()
            }
            _ if self.hung_up_at.is_some() => self.connection.poll(None, timeout),
            Input::Drained => self.connection.poll(Some(PollFlags::IN), timeout),
            Input::Ignored => self.connection.poll(Some(PollFlags::empty()), timeout),
        }
    }
}
