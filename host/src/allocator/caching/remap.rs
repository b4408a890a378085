//! Growing and shrinking the caching allocator. Moving a page out of a hole is the two together: it
//! is released there, and another is mapped where it is needed. No live address ever changes.

use super::arena::{Arena, OwnedArena, Search, State, Taken};
use super::page_table::PageTable;
use super::{Caching, SMALL};
use crate::allocator::placement::{FreeList, Gap, PieceId, Window};
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Ordering::SeqCst;
use crate::queue::Queue;
use crate::size::MIB;
use crate::timeline::Points;

/// A page is about this fraction of the memory that may be held. Every page costs the driver much
/// the same time, but a large one is more easily kept in place by one small piece.
const PAGES_IN_BUDGET: usize = 512;
const LARGEST_PAGE: usize = 64 * MIB;

/// With no limit, the large arena grows by at least this much.
const LEAST_GROWTH: usize = 16 * MIB;

/// Before growing by this much, ask whether the card has room, rather than fill it and fail.
const GROWTH_WORTH_CHECKING: usize = 1024 * MIB;

/// With room to spare, pages move out of holes only when the cache would otherwise exceed the peak of
/// live bytes by both this much and this fraction. Moving them to save less leaves worse holes.
const TOLERATED_WASTE: usize = 768 * MIB;
const TOLERATED_SHARE: usize = 16;

/// Such moves may total this many times the memory held, so that a steady state ends up with none.
const MOVES_PER_GROWTH: usize = 3;

/// What to do when less can be released than is asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfShort {
    ReleaseNothing,
    ReleaseAll,
}

impl Caching {
    /// Takes a window of `usable` pieces from `arena`, putting memory in its gaps first.
    pub(super) fn take_growing(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let mut remapping = None;
        // Other threads go on allocating meanwhile, and may take what was grown for this one.
        loop {
            let has_grown = match arena.search(queue, bytes, &usable) {
                Search::Found(taken) => return Ok(Some(taken)),
                _ if remapping.is_none() => remapping.replace(self.remapping.lock()).is_none(),
                Search::Grow(window) => self.fill_gaps(arena, &window)?,
                Search::NoRoom if self.context.info().virtual_memory => self.add_range(arena, bytes)?,
                Search::NoRoom => self.add_segment(arena, bytes)?,
            };
            if !has_grown {
                return Ok(None);
            }
        }
    }

    /// Gives back at least `bytes` of idle pages, or none if there are not that many.
    pub fn release_exactly(&self, bytes: usize) -> Result<bool> {
        let _remapping = self.remapping.lock();
        Ok(self.release(bytes, IfShort::ReleaseNothing, None)? > 0)
    }

    /// Gives back idle pages until `bytes` are gone or none is left, and returns how many bytes went.
    pub fn release_up_to(&self, bytes: usize) -> Result<usize> {
        let _remapping = self.remapping.lock();
        self.release(bytes, IfShort::ReleaseAll, None)
    }

    fn page_size(&self) -> usize {
        let budget = self.ledger.limit().unwrap_or(usize::MAX).min(self.context.info().total_bytes);
        1 << (budget / PAGES_IN_BUDGET).clamp(GRANULE, LARGEST_PAGE).ilog2()
    }

    /// The least to grow by for a request, so that a run of middling ones does not map page by page.
    fn least_growth(&self, request: usize) -> usize {
        if request > SMALL && self.ledger.limit().is_none() { LEAST_GROWTH.min(self.page_size()) } else { GRANULE }
    }

    fn add_range(&self, arena: &Arena, request: usize) -> Result<bool> {
        // Moving pages leaves vacant holes, so large pieces want more addresses than there is memory.
        let memory = self.context.info().total_bytes;
        let wanted = if request > SMALL { memory.saturating_mul(2) } else { memory / 16 };
        let range = arena.pages.lock().reserve(wanted, request)?;
        Ok(range.map(|range| arena.state.lock().heap().add_range(range)).is_some())
    }

    fn add_segment(&self, arena: &Arena, request: usize) -> Result<bool> {
        let bytes = request.next_multiple_of(GRANULE);
        let allocate = |bytes| arena.pages.lock().allocate_segment(bytes);
        let generous = Some(self.least_growth(request)).filter(|&least| least > bytes).map(allocate).transpose()?;
        let Some(segment) = generous.flatten().map_or_else(|| allocate(bytes), |segment| Ok(Some(segment)))? else {
            // A segment is freed in the background, so the room comes in time for a later attempt.
            let wanted = Some(self.ledger.shortfall(bytes)).filter(|&short| short > 0).unwrap_or(bytes);
            self.release(wanted.saturating_sub(self.ledger.leaving()), IfShort::ReleaseAll, None)?;
            return Ok(false);
        };
        let mut state = arena.state.lock();
        let heap = state.heap();
        heap.add_range(segment);
        heap.fill(segment);
        Ok(true)
    }

    /// Maps the window's gaps, releasing idle pages elsewhere if there is no other room. Each page
    /// joins the cache as it is mapped, so a failure half way leaves nothing to undo.
    fn fill_gaps(&self, arena: &Arena, window: &Window) -> Result<bool> {
        let mut gaps: Vec<_> = window.gaps.iter().map(|gap| whole_granules(gap.needed)).collect();
        let mut missing: usize = gaps.iter().map(|gap| gap.bytes).sum();
        let mut short = self.ledger.shortfall(missing);
        if missing >= GROWTH_WORTH_CHECKING {
            short = short.max(missing.saturating_sub(self.context.driver().free_memory()?));
        }
        if short > 0 && self.release(short, IfShort::ReleaseNothing, Some(window.extent))? == 0 {
            return Ok(false);
        }

        if short == 0 {
            self.shed_waste(window, missing)?;
        }

        if let ([gap], [Gap { available, .. }]) = (&mut gaps[..], &window.gaps[..]) {
            let generous = Extent { bytes: self.least_growth(window.extent.bytes), ..*gap }.overlap(*available);
            if let Some(page) = generous.filter(|page| short == 0 && page.bytes > gap.bytes)
                && self.map(arena, page)?
            {
                return Ok(true);
            }
        }

        let page_size = self.page_size();
        for gap in gaps {
            for offset in (0..gap.bytes).step_by(page_size) {
                let page = Extent { start: gap.start.byte_add(offset), bytes: page_size.min(gap.bytes - offset) };
                while !self.map(arena, page)? {
                    if self.release(missing, IfShort::ReleaseAll, Some(window.extent))? == 0 {
                        return Ok(false);
                    }
                }
                missing -= page.bytes;
            }
        }
        Ok(true)
    }

    /// Before growing by `missing` with room to spare: releases as much from holes, if they waste a lot.
    fn shed_waste(&self, window: &Window, missing: usize) -> Result<()> {
        let stats = self.ledger.stats(self.live(), 0);
        let live = stats.peak_live_bytes.max(stats.live_bytes + window.extent.bytes);
        let tolerated = live + TOLERATED_WASTE.max(live / TOLERATED_SHARE);
        let allowance = (stats.peak_held_bytes * MOVES_PER_GROWTH).saturating_sub(self.moved.load(SeqCst));
        let wanted = (stats.held_bytes + missing).saturating_sub(tolerated).min(missing).min(allowance);
        if wanted > 0 {
            self.moved.fetch_add(self.release(wanted, IfShort::ReleaseAll, Some(window.extent))?, SeqCst);
        }
        Ok(())
    }

    fn map(&self, arena: &Arena, page: Extent) -> Result<bool> {
        let is_mapped = arena.pages.lock().map(page)?;
        if is_mapped {
            arena.state.lock().heap().fill(page);
        }
        Ok(is_mapped)
    }

    /// Releases idle pages outside `keep` until `wanted` bytes are gone, and returns how many went.
    fn release(&self, wanted: usize, if_short: IfShort, keep: Option<Extent>) -> Result<usize> {
        self.arenas().for_each(|arena| arena.collect(|_| true));
        if if_short == IfShort::ReleaseNothing {
            let idle = |arena: &OwnedArena| {
                let (pages, mut state) = (arena.pages.lock(), arena.state.lock());
                idle_pages(&pages, &mut state, keep).iter().map(|(_, page)| page.bytes).sum::<usize>()
            };
            if self.arenas().map(idle).sum::<usize>() < wanted {
                return Ok(0);
            }
        }
        self.arenas().try_fold(0, |gone, arena| Ok(gone + self.release_from(arena, wanted.saturating_sub(gone), keep)?))
    }

    fn release_from(&self, arena: &Arena, wanted: usize, keep: Option<Extent>) -> Result<usize> {
        let (mut pages, mut state) = (arena.pages.lock(), arena.state.lock());
        let (mut chosen, mut bytes) = (Vec::new(), 0);
        for (piece, page) in idle_pages(&pages, &mut state, keep) {
            if bytes >= wanted {
                break;
            }
            state.heap().vacate(piece, page);
            if !self.context.info().virtual_memory {
                state.heap().remove_range(page.start);
            }
            chosen.push(page);
            bytes += page.bytes;
        }
        drop(state);

        while let Some(&page) = chosen.last() {
            // SAFETY: the page was open, so its work has finished, and no buffer can have it now.
            if let Err(error) = unsafe { pages.release(page) } {
                let mut state = arena.state.lock();
                let heap = state.heap();
                chosen.into_iter().for_each(|page| heap.fill(page));
                return Err(error);
            }
            chosen.pop();
        }
        Ok(bytes)
    }
}

/// The whole pages in open pieces and outside `keep`, in the order to release them: the smallest
/// holes first, since they are the least likely to be wanted, and each from its top.
fn idle_pages(pages: &PageTable, state: &mut State, keep: Option<Extent>) -> Vec<(PieceId, Extent)> {
    let open = state
        .heap()
        .free_pieces()
        .filter(|&(_, extent, free_list, _)| free_list == FreeList::OPEN && extent.bytes >= GRANULE);
    let mut holes: Vec<_> = open.map(|(piece, extent, ..)| (piece, extent)).collect();
    holes.sort_by_key(|(_, hole)| (hole.bytes, hole.start));
    let within = holes.into_iter().flat_map(|(piece, hole)| pages.within(hole).rev().map(move |page| (piece, page)));
    within.filter(|(_, page)| keep.is_none_or(|keep| page.overlap(keep).is_none())).collect()
}

fn whole_granules(extent: Extent) -> Extent {
    let granule = GRANULE as u64;
    let (start, end) = (extent.start.get() / granule * granule, extent.end().get().next_multiple_of(granule));
    Extent::between(DeviceAddress::new(start), DeviceAddress::new(end))
}
