//! Where placement meets timelines: a free piece's unfinished work is a set of points.

use super::heap::Heap;
use super::piece::{FreeList, Pending, PieceId};
use crate::timeline::{Backlog, Point, Points, Sweep, TimelineIndex};

impl Pending for Points {
    #[inline]
    fn is_empty(&self) -> bool {
        Points::is_empty(self)
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.iter().all(Point::is_over)
    }

    #[inline]
    fn absorb(&mut self, other: &Self) {
        self.merge(other);
    }
}

impl From<TimelineIndex> for FreeList {
    #[inline(always)]
    fn from(timeline: TimelineIndex) -> Self {
        Self::of_stream(timeline.get())
    }
}

impl Heap<Points> {
    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.busy().flat_map(|(_, pending)| pending.iter()).filter(|point| !point.is_over()).collect()
    }

    /// Lists as idle the pieces whose work `sweep` has found to be over. Pieces enter `backlog` only here, to keep that
    /// cost out of a drop.
    pub fn harvest(&mut self, backlog: &mut Backlog<PieceId>, sweep: &mut Sweep) {
        while let Some((id, pending)) = self.next_changed() {
            if !backlog.file(id, pending) {
                self.mark_idle_if_over(id);
            }
        }
        backlog.harvest(sweep).into_iter().for_each(|id| self.mark_idle_if_over(id));
    }
}
