//! The memory that has been freed to a pool in stream order. Until a free has finished, only a stream that follows it
//! can have its bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::timeline::{Mark, Point, Queue, TimelineIndex};

/// How many streams' frees each call looks at again, so that its cost does not grow with their number.
const REVIEWED: usize = 4;

#[derive(Default)]
pub struct Frees {
    /// The latest free on each stream, and the bytes freed there whose free is not known to have finished.
    latest: HashMap<TimelineIndex, (Arc<Mark>, usize)>,
    /// The sum of those bytes.
    pub unfinished_bytes: usize,
    /// The streams in the order that they are to be reviewed. Some may have been forgotten.
    to_review: VecDeque<TimelineIndex>,
}

impl Frees {
    pub fn marks(&self) -> Vec<Arc<Mark>> {
        self.latest.values().map(|(free, _)| free.clone()).collect()
    }

    pub fn note(&mut self, free: Arc<Mark>, bytes: usize) {
        let (noted, freed) = self.latest.entry(free.point().timeline()).or_insert_with(|| {
            self.to_review.push_back(free.point().timeline());
            (free.clone(), 0)
        });
        // Two threads that free on one stream may get here in either order.
        if !noted.point().covers(free.point()) {
            *noted = free;
        }
        *freed += bytes;
        self.unfinished_bytes += bytes;
    }

    /// Those that have since been overtaken by a later free stay.
    pub fn forget(&mut self, frees: &[Arc<Mark>]) {
        for free in frees {
            let timeline = free.point().timeline();
            if self.latest.get(&timeline).is_some_and(|(noted, _)| Arc::ptr_eq(noted, free)) {
                self.unfinished_bytes -= self.latest.remove(&timeline).map_or(0, |(_, bytes)| bytes);
            }
        }
        if self.to_review.len() > 2 * self.latest.len() {
            self.to_review = self.latest.keys().copied().collect();
        }
    }

    /// Reviews a few streams, and returns the last frees of those that have gone.
    pub fn review(&mut self) -> Vec<Arc<Mark>> {
        let mut of_dropped_streams = Vec::new();
        for _ in 0..REVIEWED.min(self.to_review.len()) {
            let Some((free, bytes)) = self.to_review.pop_front().and_then(|next| self.latest.get_mut(&next)) else {
                continue;
            };
            self.to_review.push_back(free.point().timeline());
            if free.point().is_over() {
                self.unfinished_bytes -= std::mem::take(bytes);
            }
            of_dropped_streams.extend(free.point().stream_tail().is_none().then(|| free.clone()));
        }
        of_dropped_streams
    }

    /// The unfinished bytes that `queue` is not known to be able to take.
    pub fn unavailable_to(&self, queue: &Queue) -> usize {
        let frees = near(queue).filter_map(|timeline| self.latest.get(&timeline));
        self.unfinished_bytes
            - frees.filter(|(free, _)| queue.follows(free.point())).map(|(_, bytes)| bytes).sum::<usize>()
    }

    /// Notes that `queue` has taken `bytes`, from the frees that it follows as far as they go.
    pub fn reuse(&mut self, queue: &Queue, mut bytes: usize) {
        for timeline in near(queue) {
            if let Some((_, freed)) = self.latest.get_mut(&timeline).filter(|(free, _)| queue.follows(free.point())) {
                let reused = bytes.min(*freed);
                (*freed, bytes, self.unfinished_bytes) =
                    (*freed - reused, bytes - reused, self.unfinished_bytes - reused);
            }
        }
    }
}

/// Its own stream, and a few that it has waited for.
fn near(queue: &Queue) -> impl Iterator<Item = TimelineIndex> {
    let mut points = queue.some_followed();
    points.insert(queue.start());
    points.iter().map(Point::timeline).collect::<Vec<_>>().into_iter()
}
