//! Where placement meets timelines: a free piece's unfinished work is a set of points.

use super::placement::{FreeList, Heap, Pending};
use crate::timeline::{Points, TimelineIndex};

impl Pending for Points {
    #[inline]
    fn is_empty(&self) -> bool {
        Points::is_empty(self)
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
        self.free_pieces().flat_map(|(.., pending)| pending.iter()).filter(|point| !point.is_over()).collect()
    }
}

/// The verdict of a review that opens the pieces whose work is known to have finished.
pub fn open_if_finished(pending: &mut Points) -> Option<FreeList> {
    pending.retain(|point| !point.is_over());
    pending.is_empty().then_some(FreeList::OPEN)
}
