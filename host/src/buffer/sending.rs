//! What a link needs of buffers, to send and to receive them.

use bytemuck::Pod;

use super::in_graphs::{ReplayBan, ReplayLocks};
use super::owned::{Buffer, OnDevice};
use super::region::Region;
use super::span::Span;
use crate::allocator::{Allocation, Shareable};
use crate::driver::{Access, Place};
use crate::error::{Error, Result};
use crate::stream::Device;
use crate::timeline::{Points, Queue};

impl<T: Pod> Buffer<T> {
    pub(crate) fn shareable(&self) -> Result<&Shareable> {
        let advice =
            "only a buffer from `Source::Shareable`, or a part of one, can go to another process, and not an empty one";
        self.span.shareable().filter(|_| !self.is_empty()).ok_or_else(|| Error::invalid(advice))
    }

    /// Fails unless nothing else in this process can use any of its allocation.
    pub(crate) fn check_sole_owner(&self) -> Result<()> {
        match (self.span.is_all(), self.span.tracker.is_in_graph()) {
            (true, false) => Ok(()),
            (false, _) => Err(Error::invalid("a part cannot be handed over; join the parts first, or lend it")),
            (true, true) => Err(Error::invalid("a buffer cannot be handed over while a graph uses it")),
        }
    }

    /// Stops the graphs that write it from being replayed.
    pub(crate) fn ban_writing_graphs(&self) -> Vec<ReplayBan> {
        let entries = self.span.tracker.conflicts(Access::Read).into_iter();
        entries.filter(|entry| entry.has_conflict(Access::Read)).map(ReplayBan::on).collect()
    }

    /// Orders `queue` after the work that another process's `access` must follow, and returns that work. No graph that
    /// conflicts may be replayed again.
    pub(crate) fn order_before_sending(&self, queue: &Queue, access: Access) -> Result<Points> {
        queue.refuse_driver_capture()?;
        self.span.tracker.order(queue, access, &mut ReplayLocks::default())?;
        Ok(self.span.tracker.before_host(access))
    }
}

impl Buffer<u8> {
    /// A buffer that another process has written.
    pub(crate) fn received(device: &Device, allocation: Allocation, bytes: usize) -> Self {
        let buffer = Self::new(Span::new(allocation, bytes, Place::on(device.id()), None), OnDevice(()));
        device.context().driver().lend_for_writing(Region::of(&buffer).extent);
        buffer
    }
}
