//! Memory that is lengthened and shortened in place: addresses of its own, with a page for each granule that is in use.
//!
//! It can be cut anywhere, and a page cannot be split without losing its contents, so its pages are all of the smallest size.

use std::sync::Arc;

use super::group::Group;
use super::uses::GroupUse;
use crate::allocator::allocation::Storage;
use crate::allocator::allocators::Allocators;
use crate::allocator::out_of_memory::MemorySpace;
use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::primitives::AtomicUsize;
use crate::primitives::Ordering::SeqCst;
use crate::timeline::Points;
use crate::wait::Deadline;

#[derive(Debug)]
pub struct Growable {
    /// It has the pages. Outside any memory group, it is one of its own that never sleeps.
    group: Arc<Group>,
    /// All that it can be.
    range: Extent,
    /// The length that a replay gets. It is stored only while the buffer's graphs are locked out.
    bytes: AtomicUsize,
}

/// Only its one owner may resize it.
impl Growable {
    /// Empty, with addresses for `max_bytes`. Those are kept until the result is released, as [`Storage`].
    pub fn reserve(allocators: &Allocators, group: Option<Arc<Group>>, max_bytes: usize) -> Result<Arc<Self>> {
        let group = group.map_or_else(|| Group::unlisted(allocators), Ok)?;
        let start = allocators.context().driver().reserve_addresses(reserved_for(max_bytes))?;
        let range = Extent { start: start.ok_or_else(|| Error::no_addresses(max_bytes))?, bytes: max_bytes };
        Ok(Arc::new(Self { group, range, bytes: AtomicUsize::new(0) }))
    }

    pub fn range(&self) -> Extent {
        self.range
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Maps what a length of `bytes` needs, and waits for room as an allocation does. The result keeps the group awake for
    /// `set_bytes`, which must follow. If it fails, no more is mapped than before.
    pub fn prepare(&self, allocators: &Allocators, bytes: usize, deadline: Deadline) -> Result<GroupUse> {
        let Some(granules) = self.granules_between(self.bytes(), bytes) else { return self.group.begin_use() };
        self.group.check_awake()?;
        allocators.wait_for_room(granules.bytes, deadline, || {
            let (in_use, pages) = (self.group.begin_use()?, &self.group.heap.pages);
            let missing = pages.lock().missing(granules);
            Ok((allocators.make_room(missing)? && pages.lock().add_granules(allocators, granules)?).then_some(in_use))
        })
    }

    /// Any pages that are cut off go back to the driver when `work` has finished, unless `prepare` takes them first.
    ///
    /// # Safety
    /// `bytes` must have been prepared for, `work` must give all the work on the memory, and no later work may go past `bytes`.
    pub unsafe fn set_bytes(&self, bytes: usize, work: impl FnOnce() -> Points) {
        let (before, heap) = (self.bytes.swap(bytes, SeqCst), &self.group.heap);
        if let Some(granules) = self.granules_between(bytes, before) {
            let (cut, group) = (heap.pages.lock().cut(granules), self.group.clone());
            // SAFETY: the reclaimer has waited for the work, and these pages have been out of use since.
            let release = move || unsafe { group.heap.pages.lock().release_cut(granules.addresses(), |it| it == cut) };
            heap.context.reclaimer().after(work(), release);
        }
        heap.resize(Extent { bytes, ..self.range });
    }

    /// The granules that a length of `longer` has, and one of `shorter` has not.
    fn granules_between(&self, shorter: usize, longer: usize) -> Option<Extent> {
        let [from, to] = [shorter, longer].map(|bytes| self.range.start.byte_add(bytes.next_multiple_of(GRANULE)));
        (from < to).then(|| Extent::between(from, to))
    }
}

impl Storage for Arc<Growable> {
    fn release(self: Box<Self>, after: Points) {
        let (group, range) = (self.group.clone(), Extent { bytes: reserved_for(self.range.bytes), ..self.range });
        self.group.heap.when_thawed(move |heap| {
            heap.pages.lock().cut(range);
            heap.resize(Extent { bytes: 0, ..range });
            // SAFETY: the buffer has gone, and its work has finished. No later sleep or wake knows of its pages.
            heap.context.reclaimer().after(after, move || unsafe {
                group.heap.pages.lock().release_cut(range.addresses(), |_| true)?;
                group.heap.context.driver().release_addresses(range)
            });
        });
    }
}

/// A granule more is never used, so that no copy of a sleep's can span two ranges.
fn reserved_for(max_bytes: usize) -> usize {
    max_bytes.next_multiple_of(GRANULE) + GRANULE
}
