//! Borrowed bytes of a buffer, and what some work does to them.

use std::convert::Infallible;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::in_graphs::ReplayLocks;
use super::temporary::Temporary;
use super::tracker::Tracker;
use crate::allocator::Growable;
use crate::driver::{Access, Extent, Location, Place};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::timeline::{Context, Point, Queue};

/// Borrowed bytes of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    pub(crate) extent: Extent,
    pub(crate) place: Place,
    /// Where the allocation that it lies in begins.
    pub(crate) allocation: DeviceAddress,
    pub(crate) tracker: &'a Tracker,
    pub(crate) tracking: Tracking,
    /// Whether it is a kernel's argument that stands for all of a growable buffer.
    pub(crate) follows_length: bool,
    /// Set if a capture allocated it, and may have moved it since these addresses were read. They may be provisional.
    pub(crate) temporary: Option<&'a Temporary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tracking {
    /// The borrow rules keep conflicting uses of the buffer from being queued at once.
    Whole,
    /// Another thread may be queuing work on other bytes of the buffer.
    Split,
    None,
    /// As `None`, but its memory group must be awake, and is told of the work.
    OnlyGroup,
}

impl<'a> Region<'a> {
    #[inline(always)]
    pub(crate) fn is_tracked(self) -> bool {
        matches!(self.tracking, Tracking::Whole | Tracking::Split)
    }

    /// The same bytes, for work that neither waits for other uses nor is noted.
    ///
    /// # Safety
    /// As for [`Buffer::untracked`](crate::Buffer::untracked).
    pub(crate) unsafe fn untracked(self) -> Self {
        Self { tracking: if self.tracker.group().is_some() { Tracking::OnlyGroup } else { Tracking::None }, ..self }
    }

    /// The memory whose length it follows, if it does.
    pub(crate) fn followed(self) -> Option<Arc<Growable>> {
        self.follows_length.then(|| self.tracker.growable())?
    }

    /// Some of its elements, for a borrow that others may be used beside.
    pub(crate) fn part<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let tracking = if self.is_tracked() { Tracking::Split } else { self.tracking };
        Self { tracking, ..self }.slice::<T>(range)
    }

    /// With a temporary's present address.
    #[inline(always)]
    pub(crate) fn up_to_date(self) -> Self {
        let Some(temporary) = self.temporary else { return self };
        let (allocation, is_settled) = temporary.start();
        let extent =
            Extent { start: allocation.byte_add(self.extent.start.bytes_from(self.allocation)), ..self.extent };
        Self { extent, allocation, temporary: self.temporary.filter(|_| !is_settled), ..self }
    }

    /// Its first address, for a user who may keep it.
    #[inline(always)]
    pub(crate) fn disclose(self) -> DeviceAddress {
        self.temporary.inspect(|temporary| temporary.disclose());
        self.up_to_date().extent.start
    }

    /// Fails if only an unfinished capture may use it. Once this has passed, it never moves again.
    #[inline(always)]
    pub(crate) fn check_settled(self) -> Result<()> {
        self.temporary.map_or(Ok(()), |_| Err(Temporary::refusal()))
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

    /// Opens it to the context's device if it is a peer's. Returns whether that device can reach it.
    #[inline(always)]
    pub(crate) fn open_to(self, context: &Context) -> Result<bool> {
        if self.place.device == context.info().id {
            return Ok(true);
        }
        context.check_peer(self.place.device)?;
        self.check_settled()?;
        if self.place.on_host || self.extent.bytes == 0 {
            return Ok(true);
        }
        if let Some(group) = self.tracker.growable().map(|it| it.group().clone()).or_else(|| self.tracker.group()) {
            return group.open_to(context);
        }
        // SAFETY: the memory is borrowed, so it is live.
        unsafe { context.driver().open_peer_memory(self.place.device, self.extent) }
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

    /// How many bytes into the cache at `base` it begins.
    #[inline]
    pub(crate) fn offset_in(self, base: DeviceAddress) -> Result<usize> {
        let start = self.extent.start;
        if (self.allocation..=start).contains(&base) {
            return Ok(start.bytes_from(base));
        }
        Err(Error::invalid(format!("the page at {start} is not part of the cache at {base}")))
    }

    /// Which page it is, of those of `page_bytes` that start at `base`.
    #[inline]
    pub(crate) fn page_number(self, base: DeviceAddress, page_bytes: usize) -> Result<usize> {
        let (offset, Extent { start, bytes }) = (self.offset_in(base)?, self.extent);
        offset.checked_div(bytes).filter(|page| bytes == page_bytes && page * bytes == offset).ok_or_else(|| {
            Error::invalid(format!(
                "the {bytes} bytes at {start} are not one of the pages of {page_bytes} bytes that start at {base}"
            ))
        })
    }

    /// Fails unless the bytes are a whole number of aligned `U`s.
    pub(crate) fn check_cast<U>(self) -> Result<()> {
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

pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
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
    pub(crate) fn order(self, queue: &Queue, locks: &mut ReplayLocks) -> Result<()> {
        match self.region.tracking {
            Tracking::Whole | Tracking::Split => self.region.tracker.order(queue, self.access, locks),
            Tracking::OnlyGroup => locks.keep_awake(self.region.tracker.group()),
            Tracking::None => Ok(()),
        }
    }

    /// Notes that the work was queued at `point`.
    #[inline(always)]
    pub(crate) fn note(self, point: Point) {
        match self.region.tracking {
            Tracking::Whole => self.region.tracker.note(point, self.access),
            Tracking::Split => self.region.tracker.note_beside_others(point, self.access),
            Tracking::None | Tracking::OnlyGroup => {}
        }
    }
}

/// All the operands of some work. `S` is its signature, if it is a kernel.
///
/// It takes a closure, because a chain with an iterator for each argument costs more than the tracking.
pub trait Operands<S = ()> {
    fn try_each<'a, E>(&'a self, visit: impl FnMut(Operand<'a>) -> Result<(), E>) -> Result<(), E>;

    fn all(&self) -> Vec<Operand<'_>> {
        let mut all = Vec::new();
        self.each(|operand| all.push(operand));
        all
    }

    #[inline(always)]
    fn each<'a>(&'a self, mut visit: impl FnMut(Operand<'a>)) {
        let Ok(()) = self.try_each::<Infallible>(
            #[inline(always)]
            |operand| {
                visit(operand);
                Ok(())
            },
        );
    }
}

impl Operands for &[Operand<'_>] {
    fn try_each<'a, E>(&'a self, visit: impl FnMut(Operand<'a>) -> Result<(), E>) -> Result<(), E> {
        self.iter().copied().try_for_each(visit)
    }
}

impl<const N: usize> Operands for [Operand<'_>; N] {
    #[inline(always)]
    fn try_each<'a, E>(&'a self, visit: impl FnMut(Operand<'a>) -> Result<(), E>) -> Result<(), E> {
        self.iter().copied().try_for_each(visit)
    }
}
