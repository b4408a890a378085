//! Sets of streams, and the work that they have queued.

use crate::allocator::MemorySpace;
use crate::driver::RawStream;
use crate::error::{Error, Result};
use crate::stream::{Device, Stream};
use crate::timeline::{Point, Points};
use crate::wait::Deadline;

/// Some streams, of any devices.
#[derive(Clone, Debug, Default)]
pub struct StreamSet(Points);

impl StreamSet {
    /// Adds one.
    pub fn insert(&mut self, stream: &Stream) {
        let queue = stream.queue();
        // In a green context the handle means that context's own default stream, which we cannot name later.
        let is_green = queue.raw() == RawStream::DEFAULT && queue.context().driver().is_in_green_context();
        self.0.insert(if is_green { queue.device_wide() } else { queue }.start());
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All that they have been given so far.
    pub fn work(&self) -> QueuedWork {
        QueuedWork(self.0.iter().filter_map(Point::stream_tail).collect())
    }
}

/// Work that was queued by some moment.
#[derive(Clone, Debug, Default)]
pub struct QueuedWork(pub(crate) Points);

impl QueuedWork {
    /// All that `stream` has been given so far.
    pub fn of(stream: &Stream) -> Self {
        Self(stream.queue().tail().into())
    }

    /// The work that keeps the free memory of `device` from being given back.
    pub fn on_free_memory(device: &Device) -> Self {
        Self(device.allocators().map(MemorySpace::unfinished).unwrap_or_default())
    }

    /// Whether it is already known to have ended. This calls no driver.
    pub fn is_over(&self) -> bool {
        self.0.iter().all(Point::is_over)
    }

    /// As `is_over`, after asking the driver.
    pub fn poll_over(&self) -> bool {
        self.0.refresh();
        self.is_over()
    }

    /// Blocks until it has finished, but for the part that a capture keeps us from asking about.
    pub fn wait(&self) -> Result<()> {
        let waitable = self.0.iter().filter(|point| !point.is_out_of_reach());
        match waitable.collect::<Points>().wait(Deadline::Never) {
            Err(Error::Capturing { .. }) => Ok(()),
            outcome => outcome,
        }
    }
}
