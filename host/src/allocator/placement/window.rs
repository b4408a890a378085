//! The thorough search, for when no single piece fits: a window over neighbouring free and vacant
//! pieces, placed so that it needs the least new memory.

use std::iter::successors;

use super::heap::{Heap, Pending, PieceId, Placed, State};
use crate::driver::Extent;
use crate::id::DeviceAddress;

pub struct Window {
    pub extent: Extent,
    /// Its vacant parts, lowest first.
    pub gaps: Vec<Gap>,
    /// The pieces that it overlaps, lowest first.
    pieces: Vec<PieceId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Gap {
    /// The vacant addresses within the window.
    pub needed: Extent,
    /// The whole vacant piece that they lie in.
    pub available: Extent,
}

impl<P: Pending> Heap<P> {
    /// The best window of `bytes` over vacant pieces and the free ones that are `usable`.
    pub fn find_window(&self, bytes: usize, usable: impl Fn(&P) -> bool) -> Option<Window> {
        let counts = |id: &PieceId| match self.pieces[*id].state {
            State::Taken => false,
            State::Free(_) => usable(&self.pieces[*id].pending),
            State::Vacant => true,
        };
        let run_from = |first| successors(Some(first), |&id| self.pieces[id].above.filter(counts));
        let untaken = self.free_pieces().map(|(id, ..)| id).chain(self.vacant.values().copied());
        let (_, first, start) = untaken
            .filter(|id| counts(id) && self.pieces[*id].below.filter(counts).is_none())
            .filter_map(|first| {
                let room: usize = run_from(first).map(|id| self.pieces[id].extent.bytes).sum();
                let (vacant, start) = (room >= bytes).then(|| self.best_in_run(run_from(first), bytes))??;
                Some(((vacant, room, start), first, start))
            })
            .min()?;

        let extent = Extent { start, bytes };
        let pieces: Vec<_> = run_from(first).filter(|&id| self.pieces[id].extent.overlap(extent).is_some()).collect();
        let vacant = pieces.iter().map(|&id| &self.pieces[id]).filter(|piece| piece.state == State::Vacant);
        let gaps =
            vacant.filter_map(|piece| Some(Gap { needed: piece.extent.overlap(extent)?, available: piece.extent }));
        Some(Window { extent, gaps: gaps.collect(), pieces })
    }

    /// Takes a window that has no gaps, and was found since the heap last changed.
    pub fn take_window(&mut self, window: &Window) -> Placed<P> {
        let carve = |id: &PieceId| {
            let part = self.pieces[*id].extent.overlap(window.extent).expect("the window overlaps its pieces");
            self.carve(*id, part)
        };
        let parts: Vec<_> = window.pieces.iter().map(carve).collect();
        let piece = parts[0];
        parts[1..].iter().for_each(|&part| self.join(piece, part));
        Placed { piece, start: window.extent.start, pending: std::mem::take(&mut self.pieces[piece].pending) }
    }

    /// The fewest vacant bytes that a window in this run can have, and where that window starts.
    /// Sliding a window changes its cost evenly until an end meets an edge, so edges are enough to try.
    fn best_in_run(&self, run: impl Iterator<Item = PieceId>, bytes: usize) -> Option<(usize, DeviceAddress)> {
        // Each piece, and the vacant bytes below it.
        let mut vacant = 0;
        let run: Vec<_> = run
            .map(|id| {
                let (piece, below) = (&self.pieces[id], vacant);
                vacant += if piece.state == State::Vacant { piece.extent.bytes } else { 0 };
                (piece, below)
            })
            .collect();
        let vacant_below = |address: DeviceAddress| {
            let (piece, below) = run[run.partition_point(|(piece, _)| piece.extent.start <= address) - 1];
            below + if piece.state == State::Vacant { address.bytes_from(piece.extent.start) } else { 0 }
        };
        let whole = Extent::between(run.first()?.0.extent.start, run.last()?.0.extent.end());
        run.iter()
            .flat_map(|(piece, _)| {
                let ending_here = piece.extent.end().bytes_from(whole.start).checked_sub(bytes);
                [Some(piece.extent.start.bytes_from(whole.start)), ending_here]
            })
            .flatten()
            .filter(|offset| offset + bytes <= whole.bytes)
            .map(|offset| whole.start.byte_add(offset))
            .map(|start| (vacant_below(start.byte_add(bytes)) - vacant_below(start), start))
            .min()
    }
}
