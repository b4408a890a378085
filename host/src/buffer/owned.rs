//! Typed, owned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::region::Region;
use super::span::Span;
use super::view::sealed::{Reads, Writes};
use super::view::{ViewMut, readable_methods};
use super::{MatrixLayout, MatrixMut};
use crate::error::{Refused, Result};
use crate::stream::Stream;

/// Elements in memory that a GPU can reach, and the record of the work that uses them.
///
/// Passing `&buffer` to a stream is a read, and `&mut buffer` a write. On any stream and from any
/// thread, tidegate adds the waits that are missing and none that are not. Dropping a buffer never
/// waits: its memory is used again only after its work.
///
/// `M` is where the memory is: [`OnDevice`], [`Pinned`](crate::Pinned) on the host, or
/// [`HostAccessible`](crate::HostAccessible).
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (upload, compute) = (device.stream()?, device.stream()?);
///
/// let x = upload.upload(&[1.0f32, 2.0])?;
/// let mut y = compute.alloc::<f32>(x.len())?;
/// compute.copy(&x, &mut y)?; // waits for the upload by itself
/// drop(x);                   // reused only once `compute` has read it
/// # assert_eq!(upload.download(&y)?, [1.0, 2.0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Buffer<T, M: Memory = OnDevice> {
    /// First, so that any window on the memory is dropped before the memory is.
    pub(crate) memory: M,
    pub(crate) span: Span,
    element: PhantomData<fn() -> T>,
}

/// A kind of memory that a [`Buffer`] can be in.
pub trait Memory: Sealed + Clone + Send + Sync + 'static {}

pub trait Sealed {}

/// Device memory, which the host reaches only by copying.
#[derive(Clone, Copy, Debug)]
pub struct OnDevice(pub(crate) ());

impl Sealed for OnDevice {}
impl Memory for OnDevice {}

impl<T: Pod, M: Memory> Buffer<T, M> {
    /// `span` must be a whole number of aligned `T`s, in memory of the kind `memory`.
    #[inline]
    pub(crate) fn new(span: Span, memory: M) -> Self {
        Self { span, memory, element: PhantomData }
    }

    readable_methods!();

    /// Borrows some elements for writing. They are tracked together with the rest, so for work on
    /// two streams side by side, use [`split_off`](Self::split_off).
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Region::of(self).slice::<T>(range).map(ViewMut::new)
    }

    /// As [`matrix`](Self::matrix), for writing.
    pub fn matrix_mut(&mut self, rows: usize, columns: usize) -> Result<MatrixMut<'_, T>> {
        let [shape, strides] = MatrixLayout::dense(rows, columns, self.len())?;
        MatrixMut::strided(self, shape, strides)
    }

    /// The same bytes as another type, if their length and address suit it.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U, M>, Refused<Self>> {
        match self.region().check_cast::<U>() {
            Ok(()) => Ok(Buffer::new(self.span, self.memory)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// A view that operations neither wait for nor note.
    ///
    /// # Safety
    /// The caller orders all work through the view against every other use of these bytes, the uses
    /// that came before this call included; a new buffer is ready on the stream that allocated it. If
    /// such work on any other stream may be unfinished when the buffer is dropped, the caller passes
    /// that stream to [`record_stream`](Self::record_stream) first.
    pub unsafe fn untracked(&self) -> ViewMut<'_, T> {
        if let Some(home) = self.span.home {
            self.span.tracker.record_stream(home);
        }
        // SAFETY: the contract is the same.
        ViewMut::new(unsafe { self.region().untracked() })
    }

    /// Withholds the memory, once the buffer is dropped, until the work that `stream` has by then has
    /// finished. Through a part, it withholds the whole allocation.
    ///
    /// Work queued on a stream's raw handle is covered only while a [`Stream`] for it lives, so keep an
    /// adopted stream until the buffer has been dropped.
    ///
    /// Only work that goes by [`untracked`](Self::untracked) or by a raw address needs this.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.span.record_stream(stream)
    }
}

impl<T, M: Memory> Reads<T> for Buffer<T, M> {
    #[inline(always)]
    fn region(&self) -> Region<'_> {
        self.span.region()
    }
}

impl<T: Pod, M: Memory> Writes<T> for Buffer<T, M> {}

impl<T: Pod, M: Memory> fmt::Debug for Buffer<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Buffer", f)
    }
}
