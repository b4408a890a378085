//! Tracking other libraries' memory as ours.

use std::sync::Arc;

use bytemuck::Pod;

use crate::allocator::{Allocation, Storage};
use crate::buffer::{Buffer, OnDevice, Span, bytes_of};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::stream::Stream;
use crate::timeline::{Context, Points};

impl Stream {
    /// Wraps `len` elements of device memory that `owner` keeps allocated. They are taken to be ready
    /// after the work queued on this stream so far. `owner` is dropped, on a background thread, once the
    /// buffer has been dropped and its work has finished.
    ///
    /// # Safety
    /// The elements must be memory of this stream's device that stays allocated while `owner` lives.
    /// From this point of the stream until `owner` is dropped, they may be used only through the buffer.
    pub unsafe fn adopt_memory<T: Pod>(
        &self,
        address: DeviceAddress,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        let foreign = Foreign { context: self.device().context().clone(), owner: Mutex::new(owner) };
        let allocation =
            Allocation { start: address, inherited: self.queue().tail().into(), owner: Box::new(foreign).into() };
        let span = Span::on(self, allocation, bytes).foreign();
        span.region().check_cast::<T>().map(|()| Buffer::new(span, OnDevice(())))
    }
}

struct Foreign<O> {
    context: Arc<Context>,
    /// Locked only so that the owner need not be `Sync`.
    owner: Mutex<O>,
}

impl<O: Send + 'static> Storage for Foreign<O> {
    fn release(self: Box<Self>, after: Points) {
        let mut owner = Some(self.owner);
        self.context.janitor().after(after, move || {
            drop(owner.take());
            Ok(())
        });
    }
}
