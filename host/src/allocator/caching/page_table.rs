//! The memory behind one arena's addresses, as the driver gave it.
//!
//! With virtual memory, that is pages mapped into reserved ranges, and again into stitches. Without, it is segments: plain allocations, each a
//! range of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::stitches::Stitch;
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

/// How much stitches may reserve, while addresses are not short.
const STITCH_ADDRESSES: usize = 2048 * GIB;

pub struct PageTable {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    pub class: SizeClass,
    /// The heap's and the stitches'.
    ranges: BTreeMap<DeviceAddress, Extent>,
    pages: BTreeMap<DeviceAddress, Page>,
    /// The stitches that are known to have all their pages.
    whole_stitches: FxHashSet<DeviceAddress>,
    segments: BTreeMap<DeviceAddress, Extent>,
    held: Held,
    /// A stitch is never needed, so it must not take the addresses of something that is.
    pub addresses_for_stitches: usize,
}

struct Page {
    extent: Extent,
    /// Where stitches have it.
    aliases: Vec<DeviceAddress>,
}

impl PageTable {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>, class: SizeClass) -> Self {
        let ((ranges, pages, whole_stitches, segments), held) = (Default::default(), Held::nothing(ledger));
        let (context, ledger, addresses_for_stitches) = (context.clone(), ledger.clone(), STITCH_ADDRESSES);
        Self { context, ledger, class, ranges, pages, whole_stitches, segments, held, addresses_for_stitches }
    }

    /// Reserves `wanted` bytes of addresses, or fewer, and in any case `needed`.
    pub fn reserve(&mut self, wanted: usize, needed: usize) -> Result<Extent> {
        for bytes in [wanted, MODEST_RANGE.min(wanted), 0].map(|bytes| bytes.max(needed).next_multiple_of(GRANULE)) {
            if let Some(range) = self.try_reserve(bytes)? {
                return Ok(range);
            }
        }
        Err(Error::no_addresses(needed))
    }

    /// It reserves a granule more, so that memory in two ranges never touches. Whatever joins neighbours could otherwise give
    /// out a block that spans them.
    fn try_reserve(&mut self, bytes: usize) -> Result<Option<Extent>> {
        let Some(start) = self.context.driver().reserve_addresses(bytes + GRANULE)? else {
            self.addresses_for_stitches = MODEST_RANGE;
            return Ok(None);
        };
        self.ranges.insert(start, Extent { start, bytes: bytes + GRANULE });
        Ok(Some(Extent { start, bytes }))
    }

    /// Takes over a range that was reserved elsewhere.
    pub fn adopt(&mut self, range: Extent) {
        self.ranges.insert(range.start, range);
    }

    /// The reserved range that has `address`.
    pub fn range_of(&self, address: DeviceAddress) -> Option<Extent> {
        self.ranges.range(..=address).next_back().map(|(_, &range)| range).filter(|range| address < range.end())
    }

    /// Maps a page at vacant addresses. Returns false if the limit or the device has no room.
    pub fn map(&mut self, page: Extent) -> Result<bool> {
        // SAFETY: the heap's vacant addresses are the reserved ones that have no page.
        let mapped = self.ledger.hold(page.bytes, || unsafe { self.context.driver().map(page) })?;
        let Some(((), held)) = mapped else { return Ok(false) };
        self.held.absorb(held);
        self.pages.insert(page.start, Page { extent: page, aliases: Vec::new() });
        self.report_new(page).map(|()| true)
    }

    /// Reserves addresses for a stitch of `parts`, if there are any to be had.
    pub fn reserve_stitch(&mut self, parts: Vec<Extent>) -> Result<Option<Stitch>> {
        let range = self.try_reserve(parts.iter().map(|part| part.bytes).sum())?;
        Ok(range.map(|range| Stitch { range, parts: parts.into() }))
    }

    /// Maps whichever of its pages a stitch lacks. Returns false if the device has no room, or its parts are no longer pages.
    pub fn map_stitch(&mut self, stitch: &Stitch) -> Result<bool> {
        if self.whole_stitches.contains(&stitch.range.start) {
            return Ok(true);
        }
        for (part, in_stitch) in stitch.pairs() {
            let mut next = part.start;
            while next < part.end() {
                let Some(page) = self.pages.get_mut(&next).filter(|page| page.extent.end() <= part.end()) else {
                    return Ok(false);
                };
                let alias = in_stitch.start.byte_add(next.bytes_from(part.start));
                if !page.aliases.contains(&alias) {
                    // SAFETY: the addresses are reserved. Any earlier page of this part took its alias with it.
                    let Some(()) = unsafe { self.context.driver().map_alias(page.extent, alias) }? else {
                        return Ok(false);
                    };
                    page.aliases.push(alias);
                }
                next = page.extent.end();
            }
        }
        Ok(self.whole_stitches.insert(stitch.range.start))
    }

    /// # Safety
    /// No buffer or unfinished work may use the stitch's addresses.
    pub unsafe fn release_stitch(&mut self, stitch: &Stitch) -> Result<()> {
        self.whole_stitches.remove(&stitch.range.start);
        // SAFETY: the contract is the same.
        unsafe {
            stitch
                .parts
                .iter()
                .try_for_each(|&part| self.unmap_aliases(part, |it| stitch.range.addresses().contains(it)))?;
            self.release_range(stitch.range.start)
        }
    }

    /// Unmaps the `chosen` aliases of the pages in `memory`. No work may use them.
    unsafe fn unmap_aliases(&mut self, memory: Extent, chosen: impl Fn(&DeviceAddress) -> bool) -> Result<()> {
        for (_, Page { extent, aliases }) in self.pages.range_mut(memory.addresses()) {
            while let Some(place) = aliases.iter().rposition(&chosen) {
                let start = aliases[place];
                self.ranges.range(..=start).next_back().inspect(|(stitch, _)| _ = self.whole_stitches.remove(stitch));
                // SAFETY: the contract is the same.
                unsafe { self.context.driver().unmap(Extent { start, ..*extent }) }?;
                aliases.swap_remove(place);
            }
        }
        Ok(())
    }

    /// Nothing may be mapped in the range.
    unsafe fn release_range(&mut self, start: DeviceAddress) -> Result<()> {
        // SAFETY: the range is ours, and the contract is the same.
        unsafe { self.context.driver().release_addresses(self.ranges[&start]) }.map(|()| _ = self.ranges.remove(&start))
    }

    /// The pages or the segment in `memory`.
    pub fn within(&self, memory: Extent) -> impl Iterator<Item = Extent> {
        let pages = self.pages.range(memory.addresses()).map(|(_, page)| page.extent);
        pages.chain(self.segments.get(&memory.start).copied())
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
        self.all_memory().try_for_each(|memory| self.report(memory))
    }

    /// Tells the observer of pages that go from one of their addresses to another.
    pub fn report_moves(&self, mut moves: impl Iterator<Item = (Extent, Extent)>) -> Result<()> {
        self.ledger.observer.get().map_or(Ok(()), |observer| moves.try_for_each(|(from, to)| observer.moved(from, to)))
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
            // SAFETY: likewise. A page's work includes that at its aliases.
            unsafe { self.unmap_aliases(memory, |_| true).and_then(|()| self.context.driver().unmap(memory)) }
                .inspect_err(|_| _ = self.report(memory))?;
            self.pages.extract_if(memory.addresses(), |_, _| true).for_each(drop);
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
            while let Some(memory) = { rest.all_memory().next() } {
                // SAFETY: the arena is gone, so it has no buffers, and their work has finished.
                unsafe { rest.release(memory) }?;
            }
            while let Some(&start) = rest.ranges.keys().next() {
                // SAFETY: its pages have just been unmapped.
                unsafe { rest.release_range(start) }?;
            }
            Ok(())
        });
    }

    /// Each page or segment.
    fn all_memory(&self) -> impl Iterator<Item = Extent> {
        self.pages.values().map(|page| page.extent).chain(self.segments.values().copied())
    }
}
