//! Reading a borrowed buffer from another thread, later.
//!
//! A future can be forgotten, which ends its borrow without stopping its task. So the task owns the buffer as a graph would,
//! and each of its copies is a replay.

use std::sync::Arc;

use super::access::Region;
use super::pinned::PinnedBuffer;
use super::replays::{Replays, Tie};
use super::route::Route;
use super::temporary::Stage;
use super::turns::Turn;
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

impl Lien {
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
    /// Queues a copy of the bytes from `offset` on, which must be enough to fill `to`.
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
        let _turn = Turn::to_replay(replays)?;
        queue.follow_all(&replays.before_next()?)?;
        // SAFETY: the tie keeps the source, both ends are long enough, and both have been ordered.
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
