//! Memory in a group whose uses are all another library's.

use std::fmt;

use super::{QueuedWork, Reuse};
use crate::allocator::{Allocation, Owner};
use crate::buffer::bytes_of;
use crate::driver::Extent;
use crate::error::Result;
use crate::sleep::MemoryGroup;
use crate::stream::{Device, Stream};
use crate::timeline::Point;
use crate::wait::Deadline;

/// As a [`RawAllocation`](super::RawAllocation) under PyTorch's rule, in a memory group. Dropping it without `free` leaks it.
pub struct GroupAllocation {
    owner: Owner,
    extent: Extent,
    /// Names the queue that it was allocated on.
    home: Point,
}

impl GroupAllocation {
    /// As [`Stream::alloc`] inside [`MemoryGroup::run`]. `stream` must be of the group's device.
    pub fn allocate(group: &MemoryGroup, stream: &Stream, bytes: usize) -> Result<Self> {
        let (queue, bytes) = (Reuse::AsInPyTorch.home(stream), bytes_of::<u8>(bytes.max(1))?);
        let Allocation { start, owner, .. } =
            group.device().allocators()?.allocate_in(group.group(), queue, bytes, Deadline::Never)?;
        Ok(Self { owner, extent: Extent { start, bytes }, home: queue.start() })
    }

    /// Where it is.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// As [`RawAllocation::free`](super::RawAllocation::free).
    pub fn free(self, device: &Device, recorded: Option<&QueuedWork>) {
        self.owner.release(self.extent, Reuse::AsInPyTorch.work_before(self.home, device, recorded));
    }
}

impl fmt::Debug for GroupAllocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupAllocation").field(&self.extent).finish()
    }
}

/// Has each sleep of `group` wait for all the work that `stream` has by then.
pub fn record_stream_for_group(group: &MemoryGroup, stream: &Stream) {
    group.group().record_stream(stream.queue().start());
}
