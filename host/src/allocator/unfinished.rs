//! Where placement meets timelines: a free piece's unfinished work is a set of points.

use super::placement::{FreeList, Heap, Pending, PieceId};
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
        self.withheld().flat_map(|(_, pending)| pending.iter()).filter(|point| !point.is_over()).collect()
    }

    /// Opens the pieces whose work `sweep` has found to be over. Pieces enter `backlog` here, so that a drop files nothing.
    pub fn harvest(&mut self, backlog: &mut Backlog<PieceId>, sweep: &mut Sweep) {
        while let Some((id, pending)) = self.next_changed() {
            if !backlog.file(id, pending) {
                self.open_if_over(id);
            }
        }
        backlog.harvest(sweep).into_iter().for_each(|id| self.open_if_over(id));
    }
}

/// The verdict of a review that opens the pieces whose work is known to have finished.
pub fn open_if_finished(pending: &mut Points) -> Option<FreeList> {
    pending.retain(|point| !point.is_over());
    pending.is_empty().then_some(FreeList::OPEN)
}
