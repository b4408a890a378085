//! Borrowing another library's memory, for some calls.

use std::fmt;

use bytemuck::Pod;

use crate::buffer::{Ownership, Span, View, ViewMut};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::stream::Stream;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Gives views of another library's memory, inside [`Stream::borrow_memory`]. They are tracked on every stream, like those of a buffer.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// # let theirs = stream.alloc_zeroed::<u32>(4)?;
/// # let address = theirs.address();
/// stream.borrow_memory(|scope| {
///     // SAFETY: the library has four words there, and uses them only on this stream.
///     let mut words = unsafe { scope.write::<u32>(address, 4) }?;
///     stream.fill(&mut words, 7)
/// })?;
/// # assert_eq!(stream.download(&theirs)?, [7; 4]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct MemoryScope<'a> {
    stream: &'a Stream,
    spans: boxcar::Vec<Span>,
}

impl<'a> MemoryScope<'a> {
    pub(super) fn run<R, E: From<Error>>(stream: &'a Stream, work: impl FnOnce(&Self) -> Result<R, E>) -> Result<R, E> {
        stream.device().enter()?;
        let mut scope = Self { stream, spans: boxcar::Vec::new() };
        let outcome = work(&scope);
        let given_back = scope.give_back();
        outcome.and_then(|result| Ok(given_back.map(|()| result)?))
    }

    /// Borrows `len` elements for reading. An address that is not aligned for `T` is refused.
    ///
    /// # Safety
    /// They must be memory of the stream's device. Work that writes or frees them must come before this point of the stream, or
    /// after the scope's end.
    pub unsafe fn read<T: Pod>(&self, address: DeviceAddress, len: usize) -> Result<View<'_, T>> {
        self.borrow::<T>(address, len).map(|span| View::new(span.region()))
    }

    /// Borrows `len` elements for reading and writing.
    ///
    /// # Safety
    /// As for [`read`](Self::read), and the same holds for work that reads them.
    pub unsafe fn write<T: Pod>(&self, address: DeviceAddress, len: usize) -> Result<ViewMut<'_, T>> {
        self.borrow::<T>(address, len).map(|span| ViewMut::new(span.region()))
    }

    fn borrow<T: Pod>(&self, address: DeviceAddress, len: usize) -> Result<&Span> {
        let span = super::adopted::span::<T>(self.stream, address, len, Ownership::Borrowed, ())?;
        Ok(&self.spans[self.spans.push(span)])
    }

    /// Orders the stream after all the work on what was borrowed. If it cannot be, the host waits in its place.
    fn give_back(&mut self) -> Result<()> {
        let mut work = Points::default();
        std::mem::take(&mut self.spans).into_iter().for_each(|mut span| work.merge(&span.tracker.finish(None)));
        work.retain(|point| !self.stream.queue().follows(point));
        self.stream.queue().follow_all(&work).or_else(|_| work.wait(Deadline::Never))
    }
}

/// For work that was queued before a panic.
impl Drop for MemoryScope<'_> {
    fn drop(&mut self) {
        _ = self.give_back();
    }
}

impl fmt::Debug for MemoryScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryScope").field("stream", self.stream).field("borrows", &self.spans.count()).finish()
    }
}
