//! Reading a borrowed buffer later, from another thread or on another stream.
//!
//! A future can be forgotten, which ends its borrow without stopping its task. So the task owns the buffer as a graph would,
//! and each of its copies is a replay. The copies wait for nothing on the device: the host has seen the buffer's writes finish.

use std::sync::Arc;

use super::access::{Region, Tracking};
use super::pinned::PinnedBuffer;
use super::replays::{Replays, Tie};
use super::route::Route;
use super::temporary::Stage;
use crate::driver::{Access, Location, Process};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::stream::Stream;

/// The right to copy from a buffer, which ends when this is dropped.
pub struct Lien {
    source: Lender,
    process: Process,
}

/// What a task copies from, for as long as the lien lasts.
#[derive(Clone)]
pub struct Lender {
    /// Locked while a copy is queued.
    replays: Arc<Mutex<Option<Arc<Replays>>>>,
    start: Location,
    is_reachable: bool,
}

impl Region<'_> {
    /// The same bytes, for work that neither waits for other uses nor is noted.
    ///
    /// # Safety
    /// As for [`Buffer::untracked`](crate::Buffer::untracked).
    pub(crate) unsafe fn untracked(self) -> Self {
        Self { tracking: Tracking::None, ..self }
    }
}

impl Lien {
    /// Whether a borrow of `region` keeps its values as they are. It does not stop a graph, nor untracked work.
    pub fn keeps_values(region: Region<'_>) -> bool {
        region.is_tracked() && region.tracker.check_lendable(Access::Read).is_ok()
    }

    pub fn on(region: Region<'_>, stream: &Stream) -> Result<Self> {
        let context = stream.device().context();
        region.check_settled()?;
        let is_reachable = region.open_to(context)?;
        let (replays, access) = (Replays::new(context.process()), region.is_tracked().then_some(Access::Read));
        region.tracker.tie(Tie::new(&replays, access, Stage::default()));
        let source = Lender { replays: Arc::new(Mutex::new(Some(replays))), start: region.location(0), is_reachable };
        Ok(Self { source, process: context.process() })
    }

    pub fn source(&self) -> Lender {
        self.source.clone()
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
        let (queue, replays) = (stream.queue(), self.replays.lock());
        let replays = replays.as_ref().ok_or(Error::Abandoned)?;
        let from = Location { address: self.start.address.byte_add(offset), ..self.start };
        // SAFETY: the tie keeps the source, both ends are long enough, and the target has been ordered. The source can be
        // written meanwhile only if the future has been forgotten, and then nobody reads the result.
        let copy = || unsafe { queue.context().driver().copy(queue.origin(), from, to.location(0), to.extent.bytes) };
        let outcome = Route::now(queue, &[to.write()], copy);
        replays.note(queue.tick(), Vec::new());
        outcome
    }
}

impl Drop for Lien {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.source.replays.lock().take().inspect(|replays| replays.note_dropped());
        }
    }
}
