//! What the other end has sent so far, and what each message of its log does.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::{SmallVec, smallvec};

use super::buffer::IncomingBuffer;
use super::import::Import;
use super::inbox::{Inbox, Item, Kind};
use crate::driver::{Access, GRANULE};
use crate::error::{Error, Result};
use crate::link::send::outbox::Outbox;
use crate::link::transport::message::{BufferMessage, LogMessage, Serial, bad};
use crate::link::transport::shared_memory::SharedMemory;
use crate::stream::Device;
use crate::sync::{COUNTER_WORDS, ContextProgress, ProgressRecorder, Promise, Threshold};

/// How many messages are read between two looks at the socket, so that a flood of layers keeps no buffer waiting there.
const BATCH: usize = 64;

pub struct Peer {
    /// The identity of its device.
    uuid: u128,
    pub memory: SharedMemory,
    imports: HashMap<Serial, Arc<Import>>,
    passes: HashMap<Serial, ProgressRecorder>,
    /// The first of these waits for its descriptor to be taken from the socket. Returns and layers go past them, so they come
    /// even while this process can open none.
    held: VecDeque<BufferMessage>,
    /// For the next buffer.
    needed: SmallVec<[Threshold; 1]>,
    /// Set once it has said that it will send no more buffers or passes.
    pub dropped: Option<Error>,
}

impl Peer {
    pub fn new(uuid: u128, memory: OwnedFd) -> Result<Self> {
        let (imports, passes, held, needed) = Default::default();
        Ok(Self { uuid, memory: SharedMemory::open(memory)?, imports, passes, held, needed, dropped: None })
    }

    /// Whether a buffer waits for its descriptor.
    pub fn lacks_descriptor(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn add_import(
        &mut self,
        device: &Device,
        serial: Serial,
        fd: OwnedFd,
        bytes: usize,
        is_writable: bool,
    ) -> Result<()> {
        if bytes == 0 || !bytes.is_multiple_of(GRANULE) {
            return Err(bad(format!("an allocation of {bytes} bytes is not of whole pages")));
        }
        self.memory.header().descriptors_taken.fetch_add(1, SeqCst);
        let access = if is_writable { Access::Write } else { Access::Read };
        self.imports.insert(serial, Import::new(device, self.uuid, fd, bytes, access));
        Ok(())
    }

    /// Returns whether there may be more.
    pub fn read_log(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox) -> Result<bool> {
        for _ in 0..BATCH {
            self.take_held(outbox, inbox)?;
            let Some(message) = self.memory.take()? else { return Ok(false) };
            self.take(outbox, inbox, message)?;
        }
        Ok(true)
    }

    /// Ends the waits for its work and its layers.
    pub fn fail(&mut self, error: &Error) {
        _ = self.memory.words.failure.set(error.clone());
        self.passes.drain().for_each(|(_, recorder)| recorder.fail(error.clone()));
    }

    fn take(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox, message: LogMessage) -> Result<()> {
        match message {
            LogMessage::Buffer(message) => self.held.push_back(message),
            LogMessage::Return { loan } => inbox.loans.close(loan),
            LogMessage::Pass { pass, layers } => {
                let (recorder, progress) = ContextProgress::pair(&outbox.device, layers);
                recorder.mirror(outbox.clone());
                self.passes.insert(pass, recorder);
                inbox[Kind::Progress].push(Item::Progress(progress));
            }
            LogMessage::Layer(pass, ready) => {
                let promise = self.promise(ready, smallvec![ready])?;
                // A pass that is not here has been failed.
                let recorded = self.passes.get_mut(&pass).map_or(Ok(()), |recorder| recorder.record_promise(promise));
                recorded.map_err(|_| bad("it has a layer beyond the end of its pass"))?;
            }
            LogMessage::EndOfPass(pass) => _ = self.passes.remove(&pass),
            LogMessage::LinkDropped => {
                outbox.refuse_sends(self.dropped.insert(Error::PeerGone { reason: "it dropped its link" }).clone());
            }
        }
        Ok(())
    }

    /// Takes the messages about buffers, up to the first whose descriptor has not come.
    fn take_held(&mut self, outbox: &Arc<Outbox>, inbox: &Inbox) -> Result<()> {
        while let Some(&message) = self.held.front() {
            match message {
                BufferMessage::Needs(needed) => self.needed.push(needed),
                BufferMessage::Sent(sent) => {
                    let Some(import) = self.imports.get(&sent.allocation).cloned() else { break };
                    let needed = std::mem::take(&mut self.needed);
                    let buffer = IncomingBuffer::new(import, sent, self.promise(sent.ready, needed)?, outbox)?;
                    if sent.loan.is_none() {
                        self.imports.remove(&sent.allocation);
                    }
                    inbox[if sent.loan.is_some() { Kind::Lent } else { Kind::HandedOver }].push(Item::Buffer(buffer));
                }
                BufferMessage::Freed(allocation) => _ = self.imports.remove(&allocation),
            }
            self.held.pop_front();
        }
        Ok(())
    }

    fn promise(&self, ready: Threshold, needed: SmallVec<[Threshold; 1]>) -> Result<Promise> {
        let words = self.memory.words.clone();
        match needed.iter().fold(ready.counter, |last, needed| last.max(needed.counter)) {
            last if last <= words.all().len() - COUNTER_WORDS => Ok(Promise { words, ready, needed }),
            last => Err(bad(format!("there is no counter at word {last}"))),
        }
    }
}
