//! Serving a request that no cached piece fits: by growing, by moving pages, or from a hole that its stream must wait for.

use std::time::Duration;

use super::arena::{Arena, OwnedArena, Search, Taken};
use super::arenas::Caching;
use super::page_moves::Miss;
use super::shrink::Holes;
use crate::allocator::observer::SMALL;
use crate::allocator::placement::Window;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::size::{GIB, MIB};
use crate::timeline::{Breadth, Points, Queue};
use crate::wait::{Deadline, poll_until};

/// Pages are mapped in runs of this many bytes, so that a card which fills up half way has little to undo.
const RUN: usize = 64 * MIB;

/// No range is reserved larger than this, unless one request is.
const LARGEST_RANGE: usize = 1024 * GIB;

/// With no limit, a segment for large pieces is at least this large.
const LEAST_SEGMENT: usize = 16 * MIB;

/// How long a new segment waits for those that it replaces to be freed. A free waits for every stream.
const SEGMENT_WAIT: Duration = Duration::from_millis(100);

impl Caching {
    /// Does everything that needs no waiting for the GPU. If `queue` [can wait](Queue::can_wait), the piece may come with work
    /// that it does not follow yet.
    pub fn try_allocate(&self, queue: &Queue, bytes: usize, deadline: Deadline) -> Result<Option<Taken>> {
        let home = self.arena_for(bytes);
        // An event behind the whole device can spoil a capture that we know nothing of, so it is kept for when the cache
        // would otherwise waste memory.
        home.collect(Breadth::to_save(bytes), |point| !queue.follows(point) && !point.is_whole_device());
        if let Some(taken) = home.take(home.state.lock(), queue, bytes) {
            return Ok(Some(taken));
        }
        let needs_no_wait = |pending: &Points| queue.follows_all(pending);
        if let Some(taken) = self.take_growing(home, queue, bytes, deadline, needs_no_wait)? {
            return Ok(Some(taken));
        }
        self.collect(Breadth::ALL, |_| true);
        if let Some(taken) = self.take_growing(home, queue, bytes, deadline, needs_no_wait)? {
            return Ok(Some(taken));
        }
        // There is no room to grow, so a hole in any arena will do, and then one that must be waited for.
        let in_any_arena = |is_thorough, usable: &dyn Fn(&Points) -> bool| {
            self.arenas().find_map(|arena| match arena.search(queue, bytes, is_thorough, usable) {
                Search::Found(taken) => Some(taken),
                Search::Grow(_) | Search::NoAddresses => None,
            })
        };
        let after_a_wait = |is_thorough| queue.can_wait().then(|| in_any_arena(is_thorough, &|_| true))?;
        let in_a_hole = |is_thorough| in_any_arena(is_thorough, &needs_no_wait).or_else(|| after_a_wait(is_thorough));
        match in_a_hole(false).or_else(|| in_a_hole(true)) {
            None if queue.can_wait() => self.take_growing(home, queue, bytes, deadline, |_| true),
            found => Ok(found),
        }
    }

    /// Takes a window of `usable` pieces from `arena`, putting memory in its gaps first.
    fn take_growing(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        deadline: Deadline,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let (mut remapping, mut is_thorough, mut has_grown) = (None, false, false);
        // Other threads go on allocating meanwhile, and may take what was grown for this one.
        loop {
            match arena.search(queue, bytes, is_thorough, &usable) {
                Search::Found(taken) => return Ok(Some(taken)),
                search if remapping.is_none() => {
                    let growth = if let Search::Grow(window) = &search { missing(window) } else { bytes };
                    let excess = || self.ledger.shortfall(growth) + self.miss(bytes, growth).excess();
                    if self.ledger.headroom() > 0 || excess() > 0 {
                        let blocks = self.context.driver().blocks_to_record_on_device();
                        self.collect(Breadth::to_save(growth), |point| !(blocks && point.is_whole_device()));
                    }
                    remapping = Some(self.remapping.lock());
                }
                // A quick search may miss the window that was just filled, and would then take its pages for another.
                Search::Grow(window) if is_thorough || !has_grown => {
                    has_grown = true;
                    if !self.fill_gaps(arena, bytes, &window)? {
                        return Ok(None);
                    }
                }
                Search::NoAddresses if !self.context.info().virtual_memory => {
                    if !self.add_segment(arena, bytes, deadline)? {
                        return Ok(None);
                    }
                }
                _ if !is_thorough => is_thorough = true,
                _ => self.add_range(arena, bytes)?,
            }
        }
    }

    fn miss(&self, requested: usize, growth: usize) -> Miss {
        let stats = self.ledger.stats(self.arenas().map(|arena| arena.state.lock().live).sum(), 0);
        Miss {
            requested,
            live: stats.live_bytes,
            growth,
            held: stats.held_bytes.saturating_sub(stats.pending_bytes).saturating_add(growth),
            peak_live: self.ledger.remembered_peak().max(stats.live_bytes.saturating_add(requested)),
        }
    }

    /// How much idle memory to give back for `miss`, although the limit and the card have room to grow.
    fn waste(&self, miss: Miss) -> usize {
        if self.context.info().virtual_memory {
            self.page_moves.lock().bytes_to_move(miss)
        } else {
            miss.held.saturating_sub(miss.peak_live.max(LEAST_SEGMENT).saturating_mul(2))
        }
    }

    fn add_range(&self, arena: &Arena, request: usize) -> Result<()> {
        // Moving pages leaves vacant holes, so large pieces want more addresses than there is memory.
        let ample = self.context.info().total_bytes.saturating_mul(2).min(LARGEST_RANGE);
        let range = arena.pages.lock().reserve(if request > SMALL { ample } else { ample / 32 }, request)?;
        arena.state.lock().cache.heap().add_range(range);
        Ok(())
    }

    fn add_segment(&self, arena: &Arena, requested: usize, deadline: Deadline) -> Result<bool> {
        let bytes = requested.next_multiple_of(GRANULE);
        let is_free_to_grow = self.ledger.limit().is_none() && self.ledger.headroom() == 0;
        let generous = if is_free_to_grow && requested > SMALL { bytes.max(LEAST_SEGMENT) } else { bytes };

        // If earlier frees are still waiting, some stream is held up, and these would wait as long.
        let may_wait = self.ledger.leaving() == 0;
        if self.release(self.waste(self.miss(requested, generous)), Holes::All, None)? > 0 && may_wait {
            _ = poll_until(deadline.at_most(SEGMENT_WAIT), "memory", || Ok(self.ledger.leaving() == 0));
        }

        let allocate = |bytes| arena.pages.lock().allocate_segment(bytes);
        let mut segment = if generous > bytes { allocate(generous)? } else { None };
        if segment.is_none() {
            segment = self.get_making_room(bytes, || allocate(bytes))?;
        }
        let Some(segment) = segment else { return Ok(false) };
        let mut state = arena.state.lock();
        let heap = state.cache.heap();
        heap.add_range(segment);
        heap.fill(segment);
        Ok(true)
    }

    /// Maps the window's gaps, releasing idle pages elsewhere if there is no other room. Each run joins the cache as it
    /// is mapped, so a failure half way leaves nothing to undo.
    fn fill_gaps(&self, arena: &Arena, requested: usize, window: &Window) -> Result<bool> {
        let (mut missing, keep) = (missing(window), Some(window.extent.granules_touched()));
        match self.make_room(missing, keep)? {
            None => return Ok(false),
            Some(0) => {
                let miss = self.miss(requested, missing);
                let moved = self.release(self.waste(miss), Holes::Large, keep)?;
                self.page_moves.lock().note(miss, moved);
            }
            Some(_) => {}
        }
        for gap in window.gaps.iter().map(|gap| gap.granules_touched()) {
            for offset in (0..gap.bytes).step_by(RUN) {
                let run = Extent { start: gap.start.byte_add(offset), bytes: RUN.min(gap.bytes - offset) };
                while !arena.pages.lock().map(run)? {
                    if self.release(missing, Holes::All, keep)? == 0 {
                        return Ok(false);
                    }
                }
                arena.state.lock().cache.heap().fill(run);
                missing -= run.bytes;
            }
        }
        Ok(true)
    }
}

/// The bytes of the pages that a window lacks.
fn missing(window: &Window) -> usize {
    window.gaps.iter().map(|gap| gap.granules_touched().bytes).sum()
}
