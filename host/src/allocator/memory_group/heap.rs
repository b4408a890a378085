//! Allocating from a group's memory, trimming it, and holding it still while it sleeps or wakes.

use std::sync::Arc;

use super::pages::Pages;
use super::pieces::{Pieces, size_for};
use crate::allocator::ledger::Ledger;
use crate::allocator::out_of_memory::MemorySpace;
use crate::driver::Extent;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Context, Point, Points, Queue};

type Free = Box<dyn FnOnce(&GroupHeap) + Send>;

pub struct GroupHeap {
    pub context: Arc<Context>,
    ledger: Arc<Ledger>,
    /// Set while the memory is [`Frozen`].
    deferred: Mutex<Option<Vec<Free>>>,
    pub pages: Mutex<Pages>,
    pub pieces: Mutex<Pieces>,
}

impl GroupHeap {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        let (pages, pieces) = (Mutex::new(Pages::new(context, ledger)), Mutex::default());
        Self { context: context.clone(), ledger: ledger.clone(), deferred: Mutex::default(), pages, pieces }
    }

    /// A live piece, with work on it that `queue` follows already. This does not wait. The group must stay awake meanwhile.
    pub fn try_allocate(
        &self,
        space: &impl MemorySpace,
        queue: &Queue,
        bytes: usize,
    ) -> Result<Option<(DeviceAddress, Points)>> {
        let mut found = self.reuse(queue, bytes);
        if found.is_none() && self.pieces.lock().has_too_much_for(bytes) {
            let blocks = self.context.driver().blocks_to_record_on_device();
            self.collect(|point| !(blocks && point.is_whole_device()));
            found = self.reuse(queue, bytes);
            if found.is_none() {
                self.release_idle()?;
            }
        }
        if found.is_none()
            && let Some(piece) = self.pages.lock().add_piece(space, size_for(bytes))?
        {
            self.pieces.lock().add(&self.ledger, piece.start, bytes);
            found = Some((piece.start, Points::default()));
        }
        Ok(found)
    }

    fn reuse(&self, queue: &Queue, bytes: usize) -> Option<(DeviceAddress, Points)> {
        let mut pieces = self.pieces.lock();
        pieces.reuse(queue, bytes).inspect(|&(start, _)| pieces.add(&self.ledger, start, bytes))
    }

    /// Calls `free` now, or at the thaw if the memory is frozen.
    pub fn when_thawed(&self, free: impl FnOnce(&Self) + Send + 'static) {
        match &mut *self.deferred.lock() {
            Some(deferred) => deferred.push(Box::new(free)),
            None => free(self),
        }
    }

    /// Counts a growable piece as having this extent.
    pub fn resize(&self, piece: Extent) {
        self.pieces.lock().resize(&self.ledger, piece);
    }

    /// Gives back the pages that only idle pieces touch, and returns their bytes.
    pub fn trim(&self) -> Result<usize> {
        self.collect(|_| true);
        self.release_idle()
    }

    /// Asks the driver about the work on cached pieces that `matters`.
    fn collect(&self, matters: impl Fn(Point) -> bool) {
        let work = self.pieces.lock().unfinished();
        work.iter().filter(|&point| matters(point)).for_each(Point::refresh);
    }

    fn release_idle(&self) -> Result<usize> {
        let mut pages = self.pages.lock();
        let idle = self.pieces.lock().take_idle();
        // SAFETY: they have been freed, and their work is over.
        unsafe { pages.retire(idle) }
    }

    /// Gives back every cached piece, and keeps the live ones as they are until the result is dropped.
    ///
    /// # Safety
    /// All the work on the memory must have finished, and only the caller may queue more while it has the result.
    pub unsafe fn freeze(&self) -> Result<Frozen<'_>> {
        *self.deferred.lock() = Some(Vec::new());
        let (mut pages, mut pieces) = (self.pages.lock(), self.pieces.lock());
        let (cached, live) = (pieces.take_cached(|_| true), pieces.live());
        drop(pieces);
        // SAFETY: they have been freed or cut off, and the caller vouches for their work.
        let released = unsafe { pages.retire(cached).and_then(|_| pages.release_cut(.., |_| true)) };
        let frozen = Frozen { heap: self, buffers: live, pages: pages.list() };
        // A thaw takes this lock.
        drop(pages);
        released.map(|()| frozen)
    }
}

/// A group's memory while it sleeps or wakes. A piece that is freed meanwhile keeps its pages until this is dropped.
pub struct Frozen<'a> {
    heap: &'a GroupHeap,
    /// The bytes that each live piece asked for, lowest first.
    pub buffers: Vec<Extent>,
    /// Their pages, lowest first.
    pub pages: Vec<Extent>,
}

impl Frozen<'_> {
    /// The pieces, lowest first, with neighbours joined.
    pub fn runs(&self) -> Vec<Extent> {
        let end = |buffer: &Extent| buffer.start.byte_add(size_for(buffer.bytes));
        let runs = self.buffers.chunk_by(|buffer, next| end(buffer) == next.start);
        runs.map(|run| Extent::between(run[0].start, end(&run[run.len() - 1]))).collect()
    }

    /// Maps one of `pages`. Returns false if the limit or the device has no room.
    pub fn map(&self, space: &impl MemorySpace, page: Extent) -> Result<bool> {
        self.heap.pages.lock().map(space, page)
    }

    /// Unmaps one of `pages`, if it is mapped.
    ///
    /// # Safety
    /// The caller's own work on it must have finished, and the group must not be awake again until it is mapped.
    pub unsafe fn unmap(&self, page: Extent) -> Result<()> {
        // SAFETY: while the memory is frozen, there is no other work on it.
        unsafe { self.heap.pages.lock().unmap(page) }.map(drop)
    }

    /// Moves the pieces between the live bytes and the sleeping bytes.
    pub fn count_as_asleep(&self, is_asleep: bool) {
        self.heap.pieces.lock().set_asleep(&self.heap.ledger, is_asleep);
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let mut deferred = self.heap.deferred.lock();
        deferred.take().into_iter().flatten().for_each(|free| free(self.heap));
    }
}
