//! Giving the caching allocator's idle memory back: for a trim, for another source, or to map it anew.

use super::arena::{Arena, State};
use super::arenas::Caching;
use super::page_table::PageTable;
use super::stitching::evict_stitches;
use crate::allocator::ledger::Held;
use crate::allocator::placement::PieceId;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::QuickGuard;
use crate::size::GIB;
use crate::timeline::Breadth;

/// A hole of this size has a whole page in it, wherever it begins.
const SURE_HOLE: usize = 2 * GRANULE;

/// How much more than it is asked for a driver may need.
const DRIVER_ROUNDING: usize = 32 * GRANULE;

/// Before taking this much, ask whether the card has room, rather than fill it and fail.
const WORTH_CHECKING: usize = GIB;

/// Which holes to look for idle pages in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holes {
    /// Only those that are sure to have a whole page. There may be very many of the others.
    Large,
    All,
}

impl Caching {
    /// Gives back idle memory until `bytes` are gone or none is left, and returns how many bytes went.
    pub fn trim(&self, bytes: usize) -> Result<usize> {
        self.collect(Breadth::ALL, |_| true);
        let released = self.release_up_to(bytes)?;
        if released < bytes {
            self.arenas().try_for_each(|arena| evict_stitches(arena, &mut arena.pages.lock(), usize::MAX))?;
        }
        Ok(released)
    }

    /// As `trim`, of the pieces that are listed as idle already.
    pub fn release_up_to(&self, bytes: usize) -> Result<usize> {
        let _remapping = self.remapping.lock();
        self.release(bytes, Holes::All, None)
    }

    /// Calls `get` for `bytes` that another source takes from the driver, giving back idle memory for them if need be.
    pub fn hold_for_other_source<T>(
        &self,
        bytes: usize,
        mut get: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<(T, Held)>> {
        // With headroom, the driver's free memory must be read and used in one step.
        if (bytes == 0 || self.ledger.headroom() == 0)
            && let Some(found) = self.ledger.hold(bytes, &mut get)?
        {
            return Ok(Some(found));
        }
        for breadth in [Breadth::to_save(bytes), Breadth::ALL] {
            self.collect(breadth, |_| true);
            let _remapping = self.remapping.lock();
            if let Some(found) = self.get_making_room(bytes, || self.ledger.hold(bytes, &mut get))? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Calls `get` for `bytes` from the driver, if enough idle memory can be given back. The caller holds `remapping`.
    pub(super) fn get_making_room<T>(
        &self,
        bytes: usize,
        mut get: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.context.info().virtual_memory {
            // A segment is freed in the background, so the room comes in time for a later attempt.
            let short = self.shortfall(bytes)?;
            let found = if short == 0 { get()? } else { None };
            if found.is_none() {
                let wanted = if short == 0 { bytes } else { short };
                self.release(wanted.saturating_sub(self.ledger.leaving()), Holes::All, None)?;
            }
            return Ok(found);
        }
        if self.make_room(bytes, None)?.is_none() {
            return Ok(None);
        }
        loop {
            let found = get()?;
            let is_card_full = found.is_none() && self.context.driver().free_memory()? < bytes + DRIVER_ROUNDING;
            if !is_card_full || self.release(bytes.max(GRANULE), Holes::All, None)? == 0 {
                return Ok(found);
            }
        }
    }

    /// How much must be given back before the limit and the headroom allow `bytes` more.
    fn shortfall(&self, bytes: usize) -> Result<usize> {
        let headroom = self.ledger.headroom();
        let free = if headroom > 0 { self.context.driver().free_memory()? } else { usize::MAX };
        Ok(self.ledger.shortfall(bytes).max(bytes.saturating_add(headroom).saturating_sub(free)))
    }

    /// Whether `bytes` more can be had with nothing given back.
    pub(super) fn has_room(&self, bytes: usize) -> Result<bool> {
        Ok(self.shortfall(bytes)? == 0 && bytes <= self.context.driver().free_memory()?)
    }

    /// Releases the idle pages outside `keep` that must go before `bytes` more can be had, and returns their bytes. If
    /// that would not be enough, it releases none. The caller holds `remapping`.
    pub(super) fn make_room(&self, bytes: usize, keep: Option<Extent>) -> Result<Option<usize>> {
        let (driver, needed) = (self.context.driver(), self.shortfall(bytes)?);
        let free = if bytes >= WORTH_CHECKING { driver.free_memory()? } else { usize::MAX };
        let wanted = needed.max(bytes.saturating_sub(free));
        let idle = self.in_all_arenas(Choice { wanted, holes: Holes::All, keep }, |arena, choice| {
            let (pages, mut state) = (arena.pages.lock(), arena.state.lock());
            Ok(choice.among(&pages, &mut state).iter().map(|(_, memory)| memory.bytes).sum())
        })?;
        // The driver may give more than it says is free, so it is asked before anything is refused for that reason.
        if idle < needed
            || idle < wanted && driver.would_refuse(bytes.saturating_sub(idle).next_multiple_of(GRANULE))?
        {
            return Ok(None);
        }
        self.release(wanted, Holes::All, keep).map(Some)
    }

    /// Releases idle memory outside `keep` until `wanted` bytes are gone, and returns how many went. The caller holds
    /// `remapping`.
    pub(super) fn release(&self, wanted: usize, holes: Holes, keep: Option<Extent>) -> Result<usize> {
        self.in_all_arenas(Choice { wanted, holes, keep }, |arena, choice| self.release_from(arena, choice))
    }

    /// Sums the bytes that `each` finds in one arena after another, until there are as many as are wanted.
    fn in_all_arenas(&self, choice: Choice, each: impl Fn(&Arena, Choice) -> Result<usize>) -> Result<usize> {
        self.arenas().try_fold(0, |bytes, arena| match choice.wanted.saturating_sub(bytes) {
            0 => Ok(bytes),
            wanted => Ok(bytes + each(arena, Choice { wanted, ..choice })?),
        })
    }

    fn release_from(&self, arena: &Arena, choice: Choice) -> Result<usize> {
        let (mut pages, mut state) = (arena.pages.lock(), arena.state.lock());
        let mut chosen = choice.among(&pages, &mut state);
        let bytes: usize = chosen.iter().map(|(_, memory)| memory.bytes).sum();
        // Only the last can begin inside a page. That goes whole, and the rest of it is mapped again.
        let rest = chosen.last_mut().and_then(|(_, memory)| {
            let page = state.cache.heap().page_across(memory.start)?;
            Some(Extent::between(
                page.start,
                std::mem::replace(memory, Extent::between(page.start, memory.end())).start,
            ))
        });
        self.release_idle(arena, &mut pages, state, &chosen)?;
        let lost =
            rest.map_or(Ok(0), |rest| arena.map(&mut pages, rest).map(|is_back| usize::from(!is_back) * rest.bytes));
        Ok(bytes + lost?)
    }

    /// Replaces the large page across `edge` by smaller ones, so that a piece may end there. Returns false if the page has work,
    /// or if its memory could not be had again. The caller holds `remapping`.
    pub(super) fn split_page(&self, arena: &Arena, edge: DeviceAddress) -> Result<bool> {
        let (mut pages, mut state) = (arena.pages.lock(), arena.state.lock());
        let Some(page) = state.cache.heap().page_across(edge) else { return Ok(true) };
        let Some(piece) = state.cache.heap().idle_at(edge) else { return Ok(false) };
        self.release_idle(arena, &mut pages, state, &[(piece, page)])?;
        let shared = Extent { start: edge, bytes: 0 }.granules_touched();
        let [below, above] = page.outside(shared);
        let mut smaller = [below, Some(shared).filter(|it| it.bytes > 0), above].into_iter().flatten();
        smaller.try_fold(true, |has_room, page| Ok(has_room && arena.map(&mut pages, page)?))
    }

    /// Gives back these parts of idle pieces.
    fn release_idle(
        &self,
        arena: &Arena,
        pages: &mut PageTable,
        mut state: QuickGuard<'_, State>,
        chosen: &[(PieceId, Extent)],
    ) -> Result<()> {
        for &(piece, memory) in chosen {
            state.cache.heap().vacate(piece, memory);
            if !self.context.info().virtual_memory {
                state.cache.heap().remove_range(memory.start);
            }
        }
        drop(state);

        let reported = arena.report_freed_stitches(pages);
        // SAFETY: the memory was idle, so its work has finished, and no buffer can have it now.
        reported.and_then(|()| chosen.iter().try_for_each(|&(_, memory)| unsafe { pages.release(memory) })).inspect_err(
            |_| {
                let mut state = arena.state.lock();
                chosen
                    .iter()
                    .flat_map(|&(_, memory)| pages.within(memory))
                    .for_each(|kept| state.cache.heap().fill(kept));
            },
        )
    }
}

#[derive(Clone, Copy)]
struct Choice {
    wanted: usize,
    holes: Holes,
    keep: Option<Extent>,
}

impl Choice {
    /// What to release, in order: from the smallest holes, since they are the least likely to be wanted, and each from
    /// its top. The holes that may have no whole page come last.
    fn among(self, pages: &PageTable, state: &mut State) -> Vec<(PieceId, Extent)> {
        let (heap, mut left) = (&*state.cache.heap(), self.wanted);
        let unsure = heap.idle_from(GRANULE).filter(|(_, hole)| hole.bytes < SURE_HOLE);
        let unsure = unsure.take(if self.holes == Holes::Large { 0 } else { usize::MAX });
        let parts = heap.idle_from(SURE_HOLE).chain(unsure).flat_map(|(piece, hole)| {
            let memory = pages.releasable(hole);
            let [below, above] = memory.zip(self.keep).map_or([memory, None], |(memory, keep)| memory.outside(keep));
            [above, below].into_iter().flatten().map(move |part| (piece, part))
        });
        let mut chosen = Vec::new();
        for (piece, part) in parts {
            let enough = part.top(left.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX));
            let part = pages.releasable(enough).unwrap_or(part);
            chosen.push((piece, part));
            left = left.saturating_sub(part.bytes);
            if left == 0 {
                break;
            }
        }
        chosen
    }
}
