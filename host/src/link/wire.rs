//! The sending side of a link: its messages, and the words in which it says how far its work has got.
//!
//! Each timeline has two words. Its stream raises one itself, which is quickest. The reactor raises the other, for a mark that
//! lies inside a graph, for work that followed another device and so may have been lost, and for a driver that cannot.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use memmap2::MmapRaw;

use super::message::{Message, Serial};
use super::socket;
use crate::allocator::{Held, Shareable, ShareableId};
use crate::driver::{EventKind, HostMapping, shared_file};
use crate::error::{Error, Result};
use crate::id::HostAddress;
use crate::primitives::Mutex;
use crate::queue::Queue;
use crate::reactor::stepping;
use crate::stream::Device;
use crate::sync::{Listener, Threshold, Words};
use crate::timeline::{Mark, Points, TimelineIndex};
use crate::wait::Deadline;

/// Enough for 8,191 streams at once.
pub const WORDS_BYTES: usize = 128 << 10;

/// It is set when the wire can send nothing more, not even that news. The socket must stay open, since its end frees loans.
pub const BROKEN_WORD: usize = 0;

/// How many bits of a word that the reactor raises say how far into its tick a graph has got.
const PART_BITS: u32 = 20;

/// The socket closes with the last owner of this, which tells the peer that nothing of its own is being read.
pub struct Wire {
    pub device: Device,
    socket: Arc<UnixStream>,
    words: Arc<Words>,
    pinned: Option<(HostMapping, Held)>,
    /// It is held across calls that can block, so the reader never takes it.
    state: Mutex<State>,
    /// The streams' own writes to the words.
    writes: Mutex<Points>,
    /// After a message has been lost, no later one may be believed.
    broken: OnceLock<Error>,
}

#[derive(Default)]
struct State {
    /// The first of each timeline's two words.
    words: HashMap<TimelineIndex, usize>,
    /// The allocations that the peer has.
    sent: HashSet<ShareableId>,
    serials: u64,
}

impl Wire {
    pub fn open(device: &Device, socket: Arc<UnixStream>) -> Result<Arc<Self>> {
        let file = shared_file::create(WORDS_BYTES)?;
        let words = Words::new(MmapRaw::map_raw(&file).map_err(socket::failure)?);
        let (pool, address) = (device.pinned_pool(), HostAddress::of(words.all().as_ptr().cast_mut()));
        // SAFETY: the words are kept until they have been unregistered.
        let register = || unsafe { device.context().driver().register_host(address, WORDS_BYTES) };
        let pinned = Some(pool.obtain(WORDS_BYTES, Deadline::Never, || pool.hold(WORDS_BYTES, register))?);
        let wire = Self {
            device: device.clone(),
            socket,
            words,
            pinned,
            state: Mutex::default(),
            writes: Mutex::default(),
            broken: OnceLock::new(),
        };
        // A peer that has gone already may have left messages.
        _ = wire.send_with(Message::Hello { device: device.info().uuid }, Some(file.as_fd()));
        Ok(Arc::new(wire))
    }

    pub fn send(&self, message: Message) -> Result<()> {
        self.send_with(message, None)
    }

    fn send_with(&self, message: Message, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
        self.device.context().process().check()?;
        self.check()?;
        socket::send(&self.socket, message, descriptor).inspect_err(|error| self.fail(error.clone()))
    }

    pub fn check(&self) -> Result<()> {
        self.broken.get().cloned().map_or(Ok(()), Err)
    }

    /// For a caller that must not block, once `after` is over.
    pub fn send_after(self: Arc<Self>, after: Points, message: Message) {
        self.device.clone().context().janitor().after(after, move || self.send(message).or(Ok(())));
    }

    /// Tells the peer that it waits in vain.
    pub fn fail(&self, error: Error) {
        _ = self.broken.set(error);
        self.words.all()[BROKEN_WORD].store(1, SeqCst);
    }

    /// Passes on a fault, if a stream has a word still to raise.
    pub fn check_health(&self) {
        let is_owing = !self.writes.lock().are_finished();
        if let Some(Err(fault @ Error::Fault { .. })) = is_owing.then(|| self.device.context().driver().check_health())
        {
            self.fail(fault);
        }
    }

    pub fn next_serial(&self) -> Serial {
        let mut state = self.state.lock();
        state.serials += 1;
        Serial(state.serials)
    }

    /// Sends an allocation, unless the peer has it.
    pub fn introduce(self: &Arc<Self>, allocation: &Shareable) -> Result<()> {
        let (id, mut state) = (allocation.id, self.state.lock());
        if !state.sent.contains(&id) {
            let message = Message::Allocation { id, bytes: allocation.raw.extent.bytes };
            self.send_with(message, Some(allocation.export()?.as_fd()))?;
            state.sent.insert(id);
            allocation.drop_when_freed(Obituary(Arc::downgrade(self), id));
        }
        Ok(())
    }

    /// Where the peer will see that the work on `queue` so far has finished.
    pub fn promise_tail(self: &Arc<Self>, queue: &Queue) -> Result<Threshold> {
        let mut state = self.state.lock();
        let (word, (mapping, _)) = (state.words_of(queue.timeline())?, self.pinned.as_ref().expect("it is open"));
        if queue.followed_peers().are_finished() {
            // With the lock held, a stream's values rise in the order that they are queued.
            let (value, address) = (queue.tick().count(), mapping.device.byte_add(word * size_of::<u64>()));
            // SAFETY: the queue keeps its stream alive, and the word stays pinned until the write has run.
            if unsafe { queue.context().driver().announce_at(queue.raw(), address, value) }? {
                self.writes.lock().insert(queue.tick());
                return Ok(Threshold { word, value });
            }
        }
        drop(state);
        self.promise(&queue.mark(EventKind::Plain)?)
    }

    /// Where the peer will see that `mark` has been reached.
    fn promise(self: &Arc<Self>, mark: &Arc<Mark>) -> Result<Threshold> {
        let (word, (count, part)) = (self.state.lock().words_of(mark.point().timeline())? + 1, mark.rank());
        let last_part = (1 << PART_BITS) - 1;
        let Some(mark) =
            (if part < last_part || !mark.is_partial() { Some(mark.clone()) } else { mark.point().mark()? })
        else {
            return Ok(Threshold { word, value: 0 });
        };
        let (wire, awaited, value) = (self.clone(), mark.clone(), count << PART_BITS | part.min(last_part) as u64);
        let raise = move || {
            let is_reached = awaited.poll().inspect_err(|error| wire.fail(error.clone()))?;
            Ok(is_reached.then(|| _ = wire.words.all()[word].fetch_max(value, SeqCst)))
        };
        mark.in_turn(stepping(raise))?.detach();
        Ok(Threshold { word, value })
    }
}

impl State {
    fn words_of(&mut self, timeline: TimelineIndex) -> Result<usize> {
        let next = 2 * (self.words.len() + 1);
        let word =
            Some(*self.words.entry(timeline).or_insert(next)).filter(|word| word * size_of::<u64>() < WORDS_BYTES);
        word.ok_or_else(|| Error::unavailable("another stream for the link", "8,191 have used it; open another link"))
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let (context, writes) = (self.device.context(), std::mem::take(self.writes.get_mut()));
        let (socket, driver, words) = (self.socket.clone(), context.driver().clone(), self.words.clone());
        let Some((mapping, held)) = self.pinned.take().filter(|_| context.process().is_current()) else { return };
        // The peer takes the socket's end for the end of our words.
        context.janitor().soon_after(writes.clone(), move || socket.shutdown(Shutdown::Both).or(Ok(())));
        // Memory that is still registered must stay mapped, so a failure leaks it.
        let (held, mut words) = (held.leaving(), ManuallyDrop::new(Some(words)));
        context.janitor().block_after(writes, move || {
            let _until_unpinned = &held;
            // SAFETY: the janitor has waited for every write to the words.
            unsafe { driver.unregister_host(mapping.host) }.map(|()| *words = None)
        });
    }
}

/// Tells the peer, when dropped, that an allocation has been freed.
struct Obituary(Weak<Wire>, ShareableId);

impl Drop for Obituary {
    fn drop(&mut self) {
        if let Some(wire) = self.0.upgrade() {
            wire.state.lock().sent.remove(&self.1);
            _ = wire.send(Message::Freed(self.1));
        }
    }
}

/// Passes on the layers of one pass.
pub struct Herald {
    pub wire: Arc<Wire>,
    pub pass: Serial,
}

impl Listener for Herald {
    fn note_layer(&self, mark: &Arc<Mark>, queue: Option<&Queue>) {
        let Self { wire, pass } = self;
        match queue.map_or_else(|| wire.promise(mark), |queue| wire.promise_tail(queue)) {
            Ok(ready) => _ = wire.send(Message::Layer { pass: *pass, ready }),
            Err(error) => wire.fail(error),
        }
    }
}

impl Drop for Herald {
    fn drop(&mut self) {
        _ = self.wire.send(Message::EndOfPass(self.pass));
    }
}

impl fmt::Debug for Herald {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Herald").field(&self.pass).finish()
    }
}
