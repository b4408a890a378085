//! What a group's handle, buffers and graphs share, and the list of a device's groups.

use std::fmt;
use std::sync::Arc;

use super::heap::{Frozen, GroupHeap};
use super::uses::{Transition, Uses};
use crate::allocator::allocation::Allocation;
use crate::allocator::out_of_memory::MemorySpace;
use crate::driver::Extent;
use crate::driver::Process;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::id::DeviceId;
use crate::primitives::Mutex;
use crate::timeline::{Context, Points, Queue};
use crate::wait::Signal;

/// Its addresses stay reserved for as long as anything has it.
pub struct Group {
    pub(super) name: String,
    pub(super) uses: Signal<Uses>,
    pub(super) heap: Arc<GroupHeap>,
    listed_in: Groups,
    process: Process,
}

/// The heaps of one device's groups. That of a dropped group is listed until its pages have gone, so that a request which is
/// short of memory still finds them.
#[derive(Clone, Default)]
pub struct Groups(Arc<Mutex<Vec<Arc<GroupHeap>>>>);

impl Groups {
    /// A new group in `space`, whose list this must be.
    pub fn add(&self, space: &impl MemorySpace, name: String) -> Result<Arc<Group>> {
        if !space.context().info().virtual_memory {
            return Err(Error::unavailable("a memory group", "the device has no virtual memory management"));
        }
        let heap = Arc::new(GroupHeap::new(space.context(), space.ledger()));
        self.0.lock().push(heap.clone());
        Ok(Arc::new(Group {
            name,
            uses: Signal::default(),
            heap,
            listed_in: self.clone(),
            process: Process::current(),
        }))
    }

    /// Gives back the pages that only idle pieces touch, and returns their bytes.
    pub fn trim(&self) -> Result<usize> {
        self.heaps().iter().map(|heap| heap.trim()).sum()
    }

    /// The work on cached pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        let mut all = Points::default();
        self.heaps().iter().for_each(|heap| all.merge(&heap.pieces.lock().unfinished()));
        all
    }

    /// The pending bytes and the sleeping bytes.
    pub fn usage(&self) -> (usize, usize) {
        self.heaps().iter().fold((0, 0), |(pending, sleeping), heap| {
            let pieces = heap.pieces.lock();
            (pending + pieces.pending_bytes(), sleeping + pieces.sleeping_bytes())
        })
    }

    /// The reserved range that has `address`.
    pub fn range_of(&self, address: DeviceAddress) -> Option<Extent> {
        self.heaps().iter().find_map(|heap| heap.pages.lock().addresses.range_of(address))
    }

    fn heaps(&self) -> Vec<Arc<GroupHeap>> {
        self.0.lock().clone()
    }
}

impl Group {
    /// One that never sleeps and caches nothing, so that its device need not know of it.
    pub fn unlisted(space: &impl MemorySpace) -> Result<Arc<Self>> {
        Groups::default().add(space, String::new())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn device(&self) -> DeviceId {
        self.heap.context.info().id
    }

    /// What its live pieces asked for, asleep or awake.
    pub fn live_bytes(&self) -> usize {
        self.heap.pieces.lock().live_bytes()
    }

    /// One attempt at `bytes` for `queue`, which does not wait.
    pub fn try_allocate(
        self: &Arc<Self>,
        space: &impl MemorySpace,
        queue: &Queue,
        bytes: usize,
    ) -> Result<Option<Allocation>> {
        let in_use = self.begin_use()?;
        let Some((start, inherited)) = self.heap.try_allocate(space, queue, bytes)? else { return Ok(None) };
        // A sleep then knows of the stream, in case another library is given its handle.
        in_use.end_after(queue.start());
        let group = self.clone();
        let free = move |after| group.heap.when_thawed(move |heap| heap.pieces.lock().free(start, after));
        Ok(Some(Allocation { start, inherited, owner: Box::new(free).into() }))
    }

    /// Lets the work of `peer` reach all of the memory, from now on. False if it cannot.
    pub fn open_to(self: &Arc<Self>, peer: &Context) -> Result<bool> {
        let _in_use = self.begin_use()?;
        self.heap.pages.lock().open_to(peer.driver())
    }

    /// Holds the memory still. `transition` must be this group's.
    ///
    /// # Safety
    /// The result must be dropped before `transition`, and only after the work that the caller queues on the memory.
    pub unsafe fn freeze(&self, _transition: &Transition<'_>) -> Result<Frozen<'_>> {
        // SAFETY: a transition begins only once the work on the memory has finished, and lets nobody else queue more.
        unsafe { self.heap.freeze() }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(self.heap.clone());
        }
        let (heap, list, after) = (self.heap.clone(), self.listed_in.clone(), self.heap.pieces.lock().unfinished());
        self.heap.context.reclaimer().after(after, move || {
            let mut pages = heap.pages.lock();
            let all = heap.pieces.lock().take_cached(|_| true);
            // SAFETY: each live piece keeps the group alive, so there is none, and the reclaimer has waited for the others' work.
            unsafe { pages.retire(all).and_then(|_| pages.release_cut(.., |_| true)) }?;
            list.0.lock().retain(|listed| !Arc::ptr_eq(listed, &heap));
            pages.release_addresses()
        });
    }
}

/// A group is equal only to itself.
impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.name).finish()
    }
}
