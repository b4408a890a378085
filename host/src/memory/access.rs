//! What operations take as operands, and the one path by which work on them is queued.

use std::convert::Infallible;
use std::ops::{Bound, Range, RangeBounds};

use super::tracker::Tracker;
use crate::driver::{Access, Extent, Location, Place};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::queue::Queue;
use crate::timeline::Point;

/// Memory that GPU work can read: a buffer of any kind, a part, a view or a shared slice.
///
/// ```
/// use tidegate::{Readable, Result, Stream};
///
/// fn first(stream: &Stream, numbers: &impl Readable<u32>) -> Result<u32> {
///     Ok(stream.download(numbers)?[0])
/// }
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let numbers = stream.upload(&[4, 5, 6])?;
/// assert_eq!(first(&stream, &numbers)? + first(&stream, &numbers.view(1..)?)?, 9);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub trait Readable<T>: sealed::Reads<T> {
    /// How many elements there are.
    #[inline]
    fn len(&self) -> usize {
        self.region().extent.bytes / size_of::<T>()
    }

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Memory that GPU work can write, given `&mut` to it: a buffer of any kind, a part or a mutable view.
pub trait Writable<T>: Readable<T> + sealed::Writes<T> {}

impl<T, R: sealed::Reads<T>> Readable<T> for R {}
impl<T, W: sealed::Writes<T>> Writable<T> for W {}

/// These name the element type, or another crate could implement the traits above for its own.
pub(super) mod sealed {
    use super::Region;

    pub trait Reads<T> {
        fn region(&self) -> Region<'_>;
    }

    pub trait Writes<T>: Reads<T> {}

    impl<T, R: Reads<T>> Reads<T> for &R {
        #[inline]
        fn region(&self) -> Region<'_> {
            R::region(self)
        }
    }

    impl<T, R: Reads<T>> Reads<T> for &mut R {
        #[inline]
        fn region(&self) -> Region<'_> {
            R::region(self)
        }
    }

    impl<T, W: Writes<T>> Writes<T> for &mut W {}
}

/// Borrowed bytes of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    pub(crate) extent: Extent,
    pub(crate) place: Place,
    /// Where the allocation that it lies in begins.
    pub(crate) allocation: DeviceAddress,
    /// None on the untracked route.
    pub(super) tracker: Option<&'a Tracker>,
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn of<T>(memory: &'a impl Readable<T>) -> Self {
        memory.region()
    }

    #[inline]
    pub(crate) fn read(self) -> Operand<'a> {
        Operand { region: self, access: Access::Read }
    }

    /// The caller must have had `&mut` to something writable.
    #[inline]
    pub(crate) fn write(self) -> Operand<'a> {
        Operand { region: self, access: Access::Write }
    }

    /// Where its byte `offset` is.
    pub(crate) fn location(self, offset: usize) -> Location {
        Location { place: self.place, address: self.extent.start.byte_add(offset) }
    }

    /// Some of its elements.
    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = within(range, self.extent.bytes / size_of::<T>())?;
        let extent =
            Extent { start: self.extent.start.byte_add(start * size_of::<T>()), bytes: (end - start) * size_of::<T>() };
        Ok(Self { extent, ..self })
    }

    /// Fails unless the bytes are a whole number of aligned `U`s.
    pub(super) fn check_cast<U>(self) -> Result<()> {
        const { super::element::check_element::<U>() };
        let Extent { start, bytes } = self.extent;
        if bytes.is_multiple_of(size_of::<U>()) && start.get().is_multiple_of(align_of::<U>() as u64) {
            return Ok(());
        }
        let (name, size, alignment) = (std::any::type_name::<U>(), size_of::<U>(), align_of::<U>());
        Err(Error::invalid(format!(
            "{bytes} bytes at {start} cannot be cast to {name}, of size {size} and alignment {alignment}"
        )))
    }
}

pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len { Ok(start..end) } else { Err(Error::OutOfBounds { start, end, len }) }
}

/// A region, and what some work does to it.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) access: Access,
}

impl Operand<'_> {
    /// Orders `queue` after the work that conflicts with this.
    #[inline(always)]
    pub(super) fn order(self, queue: &Queue) -> Result<()> {
        let Some(tracker) = self.region.tracker else { return Ok(()) };
        tracker.order(queue, self.access)
    }

    /// Notes that the work was queued at `point`.
    #[inline(always)]
    pub(super) fn note(self, point: Point) {
        if let Some(tracker) = self.region.tracker {
            tracker.note(point, self.access);
        }
    }
}

/// All the operands of some work. `S` is its signature, if it is a kernel.
///
/// They are visited, because a chain with an iterator for each argument costs more than the tracking.
pub trait Operands<S = ()> {
    fn try_each<E>(&self, visit: impl FnMut(Operand<'_>) -> Result<(), E>) -> Result<(), E>;

    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(Operand<'_>)) {
        let Ok(()) = self.try_each::<Infallible>(|operand| {
            visit(operand);
            Ok(())
        });
    }
}

impl<const N: usize> Operands for [Operand<'_>; N] {
    #[inline(always)]
    fn try_each<E>(&self, visit: impl FnMut(Operand<'_>) -> Result<(), E>) -> Result<(), E> {
        self.iter().copied().try_for_each(visit)
    }
}

/// Orders `queue` after the work that conflicts with `operands`, lets `work` queue on it, and notes
/// the use. The caller has checked that the operands' devices are ones that `work` can reach.
#[inline(always)]
pub fn submit<S>(queue: &Queue, operands: &impl Operands<S>, work: impl FnOnce() -> Result<()>) -> Result<()> {
    queue.context().process().check()?;
    queue.refuse_capture()?;
    operands.try_each(
        #[inline(always)]
        |operand| operand.order(queue),
    )?;
    // Work that fails may have queued part of itself.
    let outcome = work();
    let point = queue.tick();
    operands.each(|operand| operand.note(point));
    outcome
}
