//! Reading a borrowed buffer later, from another thread or on another stream.
//!
//! A future can be forgotten, which ends its borrow without stopping its task. So a lien also keeps the memory, as a graph
//! does that is never replayed. Its copies wait for nothing on the device, and the buffer learns of them when it ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::access::{Region, Tracking};
use super::pinned::PinnedBuffer;
use super::replays::{Replays, Tie};
use super::route::Route;
use super::temporary::Stage;
use crate::driver::{Access, Location, Process};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::{Mutex, global};
use crate::stream::Stream;
use crate::timeline::Points;

/// The right to copy from a buffer, which ends when this is dropped.
pub struct Lien<'a> {
    region: Region<'a>,
    source: Lender,
    keeper: Arc<Keeper>,
}

/// What a task copies from, for as long as the lien lasts.
#[derive(Clone)]
pub struct Lender {
    /// The copies so far, or None once the lien has ended. It is locked while one is queued.
    copies: Arc<Mutex<Option<Points>>>,
    start: Location,
    is_reachable: bool,
}

/// Keeps one buffer's memory. Its liens share this, since thousands of ties would slow every use of the buffer.
struct Keeper {
    buffer: BufferKey,
    graph: Arc<Replays>,
    process: Process,
}

/// Where a buffer's tracker is, which cannot change while it is borrowed, and where its allocation is. After a lien has been
/// forgotten, another buffer may get the first, but never the second.
type BufferKey = (usize, DeviceAddress);

global!(static KEEPERS: Mutex<BTreeMap<BufferKey, Weak<Keeper>>>);

impl Region<'_> {
    /// The same bytes, for work that neither waits for other uses nor is noted.
    ///
    /// # Safety
    /// As for [`Buffer::untracked`](crate::Buffer::untracked).
    pub(crate) unsafe fn untracked(self) -> Self {
        Self { tracking: Tracking::None, ..self }
    }
}

impl<'a> Lien<'a> {
    /// Whether a borrow of `region` keeps its values as they are. It does not stop a graph, nor untracked work.
    pub fn keeps_values(region: Region<'_>) -> bool {
        region.is_tracked() && region.tracker.check_lendable(Access::Read).is_ok()
    }

    /// For copies by the device of `stream`. If the region is on that device, this calls no driver.
    pub fn on(region: Region<'a>, stream: &Stream) -> Result<Self> {
        let context = stream.device().context();
        region.check_settled()?;
        let (is_reachable, copies) = (region.open_to(context)?, Arc::new(Mutex::new(Some(Points::default()))));
        let source = Lender { copies, start: region.location(0), is_reachable };
        Ok(Self { region, source, keeper: Keeper::of(region, context.process()) })
    }

    pub fn source(&self) -> Lender {
        self.source.clone()
    }
}

impl Drop for Lien<'_> {
    fn drop(&mut self) {
        if self.keeper.process.is_current() {
            let copies = self.source.copies.lock().take().unwrap_or_default();
            copies.iter().for_each(|copy| self.region.tracker.note_beside_others(copy, Access::Read));
        }
    }
}

impl Lender {
    /// Queues a copy of the bytes from `offset` on, which must be enough to fill `to`. The writes before the lien must have
    /// finished.
    pub fn copy(&self, stream: &Stream, offset: usize, to: &mut PinnedBuffer<u8>) -> Result<()> {
        if self.is_reachable {
            return self.copy_directly(stream, offset, Region::of(to));
        }
        let relay = stream.try_alloc::<u8>(to.len())?;
        self.copy_directly(stream, offset, Region::of(&relay)).and_then(|()| stream.copy(&relay, to))
    }

    fn copy_directly(&self, stream: &Stream, offset: usize, to: Region<'_>) -> Result<()> {
        let (queue, mut copies) = (stream.queue(), self.copies.lock());
        let copies = copies.as_mut().ok_or(Error::Abandoned)?;
        let from = Location { address: self.start.address.byte_add(offset), ..self.start };
        // SAFETY: the lien keeps the source, both ends are long enough, and the target has been ordered. The source can be
        // written meanwhile only if the future has been forgotten, and then nobody reads the result.
        let copy = || unsafe { queue.context().driver().copy(queue.origin(), from, to.location(0), to.extent.bytes) };
        let outcome = Route::now(queue, &[to.write()], copy);
        copies.insert(queue.tail());
        outcome
    }
}

impl Keeper {
    fn of(region: Region<'_>, process: Process) -> Arc<Self> {
        let (buffer, mut keepers) = ((std::ptr::from_ref(region.tracker).addr(), region.allocation), KEEPERS.lock());
        keepers.get(&buffer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let keeper = Arc::new(Self { buffer, graph: Replays::new(process), process });
            region.tracker.tie(Tie::new(&keeper.graph, None, Stage::default()));
            keepers.insert(buffer, Arc::downgrade(&keeper));
            keeper
        })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.graph.note_dropped();
            // A new lien may have come meanwhile, with a keeper of its own.
            let mut keepers = KEEPERS.lock();
            if keepers.get(&self.buffer).is_some_and(|keeper| keeper.strong_count() == 0) {
                keepers.remove(&self.buffer);
            }
        }
    }
}
