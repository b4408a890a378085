//! Read-only memory with many owners.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::owned::{Buffer, Memory};
use super::region::Region;
use super::span::Span;
use super::view::readable_methods;
use super::view::sealed::Reads;
use crate::driver::Extent;
use crate::error::Result;
use crate::stream::Stream;

/// Elements of a buffer that can only be read, and that any number of owners share: a model's
/// weights, cut from one blob. The memory is freed with the last slice.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let blob = stream.upload(&[1.0f32, 2.0, 3.0])?.into_shared();
/// let (weights, bias) = (blob.slice(..2)?, blob.slice(2..)?);
/// drop(blob);
/// assert_eq!(stream.download(&bias)?, [3.0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedSlice<T> {
    span: Arc<Span>,
    extent: Extent,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod, M: Memory> Buffer<T, M> {
    /// Gives up writing, so that the buffer can have many owners.
    pub fn into_shared(self) -> SharedSlice<T> {
        SharedSlice { extent: self.span.extent, span: Arc::new(self.span), element: PhantomData }
    }
}

impl<T: Pod> SharedSlice<T> {
    readable_methods!();

    /// Another owner, of some of these elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.over(self.region().slice::<T>(range)?.extent))
    }

    /// Another owner, of the same bytes as another type, if their length and address suit it.
    pub fn cast<U: Pod>(&self) -> Result<SharedSlice<U>> {
        self.region().check_cast::<U>().map(|()| self.over(self.extent))
    }

    /// As [`Buffer::record_stream`], for the whole buffer that this was cut from.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.span.record_stream(stream)
    }

    fn over<U>(&self, extent: Extent) -> SharedSlice<U> {
        SharedSlice { span: self.span.clone(), extent, element: PhantomData }
    }
}

impl<T> Reads<T> for SharedSlice<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        Region { extent: self.extent, ..self.span.region() }
    }
}

impl<T: Pod> fmt::Debug for SharedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("SharedSlice", f)
    }
}
