//! The search for when no single piece fits: a window over neighbouring free and vacant
//! pieces, placed so that it needs the least new memory.

use std::collections::BTreeSet;
use std::iter::successors;

use super::heap::{Heap, Placed};
use super::index::SizeIndex;
use super::piece::{FreeList, Piece, PieceId, State};
use crate::driver::Extent;
use crate::id::DeviceAddress;
use crate::timeline::{Point, Points};

pub struct Window {
    pub extent: Extent,
    /// Its vacant parts, lowest first.
    pub gaps: Vec<Extent>,
    /// The lowest piece that it overlaps.
    first: PieceId,
}

/// How many pieces of each list a quick search starts from, on each side of the size that it wants.
const SEEDS: usize = 8;

/// Which pieces a search starts from.
#[derive(Clone, Copy)]
pub enum Among<'a> {
    /// The ends of ranges, and the pieces nearest in size among the vacant, the idle, the unassigned, those of the streams of
    /// these points, and those of a few other streams. It costs the same in any heap.
    Nearest(&'a Points),
    All,
}

fn suits_a_window(piece: &Piece, usable: impl Fn(&Points) -> bool) -> bool {
    match piece.state {
        State::Taken => false,
        State::Free(_) => usable(&piece.pending),
        State::Vacant => true,
    }
}

impl Heap {
    /// The best window of `bytes` over vacant pieces and the free ones that are `usable`.
    pub fn find_window(&self, bytes: usize, among: Among<'_>, usable: impl Fn(&Points) -> bool) -> Option<Window> {
        let counts = |piece: &Piece| suits_a_window(piece, &usable);
        let mut best = None::<(_, Vec<PieceId>)>;
        self.each_run(bytes, among, counts, |run, whole| {
            if let Some((vacant, start)) = self.best_in_run(run, whole, bytes)
                && best.as_ref().is_none_or(|(score, _)| (vacant, whole.bytes, start) < *score)
            {
                best = Some(((vacant, whole.bytes, start), run.to_vec()));
            }
        });

        let ((.., start), mut pieces) = best?;
        let extent = Extent { start, bytes };
        pieces.retain(|&id| self.pieces[id].extent.overlap(extent).is_some());
        Some(self.window_over(&pieces, extent))
    }

    /// The window at `extent`, with no regard to large pages, if all its pieces are vacant, or free and `usable`.
    pub fn window_at(&self, extent: Extent, usable: impl Fn(&Points) -> bool) -> Option<Window> {
        let has_start = |&id: &PieceId| self.pieces[id].extent.addresses().contains(&extent.start);
        let first = self.piece_at(extent.start).or_else(|| self.untaken().find(has_start));
        let suits = |piece: &Piece| piece.extent.start < extent.end() && suits_a_window(piece, &usable);
        let pieces =
            Vec::from_iter(successors(first, |&id| self.pieces[id].above).take_while(|&id| suits(&self.pieces[id])));
        (self.pieces[*pieces.last()?].extent.end() >= extent.end()).then(|| self.window_over(&pieces, extent))
    }

    /// `pieces` are those that `extent` overlaps, lowest first.
    fn window_over(&self, pieces: &[PieceId], extent: Extent) -> Window {
        let vacant = pieces.iter().map(|&id| &self.pieces[id]).filter(|piece| piece.state == State::Vacant);
        Window { extent, gaps: vacant.filter_map(|piece| piece.extent.overlap(extent)).collect(), first: pieces[0] }
    }

    /// The low end of the best hole for `bytes`, with no regard to large pages, except that one whose end would be in an idle
    /// page comes first.
    pub fn find_hole(&self, bytes: usize, among: Among<'_>, usable: impl Fn(&Points) -> bool) -> Option<Extent> {
        let mut scores = Vec::new();
        let counts = |piece: &Piece| matches!(piece.state, State::Free(_)) && usable(&piece.pending);
        self.each_run(bytes, among, counts, |_, Extent { start, bytes: room }| {
            scores.push((self.idle_at(start.byte_add(bytes)).is_none(), room, start));
        });
        scores.into_iter().min().map(|(.., start)| Extent { start, bytes })
    }

    /// Visits the runs of neighbours that `count`, if they come to `bytes`.
    fn each_run(
        &self,
        bytes: usize,
        among: Among<'_>,
        count: impl Fn(&Piece) -> bool,
        mut visit: impl FnMut(&[PieceId], Extent),
    ) {
        let counts = |id: &PieceId| count(&self.pieces[*id]);
        let (seeds, reach): (Vec<_>, _) = match among {
            Among::Nearest(points) => (self.nearest(bytes, points), bytes),
            Among::All => {
                (self.untaken().filter(|&id| self.pieces[id].below.filter(counts).is_none()).collect(), usize::MAX)
            }
        };
        let mut run = Vec::new();
        for seed in seeds.into_iter().filter(counts) {
            let below = successors(self.pieces[seed].below, |&id| self.pieces[id].below);
            let above = successors(self.pieces[seed].above, |&id| self.pieces[id].above);
            run.clear();
            run.extend(self.within(reach, below).take_while(counts));
            run.reverse();
            run.push(seed);
            run.extend(self.within(reach, above).take_while(counts));
            let whole = Extent::between(self.pieces[run[0]].extent.start, self.pieces[run[run.len() - 1]].extent.end());
            if whole.bytes >= bytes {
                visit(&run, whole);
            }
        }
    }

    fn nearest(&self, bytes: usize, points: &Points) -> Vec<PieceId> {
        let near = self
            .indexes_near(points)
            .chain([&self.vacant_by_size])
            .flat_map(|index| index.rising_from(bytes).take(SEEDS).chain(index.falling_below(bytes).take(SEEDS)));
        near.map(|entry| entry.piece).chain(self.tails.iter().copied()).collect()
    }

    /// The free lists that a quick search looks in.
    pub(super) fn indexes_near(&self, points: &Points) -> impl Iterator<Item = &SizeIndex> {
        let streams = points.iter().map(Point::timeline).chain(self.backlog.some_timelines());
        let lists: BTreeSet<_> =
            streams.map(FreeList::of_stream).chain([FreeList::IDLE, FreeList::UNASSIGNED]).collect();
        lists.into_iter().filter_map(|list| self.index_of(list))
    }

    /// The first of `pieces`, until they come to `reach` bytes.
    fn within(&self, mut reach: usize, pieces: impl Iterator<Item = PieceId>) -> impl Iterator<Item = PieceId> {
        pieces.take_while(move |&id| {
            let left = reach.saturating_sub(self.pieces[id].extent.bytes);
            std::mem::replace(&mut reach, left) > 0
        })
    }

    /// Takes a window that has no gaps, and was found since the heap last changed.
    pub fn take_window(&mut self, window: &Window) -> Placed {
        self.take_from(window.first, window.extent)
    }

    /// The fewest vacant bytes that a window in this run can have, and where that window starts.
    /// Sliding a window changes its cost evenly until an end meets an edge, so it is enough to try edges, or the first
    /// place above each that the pages allow.
    fn best_in_run(&self, run: &[PieceId], whole: Extent, bytes: usize) -> Option<(usize, DeviceAddress)> {
        // Each piece, and the vacant bytes below it.
        let mut vacant = 0;
        let run: Vec<_> = run
            .iter()
            .map(|&id| {
                let (piece, below) = (&self.pieces[id], vacant);
                vacant += if piece.state == State::Vacant { piece.extent.bytes } else { 0 };
                (piece, below)
            })
            .collect();
        let vacant_below = |address: DeviceAddress| {
            let (piece, below) = run[run.partition_point(|(piece, _)| piece.extent.start <= address) - 1];
            below + if piece.state == State::Vacant { address.bytes_from(piece.extent.start) } else { 0 }
        };
        run.iter()
            .flat_map(|(piece, _)| {
                let ending_here = piece.extent.end().bytes_from(whole.start).checked_sub(bytes);
                [Some(piece.extent.start.bytes_from(whole.start)), ending_here]
            })
            .flatten()
            .filter_map(|offset| self.granules.fit(whole.top(whole.bytes - offset), bytes))
            .map(|start| (vacant_below(start.byte_add(bytes)) - vacant_below(start), start))
            .min()
    }
}
