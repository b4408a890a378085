//! Ranges of addresses, cut into pieces that are taken, free, or vacant (without memory behind them).

use std::collections::BTreeMap;

use super::granules::Granules;
use super::idle::IdleStretches;
use super::index::{Entry, SizeIndex};
use super::piece::{FreeList, Piece, PieceId, PieceQueue, Pieces, State};
use crate::driver::{Extent, GRANULE};
use crate::id::DeviceAddress;
use crate::timeline::{Backlog, Point, Points, Sweep};

/// More than one, so that the allocations, which each review this many, keep up with the frees.
const REVIEWED_AT_ONCE: usize = 2;

/// A piece that has just been taken, and the unfinished work that its memory comes with.
#[derive(Debug)]
pub struct Placed {
    pub piece: PieceId,
    pub start: DeviceAddress,
    pub pending: Points,
}

#[derive(Default)]
pub struct Heap {
    pub(super) pieces: Pieces,
    /// The free pieces of each free list: unassigned, idle, and then each stream's.
    free: Vec<SizeIndex>,
    vacant: BTreeMap<DeviceAddress, PieceId>,
    pub(super) vacant_by_size: SizeIndex,
    /// The free pieces at the growing end of a range, which are not in `free`. They serve only when no
    /// hole does, since they can serve any size by growing; and cutting one changes no index.
    pub(super) tails: Vec<PieceId>,
    /// The unassigned pieces, in the order that they are to be reviewed.
    unassigned: PieceQueue,
    /// Pieces that have been listed with work on them since the last `harvest`.
    changed: PieceQueue,
    /// The other free pieces that have work on them, by that work.
    pub(super) backlog: Backlog<PieceId>,
    idle: IdleStretches,
    pub(super) granules: Granules,
    /// The bytes that are not vacant.
    filled: usize,
    unassigned_bytes: usize,
}

impl Heap {
    /// Adds addresses with no memory behind them. Pieces never span two ranges.
    pub fn add_range(&mut self, extent: Extent) {
        let (state, pending) = (State::Vacant, Points::default());
        let id = self.pieces.add(Piece { extent, below: None, above: None, state, pending, has_idle_stretches: false });
        self.list(id);
    }

    /// As `add_range`, for pages that no piece may begin or end in unless they are one granule.
    pub fn add_range_for_large_pages(&mut self, extent: Extent) {
        self.add_range(extent);
        self.granules.add_range(extent, self.vacant[&extent.start]);
    }

    /// Forgets the range that begins at `start`, which must be wholly vacant.
    pub fn remove_range(&mut self, start: DeviceAddress) {
        let id = self.vacant[&start];
        self.unlist(id);
        self.pieces.remove(id);
    }

    /// Notes that vacant addresses now have one page, or one segment.
    pub fn fill(&mut self, extent: Extent) {
        let (_, &id) = self.vacant.range(..=extent.start).next_back().expect("the addresses are vacant");
        self.granules.fill(extent);
        let id = self.carve(id, extent);
        // Its start was not noted if it was cut off beyond the last page.
        self.granules.note_start(extent.start, id);
        self.filled += extent.bytes;
        self.settle(id, State::Free(FreeList::IDLE));
        self.tails.clone().into_iter().for_each(|tail| self.relist(tail));
    }

    /// Notes that `extent`, within the idle piece `id`, is losing its memory. Whatever of the piece lies below `extent`
    /// keeps the identity, and no other free piece loses its own.
    pub fn vacate(&mut self, id: PieceId, extent: Extent) {
        let id = self.carve(id, extent);
        self.filled -= extent.bytes;
        self.granules.vacate(extent);
        let vacant = self.settle(id, State::Vacant);
        if let Some(below) = self.pieces[vacant].below.filter(|&below| self.pieces[below].state != State::Taken) {
            self.relist(below);
        }
    }

    /// Takes `bytes` from the best fit among the idle pieces and those of `free_list`, unless a large page is in the way.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, free_list: FreeList) -> Option<Placed> {
        let piece = match (self.best_fit(bytes, free_list), self.best_fit(bytes, FreeList::IDLE)) {
            (Some(own), Some(idle)) => own.min(idle).piece,
            (Some(only), None) | (None, Some(only)) => only.piece,
            (None, None) => self.tails_for(free_list).find(|&tail| self.pieces[tail].extent.bytes >= bytes)?,
        };
        let start = self.pieces[piece].extent.start;
        if self.granules.page_across(start.byte_add(bytes)).is_some() {
            return None;
        }
        let piece = self.carve(piece, Extent { start, bytes });
        Some(Placed { piece, start, pending: std::mem::take(&mut self.pieces[piece].pending) })
    }

    /// Takes `extent`, which begins in `first` and lies in free pieces.
    #[inline]
    pub(super) fn take_from(&mut self, first: PieceId, extent: Extent) -> Placed {
        let piece = self.carve(first, extent);
        if self.pieces[piece].extent.bytes < extent.bytes {
            self.extend_to(piece, extent.end());
        }
        Placed { piece, start: extent.start, pending: std::mem::take(&mut self.pieces[piece].pending) }
    }

    /// Joins to a taken piece all that lies between it and `end`.
    #[cold]
    fn extend_to(&mut self, piece: PieceId, end: DeviceAddress) {
        while let Piece { extent, above: Some(above), .. } = self.pieces[piece]
            && extent.end() < end
        {
            let part = self.carve(above, Extent::between(extent.end(), end));
            self.join(piece, part);
        }
    }

    /// The tails that serve the stream of `free_list` at once.
    #[inline(always)]
    pub(super) fn tails_for(&self, free_list: FreeList) -> impl Iterator<Item = PieceId> {
        let serves = move |state| state == State::Free(free_list) || state == State::Free(FreeList::IDLE);
        self.tails.iter().copied().filter(move |&tail| serves(self.pieces[tail].state))
    }

    /// Where a taken piece begins.
    #[inline(always)]
    pub fn start_of(&self, id: PieceId) -> DeviceAddress {
        self.pieces[id].extent.start
    }

    #[inline(always)]
    pub(super) fn is_free(&self, id: PieceId) -> bool {
        matches!(self.pieces[id].state, State::Free(_))
    }

    #[inline(always)]
    pub fn has_large_pages(&self) -> bool {
        !self.granules.is_empty()
    }

    #[inline(always)]
    fn best_fit(&self, bytes: usize, free_list: FreeList) -> Option<Entry> {
        self.index_of(free_list)?.best_fit(bytes)
    }

    #[inline(always)]
    pub(super) fn index_of(&self, free_list: FreeList) -> Option<&SizeIndex> {
        self.free.get(free_list.slot())
    }

    /// Frees a piece for `free_list`. One with no work is idle at once, unless it can merge into that free list.
    #[inline(always)]
    pub fn give_back(&mut self, id: PieceId, pending: Points, free_list: FreeList) {
        let Piece { below, above, .. } = self.pieces[id];
        let is_in_list =
            |side: Option<PieceId>| side.is_some_and(|side| self.pieces[side].state == State::Free(free_list));
        let free_list =
            if pending.is_empty() && !is_in_list(below) && !is_in_list(above) { FreeList::IDLE } else { free_list };
        self.pieces[id].pending = pending;
        self.settle(id, State::Free(free_list));
    }

    /// The free pieces that are not known to be idle.
    pub fn busy(&self) -> impl Iterator<Item = (Extent, &Points)> {
        let lists = self.free.iter().enumerate().filter(|&(slot, _)| slot != FreeList::IDLE.slot());
        let listed = lists.flat_map(|(_, index)| index.rising_from(0)).map(|entry| entry.piece);
        let pieces = listed.chain(self.tails.iter().copied()).map(|id| &self.pieces[id]);
        pieces.filter(|piece| piece.state != State::Free(FreeList::IDLE)).map(|piece| (piece.extent, &piece.pending))
    }

    /// The idle pieces of at least `bytes`, smallest first, but with the ends of ranges last.
    pub fn idle_from(&self, bytes: usize) -> impl Iterator<Item = (PieceId, Extent)> {
        let listed = self.index_of(FreeList::IDLE).into_iter().flat_map(move |index| index.rising_from(bytes));
        let pieces = listed.map(|entry| entry.piece).chain(self.tails.iter().copied()).map(|id| (id, &self.pieces[id]));
        pieces
            .filter(move |(_, piece)| piece.state == State::Free(FreeList::IDLE) && piece.extent.bytes >= bytes)
            .map(|(id, piece)| (id, piece.extent))
    }

    /// Every piece that is free or vacant.
    pub(super) fn untaken(&self) -> impl Iterator<Item = PieceId> {
        let listed = self.free.iter().chain([&self.vacant_by_size]).flat_map(|index| index.rising_from(0));
        listed.map(|entry| entry.piece).chain(self.tails.iter().copied())
    }

    /// The bytes that have memory behind them.
    pub fn filled(&self) -> usize {
        self.filled
    }

    /// The bytes of the unassigned pieces.
    pub fn unassigned_bytes(&self) -> usize {
        self.unassigned_bytes
    }

    /// The bytes of the granules that taken pieces touch, if ranges are whole granules.
    pub fn touched(&self) -> usize {
        let is_free = |id: &PieceId| self.is_free(*id);
        let firsts = self.untaken().filter(|id| is_free(id) && self.pieces[*id].below.filter(is_free).is_none());
        let runs = firsts.filter_map(|first| {
            let last = std::iter::successors(Some(first), |&id| self.pieces[id].above.filter(is_free)).last()?;
            Extent::between(self.pieces[first].extent.start, self.pieces[last].extent.end()).granules_within()
        });
        self.filled - runs.map(|run| run.bytes).sum::<usize>()
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.busy().flat_map(|(_, pending)| pending.iter()).filter(|point| !point.is_over()).collect()
    }

    /// Cuts out the idle stretches, and lists as idle the pieces whose work `sweep` has found to be over. Pieces enter the
    /// backlog only here, to keep that cost out of a drop.
    pub fn harvest(&mut self, sweep: &mut Sweep) {
        while let Some(id) = self.changed.pop() {
            let piece = &mut self.pieces[id];
            if !matches!(piece.state, State::Free(free_list) if free_list != FreeList::IDLE) {
                continue;
            }
            if let Some(idle) = piece.has_idle_stretches.then(|| self.idle.last_in(piece.extent)).flatten() {
                // What is left on each side is listed anew, and so comes round again.
                let id = self.carve(id, idle);
                self.pieces[id].pending = Points::default();
                self.settle(id, State::Free(FreeList::IDLE));
            } else {
                piece.has_idle_stretches = false;
                if !self.backlog.file(id, &piece.pending) {
                    self.mark_idle_if_over(id);
                }
            }
        }
        self.backlog.harvest(sweep).into_iter().for_each(|id| self.mark_idle_if_over(id));
    }

    /// Lists as idle the piece that now has this identity, if it is free and its work is over.
    fn mark_idle_if_over(&mut self, id: PieceId) {
        if self.is_free(id) && self.pieces[id].pending.iter().all(Point::is_over) {
            self.pieces[id].pending = Points::default();
            self.move_to(id, FreeList::IDLE);
        }
    }

    /// Shows `assign` the work on the next few unassigned pieces, and moves each to the free list that it names, if any. Each
    /// allocation can afford this.
    #[inline(always)]
    pub fn review_unassigned(&mut self, mut assign: impl FnMut(&mut Points) -> Option<FreeList>) {
        for _ in 0..REVIEWED_AT_ONCE.min(self.unassigned.len()) {
            if let Some(id) =
                self.unassigned.pop().filter(|&id| self.pieces[id].state == State::Free(FreeList::UNASSIGNED))
            {
                match assign(&mut self.pieces[id].pending) {
                    Some(free_list) => self.move_to(id, free_list),
                    None => self.unassigned.push(id),
                }
            }
        }
    }

    #[inline]
    fn move_to(&mut self, id: PieceId, free_list: FreeList) {
        self.unlist(id);
        self.settle(id, State::Free(free_list));
    }

    /// Cuts out of a free or vacant piece what it has of `extent`, which begins in it, and returns it as taken, with the piece's work.
    #[inline(always)]
    fn carve(&mut self, mut id: PieceId, extent: Extent) -> PieceId {
        self.unlist(id);
        if self.pieces[id].extent.start < extent.start {
            let rest = self.split(id, extent.start);
            self.list(std::mem::replace(&mut id, rest));
        }
        if self.pieces[id].extent.bytes > extent.bytes {
            let rest = self.split(id, extent.end());
            self.list(rest);
        }
        self.pieces[id].state = State::Taken;
        if std::mem::take(&mut self.pieces[id].has_idle_stretches) {
            self.idle.forget(extent);
        }
        id
    }

    /// Gives an unlisted piece its state, merges it with the neighbours that it may, and lists the result.
    #[inline(always)]
    fn settle(&mut self, mut id: PieceId, state: State) -> PieceId {
        while let Some(below) = self.pieces[id].below
            && self.merges(id, state, below)
        {
            self.unlist(below);
            self.merge(below, std::mem::replace(&mut id, below));
        }
        while let Some(above) = self.pieces[id].above
            && self.merges(id, state, above)
        {
            self.unlist(above);
            self.merge(id, above);
        }
        self.pieces[id].state = state;
        self.list(id);
        id
    }

    /// A stream's piece takes in idle neighbours, but an idle piece never joins a stream's.
    #[inline(always)]
    fn merges(&self, id: PieceId, state: State, neighbour: PieceId) -> bool {
        let other = &self.pieces[neighbour];
        match state {
            State::Free(FreeList::UNASSIGNED) => other.state == state && other.pending == self.pieces[id].pending,
            State::Free(_) => other.state == state || other.state == State::Free(FreeList::IDLE),
            _ => other.state == state,
        }
    }

    /// Cuts an unlisted piece at `at`, and returns the upper part, unlisted.
    #[inline(always)]
    fn split(&mut self, id: PieceId, at: DeviceAddress) -> PieceId {
        let Piece { extent, above, state, ref pending, has_idle_stretches, .. } = self.pieces[id];
        let (upper, pending) = (Extent::between(at, extent.end()), pending.clone());
        let upper =
            self.pieces.add(Piece { extent: upper, below: Some(id), above, state, pending, has_idle_stretches });
        self.pieces[id].extent = Extent::between(extent.start, at);
        self.pieces[id].above = Some(upper);
        self.granules.note_start(at, upper);
        if let Some(above) = above {
            self.pieces[above].below = Some(upper);
        }
        upper
    }

    /// Joins two free or vacant pieces. If one is large and idle, and the other is not, it is remembered as an idle stretch.
    #[inline(always)]
    fn merge(&mut self, lower: PieceId, upper: PieceId) {
        if !self.pieces[lower].pending.is_empty() || !self.pieces[upper].pending.is_empty() {
            for id in [lower, upper] {
                let piece = &mut self.pieces[id];
                if piece.extent.bytes >= GRANULE && piece.pending.iter().all(Point::is_over) {
                    self.idle.note(piece.extent);
                    piece.has_idle_stretches = true;
                }
            }
        }
        self.join(lower, upper);
    }

    /// Makes `upper` part of `lower`. Both are unlisted.
    #[inline(always)]
    fn join(&mut self, lower: PieceId, upper: PieceId) {
        let Piece { extent, above, has_idle_stretches, .. } = self.pieces[upper];
        let pending = self.pieces.remove(upper);
        self.granules.forget_start(extent.start, upper);
        let piece = &mut self.pieces[lower];
        piece.extent.bytes += extent.bytes;
        piece.above = above;
        piece.has_idle_stretches |= has_idle_stretches;
        piece.pending.merge(&pending);
        if let Some(above) = above {
            self.pieces[above].below = Some(lower);
        }
    }

    #[inline(always)]
    fn list(&mut self, id: PieceId) {
        let Piece { extent: Extent { start, bytes }, state, .. } = self.pieces[id];
        let State::Free(free_list) = state else { return self.list_vacant(Entry { bytes, start, piece: id }) };
        let is_range_end = |above| matches!(self.pieces[above], Piece { state: State::Vacant, above: None, .. });
        if self.pieces[id].above.is_some_and(is_range_end) {
            self.tails.push(id);
        } else {
            if free_list.slot() >= self.free.len() {
                self.free.resize_with(free_list.slot() + 1, SizeIndex::default);
            }
            self.free[free_list.slot()].insert(Entry { bytes, start, piece: id });
        }
        if free_list != FreeList::IDLE {
            self.changed.push(id);
            if free_list == FreeList::UNASSIGNED {
                self.unassigned.push(id);
                self.unassigned_bytes += bytes;
            }
        }
    }

    #[cold]
    fn list_vacant(&mut self, entry: Entry) {
        self.vacant.insert(entry.start, entry.piece);
        self.vacant_by_size.insert(entry);
    }

    #[cold]
    fn unlist_vacant(&mut self, entry: Entry) {
        self.vacant.remove(&entry.start);
        self.vacant_by_size.remove(entry);
    }

    #[inline(always)]
    fn unlist(&mut self, id: PieceId) {
        let Piece { extent: Extent { start, bytes }, state, .. } = self.pieces[id];
        if state == State::Free(FreeList::UNASSIGNED) {
            self.unassigned_bytes -= bytes;
        }
        match (state, self.tails.iter().position(|&tail| tail == id)) {
            (_, Some(tail)) => _ = self.tails.swap_remove(tail),
            (State::Free(free_list), None) => self.free[free_list.slot()].remove(Entry { bytes, start, piece: id }),
            (_, None) => self.unlist_vacant(Entry { bytes, start, piece: id }),
        }
    }

    fn relist(&mut self, id: PieceId) {
        self.unlist(id);
        self.list(id);
    }
}
