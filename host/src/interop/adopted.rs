//! Another library's memory, as a span.

use std::sync::Arc;

use bytemuck::Pod;

use crate::allocator::{Allocation, Storage};
use crate::buffer::{Ownership, Span, bytes_of};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::stream::Stream;
use crate::timeline::{Context, Points};

/// `len` elements that are ready after the work on `stream` so far, and that `owner` keeps allocated.
pub fn span<T: Pod>(
    stream: &Stream,
    start: DeviceAddress,
    len: usize,
    ownership: Ownership,
    owner: impl Send + 'static,
) -> Result<Span> {
    let bytes = bytes_of::<T>(len)?;
    let owner = Box::new(Owner { context: stream.device().context().clone(), owner: Mutex::new(owner) }).into();
    let span = Span::on(stream, Allocation { start, inherited: stream.queue().tail().into(), owner }, bytes).foreign();
    span.tracker.with_foreign(|uses| uses.ownership = ownership);
    span.region().check_cast::<T>().map(|()| span)
}

struct Owner<O> {
    context: Arc<Context>,
    /// Locked only so that the owner need not be `Sync`.
    owner: Mutex<O>,
}

impl<O: Send + 'static> Storage for Owner<O> {
    fn release(self: Box<Self>, after: Points) {
        if !std::mem::needs_drop::<O>() {
            return;
        }
        let (driver, mut owner) = (self.context.driver().clone(), Some(self.owner));
        self.context.reclaimer().after(after, move || {
            let _context = driver.lend_context();
            drop(owner.take());
            Ok(())
        });
    }
}
