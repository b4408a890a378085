//! Reading a borrowed buffer later, from another thread or on another stream.
//!
//! The copies wait for nothing on the device, and the buffer learns of them when the read ends. A future can be forgotten,
//! which ends its borrow without stopping its task. So the buffer ends any read that is still open when it is freed.

use std::sync::Arc;

use super::pinned::PinnedBuffer;
use super::region::Region;
use super::submit::submit;
use super::tracker::Copies;
use crate::driver::{Access, Location, ProcessLocal};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::timeline::Points;

/// The right to copy from a buffer, which ends when this is dropped.
pub struct PendingRead<'a> {
    region: Region<'a>,
    source: ProcessLocal<ReadSource>,
}

/// What a task copies from, for as long as the read lasts.
#[derive(Clone)]
pub struct ReadSource {
    copies: Arc<Copies>,
    start: Location,
    is_reachable: bool,
}

impl<'a> PendingRead<'a> {
    /// Whether a borrow of `region` keeps its values as they are. It does not stop a graph, a sleep, nor untracked work.
    pub fn keeps_values(region: Region<'_>) -> bool {
        region.is_tracked() && region.tracker.check_lendable(Access::Read).is_ok() && region.tracker.group().is_none()
    }

    /// For copies by the device of `stream`. If the region is on that device, this calls no driver.
    pub fn of(region: Region<'a>, stream: &Stream) -> Result<Self> {
        let context = stream.device().context();
        region.check_settled()?;
        let (is_reachable, copies) = (region.open_to(context)?, Arc::new(Copies::new(Some(Points::default()))));
        region.tracker.add_pending_read(&copies);
        let source = ReadSource { copies, start: region.location(0), is_reachable };
        Ok(Self { region, source: ProcessLocal::new(source) })
    }

    pub fn source(&self) -> ReadSource {
        ReadSource::clone(&self.source)
    }
}

impl Drop for PendingRead<'_> {
    fn drop(&mut self) {
        let Ok(source) = self.source.get() else { return };
        let copies = source.copies.lock().take().unwrap_or_default();
        copies.iter().for_each(|copy| self.region.tracker.note_beside_others(copy, Access::Read));
    }
}

impl ReadSource {
    /// Queues a copy of the bytes from `offset` on, which must be enough to fill `to`. The writes before the read must have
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
        // SAFETY: the source is not freed while the read is open, both ends are long enough, and the target has been ordered.
        // The source can be written meanwhile only if the future has been forgotten, and then nobody reads the result.
        let copy = || unsafe { queue.context().driver().copy(queue.origin(), from, to.location(0), to.extent.bytes) };
        let outcome = submit(queue, &[to.write()], copy);
        copies.insert(queue.tail());
        outcome
    }
}
