//! Where a freed piece goes, and how the next allocation finds it. Nothing here takes a lock or calls the driver.
//!
//! A freed piece keeps the work that is unfinished on it, which decides whom it serves:
//!
//! - With work only on the stream that it was allocated for, it serves that stream at once, since a stream runs in order.
//! - With work on another stream, it is *unassigned*, and is not found by this search until that work is known to have finished.
//! - With no work left, it is *idle*, and serves any stream.
//!
//! A request that finds no piece goes on to `Caching::try_allocate`, in `grow`. That also takes a piece whose work the asking
//! stream already follows. If the cache cannot grow, it takes any piece, and the stream then waits for that work on the device.

use crate::allocator::observer::SMALL;
use crate::allocator::placement::{FreeList, Heap, Placed, RecentFrees};
use crate::timeline::{Points, Sweep};

/// The driver is asked about the work on unassigned pieces each time that they reach this fraction of the cached bytes.
const COLLECTIONS_PER_CACHE: usize = 4;

/// One arena's memory.
#[derive(Default)]
pub struct Cache {
    heap: Heap,
    /// Large pieces skip this, because straying from best fit costs them several percent of memory.
    recent: RecentFrees<Placed>,
    /// The bytes that have been freed as unassigned since the last `harvest`.
    uncollected: usize,
    /// Whether the next allocation is to ask the driver about their work first.
    pub must_collect: bool,
}

impl Cache {
    /// A piece of `bytes` that serves the stream of `free_list` at once: a recent free of that size, or else the best fit.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, free_list: FreeList) -> Option<Placed> {
        if let Some(placed) = self.recent.reuse(bytes, free_list) {
            return Some(placed);
        }
        if self.recent.is_full() {
            self.flush_recent();
        }
        self.heap.review_unassigned(|pending| is_only_on(pending, free_list).then_some(free_list));
        loop {
            match self.heap.take(bytes, free_list) {
                None if !self.recent.is_empty() => self.flush_recent(),
                outcome => return outcome,
            }
        }
    }

    #[inline(always)]
    pub fn give_back(&mut self, freed: Placed, bytes: usize, free_list: FreeList) {
        if bytes <= SMALL && free_list != FreeList::UNASSIGNED && !self.recent.is_full() {
            self.recent.keep(freed, bytes, free_list);
        } else {
            self.heap.give_back(freed.piece, freed.pending, free_list);
        }
    }

    /// Notes that `bytes` were freed as unassigned, which leaves `live` bytes in the arena.
    ///
    /// An event covers all that its stream has by then. If the first were recorded only when the cache ran dry, it would be
    /// behind the newest work, nothing would become idle, and the cache would grow instead. So we ask while some is left.
    pub fn note_unassigned(&mut self, bytes: usize, live: usize) {
        self.uncollected += bytes;
        self.must_collect = self.uncollected > self.heap.filled().saturating_sub(live) / COLLECTIONS_PER_CACHE;
    }

    /// Lists as idle the pieces whose work `sweep` has found to be over.
    pub fn harvest(&mut self, sweep: &mut Sweep) {
        (self.uncollected, self.must_collect) = (0, false);
        self.flush_recent();
        self.heap.harvest(sweep);
    }

    /// The free bytes with unfinished work on them. It flushes nothing, so that reading statistics changes no placement.
    pub fn pending_bytes(&self) -> usize {
        let in_heap = self.heap.busy().map(|(extent, pending)| (pending, extent.bytes));
        let free = in_heap.chain(self.recent.iter().map(|(placed, bytes)| (&placed.pending, bytes)));
        free.filter(|(pending, _)| !pending.are_finished()).map(|(_, bytes)| bytes).sum()
    }

    /// The heap, with every free piece in it.
    pub fn heap(&mut self) -> &mut Heap {
        self.flush_recent();
        &mut self.heap
    }

    #[inline(never)]
    fn flush_recent(&mut self) {
        while let Some((placed, free_list)) = self.recent.evict() {
            self.heap.give_back(placed.piece, placed.pending, free_list);
        }
    }
}

/// Forgets the work that has finished, and says whether the rest is all on the stream of `free_list`.
#[inline(always)]
pub fn is_only_on(pending: &mut Points, free_list: FreeList) -> bool {
    pending.forget_finished();
    pending.iter().all(|point| FreeList::of_stream(point.timeline()) == free_list)
}
