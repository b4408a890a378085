//! The other end of a link, once it has said hello, and what each of its messages does.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::{SmallVec, smallvec};

use super::import::Import;
use super::inbox::Inbox;
use super::incoming::{IncomingBuffer, ReturnOnDrop};
use super::message::{Elements, Message, Serial, bad};
use super::outbox::Outbox;
use super::segment::{Header, Segment};
use crate::driver::GRANULE;
use crate::error::{Error, Result};
use crate::sync::{COUNTER_WORDS, ContextProgress, ProgressRecorder, Promise, Threshold, Words};

pub struct Peer {
    /// The identity of its device.
    uuid: u128,
    segment: Segment,
    imports: HashMap<Serial, Arc<Import>>,
    passes: HashMap<Serial, ProgressRecorder>,
    /// Messages about buffers, of which the first waits for its descriptor to be taken from the socket. Returns and layers
    /// go past them, so they come even while this process can open none.
    held: VecDeque<Message>,
    /// For the next buffer.
    needed: SmallVec<[Threshold; 1]>,
    has_said_farewell: bool,
}

/// How many messages are read between two looks at the socket, so that a flood of layers keeps no buffer waiting there.
const BATCH: usize = 64;

const DROPPED: Error = Error::PeerGone { reason: "it dropped its link" };

impl Peer {
    pub fn new(uuid: u128, segment: OwnedFd) -> Result<Self> {
        let (imports, passes, held, needed) = Default::default();
        Ok(Self { uuid, segment: Segment::open(segment)?, imports, passes, held, needed, has_said_farewell: false })
    }

    pub fn header(&self) -> &Header {
        Header::of(&self.segment.words)
    }

    pub fn words(&self) -> &Arc<Words> {
        &self.segment.words
    }

    /// Whether a buffer waits for its descriptor.
    pub fn lacks_descriptor(&self) -> bool {
        !self.held.is_empty()
    }

    /// Why it will send no more buffers or passes, if it has said so.
    pub fn farewell(&self) -> Option<Error> {
        self.has_said_farewell.then_some(DROPPED)
    }

    /// For a message from the socket.
    pub fn take_frame(&mut self, outbox: &Outbox, message: Message, descriptor: Option<OwnedFd>) -> Result<()> {
        match (message, descriptor) {
            (Message::Wake, _) => {}
            (Message::Allocation { serial, bytes, access }, Some(descriptor))
                if bytes.is_multiple_of(GRANULE) && bytes > 0 =>
            {
                self.header().descriptors_taken.fetch_add(1, SeqCst);
                self.imports.insert(serial, Import::new(&outbox.device, self.uuid, descriptor, bytes, access));
            }
            _ => return Err(impossible(message)),
        }
        Ok(())
    }

    /// Returns whether there may be more.
    pub fn read_log(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox) -> Result<bool> {
        for _ in 0..BATCH {
            while let Some(message) = self.held.pop_front_if(|message| is_complete(*message, &self.imports)) {
                self.take_for_buffer(outbox, inbox, message)?;
            }
            let Segment { words, log } = &mut self.segment;
            let Some(message) = log.take(Header::of(words))? else { return Ok(false) };
            self.take(outbox, inbox, message)?;
        }
        Ok(true)
    }

    /// Ends the waits for its work and its layers.
    pub fn fail(&mut self, error: &Error) {
        _ = self.segment.words.failure.set(error.clone());
        self.passes.drain().for_each(|(_, recorder)| recorder.fail(error.clone()));
    }

    fn take(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox, message: Message) -> Result<()> {
        match message {
            Message::Needs(_) | Message::Lend(..) | Message::HandOver(_) | Message::Freed(_) => {
                self.held.push_back(message)
            }
            Message::Return(loan) => inbox.loans.close(loan),
            Message::Pass { pass, layers } => {
                let (recorder, progress) = ContextProgress::pair(&outbox.device, layers);
                recorder.mirror(outbox.clone());
                self.passes.insert(pass, recorder);
                inbox.passes.push(progress);
            }
            Message::Layer { pass, ready } => {
                let promise = self.promise(ready, smallvec![ready])?;
                // A pass that is not here has been failed.
                let recorded = self.passes.get_mut(&pass).map_or(Ok(()), |recorder| recorder.record_promise(promise));
                recorded.map_err(|_| bad("it has a layer beyond the end of its pass"))?;
            }
            Message::EndOfPass(pass) => _ = self.passes.remove(&pass),
            Message::Farewell => {
                self.has_said_farewell = true;
                outbox.refuse_offers(DROPPED);
            }
            _ => return Err(impossible(message)),
        }
        Ok(())
    }

    fn take_for_buffer(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox, message: Message) -> Result<()> {
        match message {
            Message::Needs(needed) => self.needed.push(needed),
            Message::Lend(loan, elements) => {
                inbox.lent.push(self.incoming(elements, Some(ReturnOnDrop(outbox.clone(), loan)))?)
            }
            Message::HandOver(elements) => {
                let incoming = self.incoming(elements, None)?;
                self.imports.remove(&elements.allocation);
                inbox.handed_over.push(incoming);
            }
            Message::Freed(allocation) => _ = self.imports.remove(&allocation),
            _ => unreachable!("no other is held"),
        }
        Ok(())
    }

    fn incoming(&mut self, elements: Elements, loan: Option<ReturnOnDrop>) -> Result<Arc<IncomingBuffer>> {
        let needed = std::mem::take(&mut self.needed);
        IncomingBuffer::new(
            self.imports[&elements.allocation].clone(),
            elements,
            self.promise(elements.ready, needed)?,
            loan,
        )
    }

    fn promise(&self, ready: Threshold, needed: SmallVec<[Threshold; 1]>) -> Result<Promise> {
        let words = self.segment.words.clone();
        match needed.iter().fold(ready.counter, |last, needed| last.max(needed.counter)) {
            last if last <= words.all().len() - COUNTER_WORDS => Ok(Promise { words, ready, needed }),
            last => Err(bad(format!("there is no counter at word {last}"))),
        }
    }
}

fn is_complete(message: Message, imports: &HashMap<Serial, Arc<Import>>) -> bool {
    match message {
        Message::Lend(_, elements) | Message::HandOver(elements) => imports.contains_key(&elements.allocation),
        _ => true,
    }
}

fn impossible(message: Message) -> Error {
    bad(format!("{message:?} is not possible here"))
}
