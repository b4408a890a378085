//! Serving a request from free pages that are not neighbours. `stitches` has what a stitch is.

use super::arena::{Arena, OwnedArena, Taken, near};
use super::arenas::Caching;
use super::page_table::PageTable;
use super::reuse::serves;
use super::stitches::Stitch;
use crate::allocator::placement::{FreeList, Selection};
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::timeline::{Points, Queue};

/// When there is no room for another stitch, this fraction of them goes.
const EVICTED_SHARE: usize = 8;

impl Caching {
    /// The stitch that served this request before, if it can again. A warm one calls no driver.
    pub(super) fn take_chosen_stitch(&self, arena: &OwnedArena, queue: &Queue, bytes: usize) -> Result<Option<Taken>> {
        let (size, free_list) = (arena.size_for(bytes), FreeList::of_stream(queue.timeline()));
        let chosen = || arena.state.lock().cache.chosen_stitch(size, free_list).cloned();
        if !self.ledger.is_fast_path_open() || chosen().is_none() {
            return Ok(None);
        }
        // Only this lock keeps it from being evicted.
        let (mut pages, stitch) = (arena.pages.lock(), chosen());
        let usable = |pending: &Points| serves(pending, free_list);
        stitch.map_or(Ok(None), |stitch| take(arena, &mut pages, &stitch, queue, bytes, usable))
    }

    /// A stitch that has been made already, of pages whose work is `usable`.
    pub(super) fn take_free_stitch(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let mut pages = arena.pages.lock();
        let stitch = arena.state.lock().cache.free_stitch(arena.size_for(bytes), &usable).cloned();
        stitch.map_or(Ok(None), |stitch| take(arena, &mut pages, &stitch, queue, bytes, usable))
    }

    /// The stitch that is at `memory` and of its size, if its pages have work that is `usable`.
    pub(super) fn take_stitch_at(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        memory: Extent,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let mut pages = arena.pages.lock();
        let stitch = arena.state.lock().cache.stitches.at(memory.start).cloned();
        let stitch = stitch.filter(|stitch| stitch.range == memory.granules_touched());
        stitch.map_or(Ok(None), |stitch| take(arena, &mut pages, &stitch, queue, memory.bytes, usable))
    }

    /// A new stitch, if that needs less new memory than `growth`. The caller holds `remapping`.
    pub(super) fn take_new_stitch(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        growth: usize,
        usable: impl Fn(&Points) -> bool,
    ) -> Result<Option<Taken>> {
        let size = bytes.next_multiple_of(GRANULE);
        let selection = arena.state.lock().cache.heap().select_pages(size, &near(queue), &usable);
        let is_worthwhile = selection.lacking < growth || selection.next_larger.is_some();
        if !is_worthwhile || !make_room_for_stitch(arena, size)? {
            return Ok(None);
        }
        let Some(parts) = self.complete(arena, bytes, selection)? else { return Ok(None) };
        let mut pages = arena.pages.lock();
        let Some(stitch) = pages.reserve_stitch(parts)? else { return Ok(None) };
        arena.state.lock().cache.stitches.add(stitch.clone());
        take(arena, &mut pages, &stitch, queue, bytes, usable)
    }

    /// The selected pages, and what they lack: from an idle page that is split, or else new. Neighbours become one part.
    fn complete(&self, arena: &Arena, requested: usize, selection: Selection) -> Result<Option<Vec<Extent>>> {
        let Selection { mut pages, lacking, next_larger } = selection;
        pages.sort_unstable_by_key(|page| page.start);
        if lacking > 0 {
            let rest = match next_larger.map(|page| Extent { bytes: lacking, ..page }) {
                Some(rest) => self.split_page(arena, rest.end())?.then_some(rest),
                None => self.grow_beside(arena, requested, lacking, &pages)?,
            };
            let Some(rest) = rest else { return Ok(None) };
            pages.push(rest);
        }
        let runs = pages.chunk_by(|lower, upper| lower.end() == upper.start);
        Ok(Some(runs.map(|run| Extent::between(run[0].start, run[run.len() - 1].end())).collect()))
    }

    /// Maps `bytes` of new pages in a row, and keeps `pages`, which are in rising order.
    fn grow_beside(&self, arena: &Arena, requested: usize, bytes: usize, pages: &[Extent]) -> Result<Option<Extent>> {
        let Some(vacancy) = arena.state.lock().cache.heap().find_vacancy(bytes) else { return Ok(None) };
        let keep = pages.first().zip(pages.last()).map(|(first, last)| Extent::between(first.start, last.end()));
        Ok(self.fill_gaps(arena, requested, &[vacancy], keep)?.then_some(vacancy))
    }
}

/// Takes a stitch for a request of `bytes`, if its parts are all free with work that is `usable`.
fn take(
    arena: &OwnedArena,
    pages: &mut PageTable,
    stitch: &Stitch,
    queue: &Queue,
    bytes: usize,
    usable: impl Fn(&Points) -> bool,
) -> Result<Option<Taken>> {
    if !pages.map_stitch(stitch)? {
        return Ok(None);
    }
    let start = stitch.range.start;
    let taken = arena.take_by_choice(&mut arena.state.lock(), queue, bytes, |heap, all| all.take(start, heap, usable));
    let report = || arena.report_freed_stitches(pages).and_then(|()| pages.report_moves(stitch.pairs()));
    taken.map(|taken| taken.unless_failing(bytes, report())).transpose()
}

/// Returns whether a stitch of `bytes` may be added.
fn make_room_for_stitch(arena: &Arena, bytes: usize) -> Result<bool> {
    let addresses = arena.pages.lock().addresses_for_stitches;
    let room = || {
        let stitches = &arena.state.lock().cache.stitches;
        (stitches.has_room(bytes, addresses), stitches.len())
    };
    match room() {
        (true, _) => Ok(true),
        (false, count) => {
            evict_stitches(arena, &mut arena.pages.lock(), count.div_ceil(EVICTED_SHARE)).map(|()| room().0)
        }
    }
}

/// Unmaps up to `count` stitches that nothing uses.
pub(super) fn evict_stitches(arena: &Arena, pages: &mut PageTable, count: usize) -> Result<()> {
    let mut evicted = arena.state.lock().cache.stitches.evict(count);
    let outcome = arena.report_freed_stitches(pages).and_then(|()| {
        while let Some(stitch) = evicted.last() {
            // SAFETY: it was not taken, its work has finished, and nothing can find it now.
            unsafe { pages.release_stitch(stitch) }?;
            evicted.pop();
        }
        Ok(())
    });
    evicted.into_iter().for_each(|left| arena.state.lock().cache.stitches.add(left));
    outcome
}
