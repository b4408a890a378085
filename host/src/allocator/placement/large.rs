//! Placing pieces among large pages.
//!
//! The driver cannot split a page, so a small piece in a large one would keep it all. Therefore **no piece begins or ends
//! inside a large page**: each lies wholly in one piece, and goes free with it.

use std::cmp::Reverse;
use std::iter::successors;

use super::heap::{Heap, Placed};
use super::index::Entry;
use super::piece::{FreeList, PieceId, State};
use crate::driver::{Extent, GRANULE};
use crate::id::DeviceAddress;
use crate::timeline::Points;

/// How many pieces of each list are looked at, so that a search costs the same in any heap.
const CANDIDATES: usize = 64;

/// Free pages that together come near to some size.
#[derive(Default)]
pub struct Selection {
    pub pages: Vec<Extent>,
    /// The bytes that they fall short by.
    pub lacking: usize,
    /// The smallest of the idle pages that were passed over, all of which are larger than that.
    pub next_larger: Option<Extent>,
}

impl Heap {
    /// The best fit that the pages allow, among the idle pieces and those of `free_list`.
    pub fn find_fit(&self, bytes: usize, free_list: FreeList) -> Option<DeviceAddress> {
        let fit =
            |Entry { bytes: room, start, .. }| Some((room, self.granules.fit(Extent { start, bytes: room }, bytes)?));
        let best_in = |list| self.index_of(list)?.rising_from(bytes).take(CANDIDATES).find_map(fit);
        let in_hole = [free_list, FreeList::IDLE].into_iter().filter_map(best_in).min().map(|(_, start)| start);
        in_hole.or_else(|| self.tails_for(free_list).find_map(|id| self.granules.fit(self.pieces[id].extent, bytes)))
    }

    /// Whether the pages allow `extent` to be a piece, and all of it is free with work that is `usable`.
    #[inline]
    pub fn can_take(&self, extent: Extent, usable: impl Fn(&Points) -> bool) -> bool {
        self.first_of(extent, usable).is_some()
    }

    /// Takes `extent`, if it [can](Self::can_take).
    #[inline]
    pub fn take_at(&mut self, extent: Extent, usable: impl Fn(&Points) -> bool) -> Option<Placed> {
        self.first_of(extent, usable).map(|first| self.take_from(first, extent))
    }

    pub fn has_taken_in(&self, extent: Extent) -> bool {
        self.states_in(extent).any(|state| state == State::Taken)
    }

    pub fn has_unassigned_in(&self, extent: Extent) -> bool {
        self.states_in(extent).any(|state| state == State::Free(FreeList::UNASSIGNED))
    }

    fn states_in(&self, extent: Extent) -> impl Iterator<Item = State> {
        let run = successors(self.piece_at(extent.start), |&id| self.pieces[id].above).map(|id| &self.pieces[id]);
        run.take_while(move |piece| piece.extent.start < extent.end()).map(|piece| piece.state)
    }

    #[inline(always)]
    fn first_of(&self, extent: Extent, usable: impl Fn(&Points) -> bool) -> Option<PieceId> {
        let first = self.piece_at(extent.start)?;
        let is_usable = |id: &PieceId| self.is_free(*id) && usable(&self.pieces[*id].pending);
        let mut run = successors(Some(first), |&id| self.pieces[id].above).take_while(is_usable);
        let is_free = run.any(|id| self.pieces[id].extent.end() >= extent.end());
        let is_whole = || self.page_across(extent.start).is_none() && self.page_across(extent.end()).is_none();
        (is_free && is_whole()).then_some(first)
    }

    /// The piece that has `address`, if that has a page in a range for large ones.
    #[inline]
    pub(super) fn piece_at(&self, address: DeviceAddress) -> Option<PieceId> {
        let mut id = self.granules.piece_near(address)?;
        while self.pieces[id].extent.start > address {
            id = self.pieces[id].below?;
        }
        while self.pieces[id].extent.end() <= address {
            id = self.pieces[id].above?;
        }
        Some(id)
    }

    /// The large page that an edge at `address` would fall inside.
    #[inline(always)]
    pub fn page_across(&self, address: DeviceAddress) -> Option<Extent> {
        self.granules.page_across(address)
    }

    /// The piece that has `address`, if that is idle.
    pub fn idle_at(&self, address: DeviceAddress) -> Option<PieceId> {
        self.piece_at(address).filter(|&id| self.pieces[id].state == State::Free(FreeList::IDLE))
    }

    /// The low end of the smallest vacant piece that has room for `bytes`.
    pub fn find_vacancy(&self, bytes: usize) -> Option<Extent> {
        self.vacant_by_size.best_fit(bytes).map(|Entry { start, .. }| Extent { start, bytes })
    }

    /// Makes up `bytes`, a whole number of granules, from free pages whose work is `usable`. It takes the largest first,
    /// since each costs the same to map. `near` is as for [`Among::Nearest`](super::Among::Nearest).
    pub fn select_pages(&self, bytes: usize, near: &Points, usable: impl Fn(&Points) -> bool) -> Selection {
        let largest = self.indexes_near(near).flat_map(|index| {
            let mut wanted = bytes.saturating_mul(2);
            index.falling_below(usize::MAX).enumerate().map_while(move |(rank, hole)| {
                let is_needed = rank < CANDIDATES || wanted > 0;
                wanted = wanted.saturating_sub(hole.bytes);
                (is_needed && hole.bytes >= GRANULE).then_some(hole.piece)
            })
        });
        let holes = largest.chain(self.tails.iter().copied()).map(|id| &self.pieces[id]);
        let mut pages = Vec::new();
        for hole in holes.filter(|hole| usable(&hole.pending)) {
            let Some(whole) = hole.extent.granules_within() else { continue };
            let page_at = |start: DeviceAddress| self.granules.page_at(start).filter(|_| start < whole.end());
            let is_idle = hole.state == State::Free(FreeList::IDLE);
            pages.extend(successors(page_at(whole.start), |page| page_at(page.end())).map(|page| (page, is_idle)));
        }
        pages.sort_unstable_by_key(|(page, _)| (Reverse(page.bytes), page.start));

        let mut selection = Selection { lacking: bytes, ..Selection::default() };
        for (page, is_idle) in pages {
            if page.bytes <= selection.lacking {
                selection.lacking -= page.bytes;
                selection.pages.push(page);
            } else if is_idle {
                selection.next_larger = Some(page);
            }
        }
        selection
    }
}
