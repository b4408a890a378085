//! The memory behind one arena's addresses, as the driver gave it.
//!
//! With virtual memory, that is pages mapped into reserved ranges. Without, each page is a plain
//! allocation, and a range of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::allocator::ledger::{Held, Ledger};
use crate::context::Context;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::timeline::Points;

pub struct PageTable {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    ranges: Vec<Extent>,
    pages: BTreeMap<DeviceAddress, Held>,
}

impl PageTable {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        Self { context: context.clone(), ledger: ledger.clone(), ranges: Vec::new(), pages: BTreeMap::new() }
    }

    /// Reserves `wanted` bytes of addresses, or as near as it can while still having `needed`.
    pub fn reserve(&mut self, wanted: usize, needed: usize) -> Result<Option<Extent>> {
        let halved =
            std::iter::successors(Some(wanted.max(needed)), |&bytes| (bytes > needed).then(|| needed.max(bytes / 2)));
        for bytes in halved.map(|bytes| bytes.next_multiple_of(GRANULE)) {
            if let Some(start) = self.context.driver().reserve_addresses(bytes)? {
                self.ranges.push(Extent { start, bytes });
                return Ok(self.ranges.last().copied());
            }
        }
        Ok(None)
    }

    /// Maps a page at vacant addresses. Returns false if the limit or the device has no room.
    pub fn map(&mut self, page: Extent) -> Result<bool> {
        // SAFETY: the heap's vacant addresses are the reserved ones that have no page.
        let mapped = self.ledger.hold(page.bytes, || unsafe { self.context.driver().map(page) })?;
        Ok(mapped.map(|((), held)| self.pages.insert(page.start, held)).is_some())
    }

    /// Makes a plain allocation, on a device without virtual memory.
    pub fn allocate_segment(&mut self, bytes: usize) -> Result<Option<Extent>> {
        Ok(self.ledger.hold(bytes, || self.context.driver().allocate(bytes))?.map(|(start, held)| {
            self.pages.insert(start, held);
            Extent { start, bytes }
        }))
    }

    /// The pages that lie wholly within `extent`, lowest first.
    pub fn within(&self, extent: Extent) -> impl DoubleEndedIterator<Item = Extent> + '_ {
        let pages =
            self.pages.range(extent.start..extent.end()).map(|(&start, held)| Extent { start, bytes: held.bytes() });
        pages.filter(move |page| page.end() <= extent.end())
    }

    /// Gives a page back. A plain segment goes by way of the janitor, since freeing one blocks.
    ///
    /// # Safety
    /// No buffer or unfinished work may use the page.
    pub unsafe fn release(&mut self, page: Extent) -> Result<()> {
        if self.context.info().virtual_memory {
            // SAFETY: it is one of our pages, and the caller vouches that it is idle.
            unsafe { self.context.driver().unmap(page) }?;
            self.pages.remove(&page.start);
        } else if let Some(held) = self.pages.remove(&page.start) {
            // SAFETY: likewise.
            unsafe { crate::allocator::plain::free_after(&self.context, page.start, held, Points::default()) };
        }
        Ok(())
    }

    /// Gives everything back once `after`, which is all the work on the arena's memory, has finished.
    pub fn release_all(&mut self, after: Points) {
        if self.pages.is_empty() && self.ranges.is_empty() {
            return;
        }
        let mut rest = std::mem::replace(self, Self::new(&self.context, &self.ledger));
        self.context.janitor().after(after, move || {
            while let Some((&start, held)) = rest.pages.first_key_value() {
                // SAFETY: the arena is gone, so it has no buffers, and their work has finished.
                unsafe { rest.release(Extent { start, bytes: held.bytes() }) }?;
            }
            while let Some(&range) = rest.ranges.last() {
                // SAFETY: the range is ours, and its pages have just been unmapped.
                unsafe { rest.context.driver().release_addresses(range) }?;
                rest.ranges.pop();
            }
            Ok(())
        });
    }
}
