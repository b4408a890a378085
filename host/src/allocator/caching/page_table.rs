//! The memory behind one arena's addresses, as the driver gave it.
//!
//! With virtual memory, that is pages mapped into reserved ranges. Without, it is segments: plain allocations, each a
//! range of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::allocator::deferred_free::free_plain;
use crate::allocator::ledger::{Held, Ledger};
use crate::allocator::observer::SizeClass;
use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::size::GIB;
use crate::timeline::{Context, Points};

/// How much is reserved where addresses are short, so as to leave the process some.
const MODEST_RANGE: usize = GIB / 4;

pub struct PageTable {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    class: SizeClass,
    ranges: Vec<Extent>,
    mapped: RangeSet<DeviceAddress>,
    segments: BTreeMap<DeviceAddress, Extent>,
    held: Held,
}

impl PageTable {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>, class: SizeClass) -> Self {
        let ((ranges, mapped, segments), held) = (Default::default(), Held::nothing(ledger));
        Self { context: context.clone(), ledger: ledger.clone(), class, ranges, mapped, segments, held }
    }

    /// Reserves `wanted` bytes of addresses, or fewer, and in any case `needed`.
    pub fn reserve(&mut self, wanted: usize, needed: usize) -> Result<Extent> {
        for bytes in [wanted, MODEST_RANGE.min(wanted), 0].map(|bytes| bytes.max(needed).next_multiple_of(GRANULE)) {
            if let Some(start) = self.context.driver().reserve_addresses(bytes)? {
                self.ranges.push(Extent { start, bytes });
                return Ok(Extent { start, bytes });
            }
        }
        Err(Error::no_addresses(needed))
    }

    /// Maps pages at vacant addresses. Returns false, and maps none, if the limit or the device has no room.
    pub fn map(&mut self, pages: Extent) -> Result<bool> {
        // SAFETY: the heap's vacant addresses are the reserved ones that have no page.
        let mapped = self.ledger.hold(pages.bytes, || unsafe { self.context.driver().map(pages) })?;
        let Some(((), held)) = mapped else { return Ok(false) };
        self.held.absorb(held);
        self.mapped.insert(pages.addresses());
        self.report_new(pages).map(|()| true)
    }

    pub fn allocate_segment(&mut self, bytes: usize) -> Result<Option<Extent>> {
        let Some((start, held)) = self.ledger.hold(bytes, || self.context.driver().allocate(bytes))? else {
            return Ok(None);
        };
        self.held.absorb(held);
        let segment = *self.segments.entry(start).or_insert(Extent { start, bytes });
        self.report_new(segment).map(|()| Some(segment))
    }

    /// Tells a new observer of the memory so far.
    pub fn report_all(&self) -> Result<()> {
        let runs = self.mapped.iter().map(|run| Extent::between(run.start, run.end));
        runs.chain(self.segments.values().copied()).try_for_each(|memory| self.report(memory))
    }

    fn report(&self, memory: Extent) -> Result<()> {
        self.ledger.observer.get().map_or(Ok(()), |observer| observer.gained(memory, self.class))
    }

    /// Tells the observer of memory that is new, and gives that back if it objects.
    fn report_new(&mut self, memory: Extent) -> Result<()> {
        // SAFETY: the heap does not know of it yet.
        self.report(memory).inspect_err(|_| _ = unsafe { self.release(memory) })
    }

    /// The part of a hole that can be given back: its whole pages, or all of it if it is a segment.
    pub fn releasable(&self, hole: Extent) -> Option<Extent> {
        if self.context.info().virtual_memory {
            hole.granules_within()
        } else {
            self.segments.get(&hole.start).copied().filter(|&segment| segment == hole)
        }
    }

    /// Gives back pages or a segment. A segment goes by way of the reclaimer, since freeing one blocks.
    ///
    /// # Safety
    /// No buffer or unfinished work may use the memory.
    pub unsafe fn release(&mut self, memory: Extent) -> Result<()> {
        self.ledger.observer.get().inspect(|observer| observer.losing(memory));
        if self.segments.remove(&memory.start).is_some() {
            // SAFETY: it is ours, and the caller vouches that it is idle.
            unsafe { free_plain(&self.context, memory.start, self.held.split_off(memory.bytes), Points::default()) };
        } else {
            // SAFETY: likewise.
            unsafe { self.context.driver().unmap(memory) }.inspect_err(|_| _ = self.report(memory))?;
            self.mapped.remove(memory.addresses());
            drop(self.held.split_off(memory.bytes));
        }
        Ok(())
    }

    /// Gives everything back once `after`, which is all the work on the arena's memory, has finished.
    pub fn release_all(&mut self, after: Points) {
        if self.segments.is_empty() && self.ranges.is_empty() {
            return;
        }
        let mut rest = std::mem::replace(self, Self::new(&self.context, &self.ledger, self.class));
        self.context.reclaimer().after(after, move || {
            while let Some(memory) = rest.any_memory() {
                // SAFETY: the arena is gone, so it has no buffers, and their work has finished.
                unsafe { rest.release(memory) }?;
            }
            while let Some(&range) = rest.ranges.last() {
                // SAFETY: the range is ours, and its pages have just been unmapped.
                unsafe { rest.context.driver().release_addresses(range) }?;
                rest.ranges.pop();
            }
            Ok(())
        });
    }

    /// A segment, or a run of pages within one range.
    fn any_memory(&self) -> Option<Extent> {
        let run = self.mapped.first().map(|run| Extent::between(run.start, run.end));
        self.segments.values().next().copied().or_else(|| self.ranges.iter().find_map(|range| range.overlap(run?)))
    }
}
