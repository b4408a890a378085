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

/// Takes over an allocation of the driver's, which is ready after `inherited`. Its library's own free could come in the middle of a
/// capture, and knows nothing of our streams.
///
/// # Safety
/// It must be `len` aligned elements of the stream's device, which nothing else will use or free.
#[cfg(any(feature = "cuda", feature = "cudarc"))]
pub unsafe fn take_over<T: Pod>(
    stream: &Stream,
    start: DeviceAddress,
    len: usize,
    inherited: Points,
) -> crate::Buffer<T> {
    struct Plain(Arc<Context>, DeviceAddress);

    impl Storage for Plain {
        fn release(self: Box<Self>, after: Points) {
            let (driver, start) = (self.0.driver().clone(), self.1);
            // SAFETY: the allocation is ours, and its work has finished.
            let free = move || if start == DeviceAddress::NULL { Ok(()) } else { unsafe { driver.free(start) } };
            self.0.reclaimer().block_after(after, free);
        }
    }

    let owner = Box::new(Plain(stream.device().context().clone(), start)).into();
    let span = Span::on(stream, Allocation { start, inherited, owner }, len * size_of::<T>()).foreign();
    crate::Buffer::new(span, crate::OnDevice(()))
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
        let mut owner = Some(self.owner);
        self.context.reclaimer().after(after, move || {
            drop(owner.take());
            Ok(())
        });
    }
}
