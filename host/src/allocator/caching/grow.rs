//! Growing the caching allocator. Moving a page out of a hole is releasing it there, and mapping another where it is
//! needed. No live address ever changes.

use std::time::Duration;

use super::arena::{Arena, OwnedArena, Search, Taken};
use super::shrink::Holes;
use super::thrift::{Miss, Occasion};
use super::{Caching, Request, SMALL};
use crate::allocator::placement::Window;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::size::{GIB, MIB};
use crate::timeline::{Breadth, Points};
use crate::wait::poll_until;

/// Pages are mapped in runs of this many bytes, so that a card which fills up half way has little to undo.
const RUN: usize = 64 * MIB;

/// No range is reserved larger than this, unless one request is.
const LARGEST_RANGE: usize = 1024 * GIB;

/// With no limit, a segment for large pieces is at least this large.
const LEAST_SEGMENT: usize = 16 * MIB;

/// How long a new segment waits for those that it replaces to be freed. A free waits for every stream.
const SEGMENT_WAIT: Duration = Duration::from_millis(100);

impl Caching {
    /// Takes a window of `usable` pieces from `arena`, putting memory in its gaps first.
    pub(super) fn take_growing(
        &self,
        arena: &OwnedArena,
        request: Request<'_>,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let (mut remapping, mut is_thorough, mut has_grown) = (None, false, false);
        // Other threads go on allocating meanwhile, and may take what was grown for this one.
        loop {
            let search = arena.search(request, is_thorough, &usable);
            let can_go_on = match search {
                Search::Found(taken) => return Ok(Some(taken)),
                _ if remapping.is_none() => {
                    let growth = if let Search::Grow(window) = &search { missing(window) } else { request.bytes };
                    if self.ledger.headroom() > 0
                        || self.ledger.shortfall(growth) + self.miss(request.bytes, growth).excess() > 0
                    {
                        let blocks = self.context.driver().blocks_to_record_on_device();
                        self.collect(Breadth::to_save(growth), |point| !(blocks && point.is_whole_device()));
                    }
                    remapping.replace(self.remapping.lock()).is_none()
                }
                // A quick search may miss the window that was just filled, and would then take its pages for another.
                Search::Grow(window) if is_thorough || !has_grown => {
                    has_grown = true;
                    self.fill_gaps(arena, request, &window)?
                }
                Search::NoRoom if !self.context.info().virtual_memory => self.add_segment(arena, request)?,
                _ if !is_thorough => !std::mem::replace(&mut is_thorough, true),
                _ => self.add_range(arena, request.bytes).map(|()| true)?,
            };
            if !can_go_on {
                return Ok(None);
            }
        }
    }

    fn miss(&self, requested: usize, growth: usize) -> Miss {
        let stats = self.ledger.stats(self.live(), 0);
        Miss {
            occasion: Occasion { requested, live: stats.live_bytes },
            growth,
            held: stats.held_bytes.saturating_sub(stats.pending_bytes).saturating_add(growth),
            peak_live: self.ledger.peak_to_hold_for().max(stats.live_bytes.saturating_add(requested)),
        }
    }

    /// How much had better come out of the cache for `miss`, although there is room to spare.
    fn waste(&self, miss: Miss) -> usize {
        if self.context.info().virtual_memory {
            self.thrift.lock().bytes_to_move(miss)
        } else {
            miss.held.saturating_sub(miss.peak_live.max(LEAST_SEGMENT).saturating_mul(2))
        }
    }

    fn add_range(&self, arena: &Arena, request: usize) -> Result<()> {
        // Moving pages leaves vacant holes, so large pieces want more addresses than there is memory.
        let ample = self.context.info().total_bytes.saturating_mul(2).min(LARGEST_RANGE);
        let range = arena.pages.lock().reserve(if request > SMALL { ample } else { ample / 32 }, request)?;
        arena.state.lock().heap().add_range(range);
        Ok(())
    }

    fn add_segment(&self, arena: &Arena, request: Request<'_>) -> Result<bool> {
        let bytes = request.bytes.next_multiple_of(GRANULE);
        let is_free_to_grow = self.ledger.limit().is_none() && self.ledger.headroom() == 0;
        let generous = if is_free_to_grow && request.bytes > SMALL { bytes.max(LEAST_SEGMENT) } else { bytes };

        // If earlier frees are still waiting, some stream is held up, and these would wait as long.
        let may_wait = self.ledger.leaving() == 0;
        if self.release(self.waste(self.miss(request.bytes, generous)), Holes::All, None)? > 0 && may_wait {
            _ = poll_until(request.deadline.at_most(SEGMENT_WAIT), "memory", || Ok(self.ledger.leaving() == 0));
        }

        let allocate = |bytes| arena.pages.lock().allocate_segment(bytes);
        let mut segment = if generous > bytes { allocate(generous)? } else { None };
        if segment.is_none() {
            segment = self.with_room_held(bytes, || allocate(bytes))?;
        }
        let Some(segment) = segment else { return Ok(false) };
        let mut state = arena.state.lock();
        let heap = state.heap();
        heap.add_range(segment);
        heap.fill(segment);
        Ok(true)
    }

    /// Maps the window's gaps, releasing idle pages elsewhere if there is no other room. Each run joins the cache as it
    /// is mapped, so a failure half way leaves nothing to undo.
    fn fill_gaps(&self, arena: &Arena, request: Request<'_>, window: &Window) -> Result<bool> {
        let (mut missing, keep) = (missing(window), Some(window.extent.granules_touched()));
        match self.make_room(missing, keep)? {
            None => return Ok(false),
            Some(0) => {
                let miss = self.miss(request.bytes, missing);
                let moved = self.release(self.waste(miss), Holes::Handy, keep)?;
                self.thrift.lock().note(miss, moved);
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
                arena.state.lock().heap().fill(run);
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
