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

use super::choices::{Choices, Key};
use super::stitches::{Stitch, Stitches};
use crate::allocator::observer::SMALL;
use crate::allocator::placement::{FreeList, Heap, Placed, RecentFrees};
use crate::driver::{Extent, GRANULE};
use crate::timeline::{Points, Sweep};

/// The driver is asked about the work on unassigned pieces each time that they reach this fraction of the cached bytes.
const COLLECTIONS_PER_CACHE: usize = 4;

/// One arena's memory.
#[derive(Default)]
pub struct Cache {
    heap: Heap,
    /// A large request that misses this flushes it, because straying further from best fit costs several percent of memory.
    recent: RecentFrees<Placed>,
    choices: Choices,
    pub stitches: Stitches,
    /// The bytes that have been freed as unassigned since the last `harvest`.
    uncollected: usize,
    /// Whether the next allocation is to ask the driver about their work first.
    pub must_collect: bool,
}

impl Cache {
    /// A piece of `bytes` that serves the stream of `free_list` at once: a recent free of that size, or else the best fit.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, free_list: FreeList) -> Option<Placed> {
        if bytes > SMALL {
            return self.take_large(bytes, free_list);
        } else if let Some(placed) = self.recent.reuse(bytes, free_list) {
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

    /// The same place as last time, or else the best fit that the pages allow. None if that place was a stitch, or is contested.
    #[inline(always)]
    fn take_large(&mut self, bytes: usize, free_list: FreeList) -> Option<Placed> {
        let is_alone = !self.choices.has_several_streams();
        if is_alone && let Some(placed) = self.recent.reuse(bytes, free_list) {
            return Some(self.note_taken(placed, bytes, free_list));
        } else if !self.recent.is_empty() {
            self.flush_recent();
        }
        self.heap.review_unassigned(|pending| is_only_on(pending, free_list).then_some(free_list));
        let at = |heap: &mut Heap, start| heap.take_at(Extent { start, bytes }, |pending| serves(pending, free_list));
        let key = self.key(bytes, free_list);
        match self.choices.get(key).map(|start| at(&mut self.heap, start)) {
            Some(Some(chosen)) => return Some(self.note_taken(chosen, bytes, free_list)),
            Some(None) if self.stitch_for(key, bytes).is_some() || self.is_contested(bytes, free_list) => return None,
            _ => {}
        }
        let placed = match self.heap.take(bytes, free_list) {
            Some(placed) if is_alone => return Some(self.note_taken(placed, bytes, free_list)),
            Some(placed) => placed,
            None => {
                let start = self.heap.has_large_pages().then(|| self.heap.find_fit(bytes, free_list))??;
                at(&mut self.heap, start)?
            }
        };
        self.choices.remember(key, placed.start);
        Some(self.note_taken(placed, bytes, free_list))
    }

    #[inline(always)]
    fn note_taken(&mut self, placed: Placed, bytes: usize, free_list: FreeList) -> Placed {
        self.choices.note_taken(Extent { start: placed.start, bytes }, free_list);
        placed
    }

    /// Takes a piece of `bytes` for the stream of `free_list`, and remembers where.
    pub fn take_by_choice(
        &mut self,
        bytes: usize,
        free_list: FreeList,
        take: impl FnOnce(&mut Heap, &mut Stitches) -> Option<Placed>,
    ) -> Option<Placed> {
        if bytes <= SMALL {
            return take(&mut self.heap, &mut self.stitches);
        }
        let key = self.key(bytes, free_list);
        let placed = take(&mut self.heap, &mut self.stitches)?;
        self.choices.remember(key, placed.start);
        Some(self.note_taken(placed, bytes, free_list))
    }

    /// The stitch that served a request for `bytes` when it last met the present layout.
    pub fn chosen_stitch(&self, bytes: usize, free_list: FreeList) -> Option<&Stitch> {
        self.stitch_for(self.key(bytes, free_list), bytes)
    }

    /// Whether the place that was chosen for this request is free, but for another stream, whose work may be unfinished.
    pub fn is_contested(&self, bytes: usize, free_list: FreeList) -> bool {
        let parts = || self.parts_for(self.key(bytes, free_list), bytes);
        // An unassigned piece is more likely this stream's own, from a ring of them that another stream reads.
        parts().all(|part| self.heap.can_take(part, |_| true) && !self.heap.has_unassigned_in(part))
            && parts().any(|part| !self.heap.can_take(part, |pending| serves(pending, free_list)))
    }

    pub fn forget_choice(&mut self, bytes: usize, free_list: FreeList) {
        self.choices.forget(self.key(bytes, free_list));
    }

    /// While another stream has a piece in a request's usual place, the request has a second choice, and keeps its first.
    #[inline(always)]
    fn key(&self, bytes: usize, free_list: FreeList) -> Key {
        let own = self.choices.own_key(bytes, free_list);
        let is_taken =
            self.choices.has_several_streams() && self.parts_for(own, bytes).any(|part| self.heap.has_taken_in(part));
        if is_taken { self.choices.full_key(bytes, free_list) } else { own }
    }

    fn stitch_for(&self, key: Key, bytes: usize) -> Option<&Stitch> {
        self.stitches.at(self.choices.get(key)?).filter(|it| it.range.bytes == bytes.next_multiple_of(GRANULE))
    }

    /// What the choice for `key` takes from the heap.
    fn parts_for(&self, key: Key, bytes: usize) -> impl Iterator<Item = Extent> {
        let stitched = self.stitch_for(key, bytes).map(|stitch| stitch.parts.iter().copied());
        let plain = self.choices.get(key).filter(|_| stitched.is_none()).map(|start| Extent { start, bytes });
        stitched.into_iter().flatten().chain(plain)
    }

    /// A stitch for `bytes` whose parts are all free, with work that is `usable`.
    pub fn free_stitch(&self, bytes: usize, usable: impl Fn(&Points) -> bool) -> Option<&Stitch> {
        self.stitches.find(bytes.next_multiple_of(GRANULE), &self.heap, usable)
    }

    /// Frees for `free_list` a piece that was taken for `owner`. Returns its stitch, if it was one.
    #[inline(always)]
    pub fn give_back(&mut self, freed: Placed, bytes: usize, owner: FreeList, free_list: FreeList) -> Option<&Stitch> {
        if bytes > SMALL {
            self.choices.note_freed(Extent { start: freed.start, bytes }, owner);
            if self.heap.start_of(freed.piece) != freed.start {
                return Some(self.stitches.give_back(freed, &mut self.heap, free_list));
            }
        }
        if free_list != FreeList::UNASSIGNED && !self.recent.is_full() {
            self.recent.keep(freed, bytes, free_list);
        } else {
            self.heap.give_back(freed.piece, freed.pending, free_list);
        }
        None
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

    /// The bytes that have memory, live or free.
    pub fn filled(&self) -> usize {
        self.heap.filled()
    }

    /// The free bytes that serve no stream until their work is known to have finished.
    pub fn unassigned(&self) -> usize {
        self.heap.unassigned_bytes()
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

/// Whether memory with this work serves the stream of `free_list` at once.
#[inline(always)]
pub fn serves(pending: &Points, free_list: FreeList) -> bool {
    pending.iter().all(|point| FreeList::of_stream(point.timeline()) == free_list || point.is_finished())
}

/// Forgets the work that has finished, and says whether the rest is all on the stream of `free_list`.
#[inline(always)]
pub fn is_only_on(pending: &mut Points, free_list: FreeList) -> bool {
    pending.forget_finished();
    pending.iter().all(|point| FreeList::of_stream(point.timeline()) == free_list)
}
