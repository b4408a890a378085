//! The receiving side of a link. A thread reads the socket, so that the peer's death and its returns are seen at once,
//! whatever the program is doing.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Instant;

use memmap2::MmapOptions;

use super::message::{Elements, Message, Serial, bad};
use super::parcel::{Consignment, Foreign, Receipt};
use super::socket::{self, Arrival};
use super::wire::{BROKEN_WORD, WORDS_BYTES, Wire};
use crate::allocator::ShareableId;
use crate::driver::{GRANULE, shared_file};
use crate::error::{Error, Result};
use crate::memory::Embargo;
use crate::signal::{HEALTH_PERIOD, Signal};
use crate::sync::{ContextProgress, ProgressRecorder, Promise, Threshold, Words};

#[derive(Default)]
pub struct Inbox {
    pub waiting: Waiting,
    /// The loans that the peer has not returned. An embargo keeps the socket open, so that it is lifted only by the peer.
    pub loans: HashMap<Serial, Vec<(Embargo, Arc<Wire>)>>,
    /// Why nothing more will come.
    pub ended: Option<Error>,
    /// Why no loan may ever be returned.
    pub failure: Option<Error>,
    /// Whether the peer's socket has closed, so that it can be reading nothing.
    pub is_peer_dead: bool,
    /// Whether the link has been dropped, so that whatever comes is dropped too.
    pub is_closed: bool,
}

/// What has come and has not been received, by kind.
#[derive(Default)]
pub struct Waiting {
    pub(super) lent: VecDeque<Arc<Consignment>>,
    pub(super) moved: VecDeque<Arc<Consignment>>,
    pub(super) passes: VecDeque<ContextProgress>,
}

pub struct Reader {
    socket: Arc<UnixStream>,
    inbox: Arc<Signal<Inbox>>,
    wire: Weak<Wire>,
    /// The peer's device and words, once it has said hello.
    peer: Option<(u128, Arc<Words>)>,
    allocations: HashMap<ShareableId, Arc<Foreign>>,
    passes: HashMap<Serial, ProgressRecorder>,
}

impl Reader {
    pub fn new(socket: Arc<UnixStream>, inbox: Arc<Signal<Inbox>>, wire: &Arc<Wire>) -> Self {
        Self {
            socket,
            inbox,
            wire: Arc::downgrade(wire),
            peer: None,
            allocations: HashMap::new(),
            passes: HashMap::new(),
        }
    }

    /// Reads until the socket closes. After a message that cannot be used, it only waits for that.
    pub fn run(mut self) {
        let (mut is_in_step, mut checked_at) = (true, Instant::now());
        loop {
            let outcome = match socket::receive(&self.socket) {
                Ok(Arrival::End) => break,
                Ok(Arrival::Message(message, descriptor)) if is_in_step => self.take(message, descriptor),
                Ok(Arrival::Nothing) if is_in_step => self.check_both_wires(),
                Ok(_) => Ok(()),
                Err(error @ Error::BadMessage { .. }) => Err(error),
                Err(error) => return self.fail(error),
            };
            if let Err(error) = outcome
                && std::mem::take(&mut is_in_step)
            {
                self.wire.upgrade().inspect(|wire| wire.fail(error.clone()));
                self.fail(error);
            }
            if checked_at.elapsed() >= HEALTH_PERIOD
                && let Some(wire) = self.wire.upgrade()
            {
                wire.check_health();
                checked_at = Instant::now();
            }
        }
        self.inbox.change(|inbox| {
            inbox.is_peer_dead = true;
            // They stay listed, so that a wait for one fails.
            inbox.loans.values_mut().for_each(Vec::clear);
        });
        self.fail(Error::PeerGone { reason: "its socket is closed" });
    }

    /// For when all that the peer has sent has been read.
    fn check_both_wires(&self) -> Result<()> {
        if self.peer.as_ref().is_some_and(|(_, words)| words.all()[BROKEN_WORD].load(SeqCst) != 0) {
            return Err(Error::PeerGone { reason: "its device has faulted, or a message was lost" });
        }
        self.wire.upgrade().map_or(Ok(()), |wire| wire.check())
    }

    /// Ends every wait for the peer.
    fn fail(&mut self, error: Error) {
        self.peer.iter().for_each(|(_, words)| _ = words.failure.set(error.clone()));
        self.passes.drain().for_each(|(_, recorder)| recorder.fail(error.clone()));
        self.allocations.clear();
        self.inbox.change(|inbox| {
            inbox.ended.get_or_insert(error.clone());
            inbox.failure.get_or_insert(error);
        });
    }

    fn take(&mut self, message: Message, descriptor: Option<OwnedFd>) -> Result<()> {
        let Some(wire) = self.wire.upgrade() else { return Ok(()) };
        match (message, descriptor) {
            (Message::Hello { device }, Some(descriptor)) if self.peer.is_none() => {
                let file = File::from(descriptor);
                shared_file::check_size(&file, WORDS_BYTES)?;
                self.peer = Some((device, Words::new(MmapOptions::new().map_raw(&file).map_err(socket::failure)?)));
            }
            (Message::Allocation { id, bytes }, Some(descriptor)) if bytes > 0 && bytes.is_multiple_of(GRANULE) => {
                self.allocations.insert(id, Foreign::new(&wire.device, self.peer()?.0, descriptor, bytes));
            }
            (Message::Freed(id), _) => _ = self.allocations.remove(&id),
            (Message::Lend(loan, elements), _) => {
                let lent = self.consignment(elements, Some(Receipt::new(wire, loan)))?;
                self.deliver(lent, |waiting| &mut waiting.lent);
            }
            (Message::Return(loan), _) => _ = self.inbox.change(|inbox| inbox.loans.remove(&loan).map(drop)),
            (Message::HandOver(elements), _) if elements.offset == 0 => {
                self.deliver(self.consignment(elements, None)?, |waiting| &mut waiting.moved);
            }
            (Message::Pass { pass, layers }, _) => {
                let (recorder, progress) = ContextProgress::pair(&wire.device, layers);
                recorder.mirror(wire);
                self.passes.insert(pass, recorder);
                self.deliver(progress, |waiting| &mut waiting.passes);
            }
            (Message::Layer { pass, ready }, _) => {
                let (promise, recorder) = (self.promise(ready)?, self.passes.get_mut(&pass));
                let recorded = recorder.and_then(|recorder| recorder.record_promise(promise).ok());
                recorded.ok_or_else(|| bad("it has a layer that is of no pass"))?;
            }
            (Message::EndOfPass(pass), _) => _ = self.passes.remove(&pass),
            (Message::Farewell, _) => {
                self.inbox
                    .change(|inbox| _ = inbox.ended.get_or_insert(Error::PeerGone { reason: "it dropped its link" }));
            }
            (message, _) => return Err(bad(format!("{message:?} is not possible"))),
        }
        Ok(())
    }

    fn deliver<P>(&self, parcel: P, queue: impl FnOnce(&mut Waiting) -> &mut VecDeque<P>) {
        let _unwanted = self.inbox.change(|inbox| match inbox.is_closed {
            true => Some(parcel),
            false => {
                queue(&mut inbox.waiting).push_back(parcel);
                None
            }
        });
    }

    fn peer(&self) -> Result<&(u128, Arc<Words>)> {
        self.peer.as_ref().ok_or_else(|| bad("it came before any greeting"))
    }

    fn promise(&self, place: Threshold) -> Result<Promise> {
        let words = Some(self.peer()?.1.clone()).filter(|words| place.word < words.all().len());
        words.map(|words| Promise { words, place }).ok_or_else(|| bad(format!("there is no word {}", place.word)))
    }

    fn consignment(&self, elements: Elements, receipt: Option<Receipt>) -> Result<Arc<Consignment>> {
        let allocation = self.allocations.get(&elements.allocation).ok_or_else(|| bad("its memory was never sent"))?;
        Consignment::new(allocation, elements, self.promise(elements.ready)?, receipt)
    }
}

impl fmt::Debug for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiting").finish_non_exhaustive()
    }
}
