//! Serving a request that no cached piece fits: by splitting a page, by stitching, by growing, or from memory that its stream
//! must wait for.

use std::time::Duration;

use super::arena::{Arena, OwnedArena, Search, Taken};
use super::arenas::Caching;
use super::shrink::Holes;
use super::sizing::{Miss, fills_its_granules, pages_for};
use crate::allocator::observer::SMALL;
use crate::allocator::placement::Heap;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::size::{GIB, MIB};
use crate::timeline::{Breadth, Points, Queue};
use crate::wait::{Deadline, poll_until};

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
        let taken = self.find_or_grow(queue, bytes, deadline)?;
        taken.map(|taken| taken.unless_failing(bytes, self.report_freed_stitches())).transpose()
    }

    fn find_or_grow(&self, queue: &Queue, bytes: usize, deadline: Deadline) -> Result<Option<Taken>> {
        let home = self.arena_for(bytes);
        // Stitches keep even a warm request off the fast path.
        self.report_freed_stitches()?;
        if let Some(taken) = self.take_known(home, queue, bytes)? {
            return Ok(Some(taken));
        } else if let Some(taken) = self.choose_anew(home, queue, bytes)? {
            return Ok(Some(taken));
        }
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

    /// Takes memory whose work is `usable` from `arena`, changing its pages if need be.
    fn take_growing(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        deadline: Deadline,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let (mut remapping, mut has_tried_free_pages, mut is_thorough, mut has_grown) = (None, false, false, false);
        // Other threads go on allocating meanwhile, and may take what was grown for this one.
        loop {
            match arena.search(queue, bytes, is_thorough, &usable) {
                Search::Found(taken) => return Ok(Some(taken)),
                search if remapping.is_none() => {
                    let growth = if let Search::Grow(window) = &search { missing(&window.gaps) } else { bytes };
                    let is_short = || self.ledger.shortfall(growth) > 0 || !self.miss(bytes, growth).is_free_to_grow();
                    if self.ledger.headroom() > 0 || is_short() || arena.find_hole(queue, bytes, &usable).is_some() {
                        let blocks = self.context.driver().blocks_to_record_on_device();
                        self.collect(Breadth::to_save(growth), |point| !(blocks && point.is_whole_device()));
                    }
                    remapping = Some(self.remapping.lock());
                }
                Search::Grow(window) if !has_tried_free_pages => {
                    has_tried_free_pages = true;
                    let growth = missing(&window.gaps);
                    if let Some(taken) = self.take_free_pages(arena, queue, bytes, growth, &usable)? {
                        return Ok(Some(taken));
                    } else if let Some(taken) = self.take_other_hole(arena, queue, bytes, growth, &usable)? {
                        return Ok(Some(taken));
                    }
                }
                // A quick search may miss the window that was just filled, and would then take its pages for another.
                Search::Grow(window) if is_thorough || !has_grown => {
                    has_grown = true;
                    if !self.fill_gaps(arena, bytes, &window.gaps, Some(window.extent.granules_touched()))? {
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

    /// Serves a request from free pages that best fit cannot use as they are, unless `growth` is the better way. The caller
    /// holds `remapping`.
    fn take_free_pages(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        growth: usize,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let hole = arena.find_hole(queue, bytes, &usable);
        if let Some(taken) = self.take_hole(arena, queue, bytes, hole, &usable)? {
            return Ok(Some(taken));
        }
        // Other allocators would use that hole, so growing instead would hold more than they do.
        let should_use_hole = hole.is_some() && fills_its_granules(bytes);
        if bytes <= GRANULE
            || !should_use_hole && self.miss_after_collect(bytes, growth).is_free_to_grow() && self.has_room(growth)?
        {
            return Ok(None);
        }
        match self.take_free_stitch(arena, queue, bytes, &usable)? {
            None => self.take_new_stitch(arena, queue, bytes, growth, &usable),
            taken => Ok(taken),
        }
    }

    /// Takes `hole`, if the page across its end can be split. The caller holds `remapping`.
    pub(super) fn take_hole(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        hole: Option<Extent>,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let Some(hole) = hole else { return Ok(None) };
        let take = |heap: &mut Heap, _: &mut _| heap.take_at(hole, usable);
        Ok(self
            .split_page(arena, hole.end())?
            .then(|| arena.take_by_choice(&mut arena.state.lock(), queue, bytes, take))
            .flatten())
    }

    /// Takes a hole in another arena, if `home` could grow only at that one's cost. A loop of small pieces and then large ones
    /// would otherwise move the same memory to and fro. The caller holds `remapping`.
    fn take_other_hole(
        &self,
        home: &Arena,
        queue: &Queue,
        bytes: usize,
        growth: usize,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let is_too_large = self.miss_after_collect(bytes, growth).excess() > 0;
        let others = self.arenas().filter(|&arena| is_too_large && !std::ptr::eq::<Arena>(&**arena, home));
        let mut taken = others.map(|it| self.take_hole(it, queue, bytes, it.find_hole(queue, bytes, &usable), &usable));
        taken.find_map(Result::transpose).transpose()
    }

    /// The other sources count only by what is live in them, since nothing here can make them hold less.
    pub(super) fn miss(&self, requested: usize, growth: usize) -> Miss {
        let elsewhere = self.ledger.live_elsewhere();
        let states = self.arenas().map(|arena| arena.state.lock());
        let (held, live) =
            states.fold((elsewhere, elsewhere), |(held, live), it| (held + it.cache.filled(), live + it.live));
        Miss {
            held: held.saturating_add(growth),
            peak_live: self.ledger.remembered_peak().max(live.saturating_add(requested)),
        }
    }

    /// As `miss`, with the unassigned memory counted apart, for a caller that has just asked about its work.
    fn miss_after_collect(&self, requested: usize, growth: usize) -> Miss {
        let unassigned = self.arenas().map(|arena| arena.state.lock().cache.unassigned()).sum();
        let miss = self.miss(requested, growth);
        Miss { held: miss.held.saturating_sub(unassigned), ..miss }
    }

    fn add_range(&self, arena: &Arena, request: usize) -> Result<()> {
        // Releasing pages leaves vacant holes, so large pieces want more addresses than there is memory.
        let ample = self.context.info().total_bytes.saturating_mul(2).min(LARGEST_RANGE);
        let range = arena.pages.lock().reserve(if request > SMALL { ample } else { ample / 32 }, request)?;
        let add = if request > SMALL { Heap::add_range_for_large_pages } else { Heap::add_range };
        add(arena.state.lock().cache.heap(), range);
        Ok(())
    }

    fn add_segment(&self, arena: &Arena, requested: usize, deadline: Deadline) -> Result<bool> {
        let bytes = requested.next_multiple_of(GRANULE);
        let is_free_to_grow = self.ledger.limit().is_none() && self.ledger.headroom() == 0;
        let generous = if is_free_to_grow && requested > SMALL { bytes.max(LEAST_SEGMENT) } else { bytes };

        // If earlier frees are still waiting, some stream is held up, and these would wait as long.
        let may_wait = self.ledger.leaving() == 0;
        let Miss { held, peak_live } = self.miss(requested, generous);
        let waste = held.saturating_sub(peak_live.max(LEAST_SEGMENT).saturating_mul(2));
        if self.release(waste, Holes::All, None)? > 0 && may_wait {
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

    /// Maps vacant `gaps` for a piece of `requested` bytes, releasing idle pages outside `keep` if there is no other room. Each
    /// page joins the cache as it is mapped, so a failure half way leaves nothing to undo. The caller holds `remapping`.
    pub(super) fn fill_gaps(
        &self,
        arena: &Arena,
        requested: usize,
        gaps: &[Extent],
        keep: Option<Extent>,
    ) -> Result<bool> {
        let mut missing = missing(gaps);
        match self.make_room(missing, keep)? {
            None => return Ok(false),
            Some(0) => _ = self.release(self.miss_after_collect(requested, missing).excess(), Holes::Large, keep)?,
            Some(_) => {}
        }
        let held = self.ledger.held();
        for page in gaps.iter().flat_map(|&gap| pages_for(gap, held)) {
            while !arena.map(&mut arena.pages.lock(), page)? {
                if self.release(missing, Holes::All, keep)? == 0 {
                    return Ok(false);
                }
            }
            missing -= page.bytes;
        }
        Ok(true)
    }
}

/// The bytes of the pages that these gaps lack.
fn missing(gaps: &[Extent]) -> usize {
    gaps.iter().map(|gap| gap.granules_touched().bytes).sum()
}
