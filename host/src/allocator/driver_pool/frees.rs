//! The memory that has been freed to a pool in stream order. Until a free has finished, only a stream that follows it
//! can have its bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::timeline::{Mark, Point, Queue, TimelineIndex};

/// How many streams' frees each call looks at again, so that its cost does not grow with their number.
const REVIEWED: usize = 4;

#[derive(Default)]
pub struct Frees {
    /// The latest free on each stream, and the bytes freed there that are not known to be any stream's to take.
    latest: HashMap<TimelineIndex, (Arc<Mark>, usize)>,
    /// The sum of those bytes.
    withheld: usize,
    /// The streams in the order that they are due a look. Some may have been forgotten.
    turns: VecDeque<TimelineIndex>,
}

impl Frees {
    pub fn withheld(&self) -> usize {
        self.withheld
    }

    pub fn marks(&self) -> Vec<Arc<Mark>> {
        self.latest.values().map(|(free, _)| free.clone()).collect()
    }

    pub fn note(&mut self, free: Arc<Mark>, bytes: usize) {
        let (noted, freed) = self.latest.entry(free.point().timeline()).or_insert_with(|| {
            self.turns.push_back(free.point().timeline());
            (free.clone(), 0)
        });
        // Two threads that free on one stream may get here in either order.
        if !noted.point().covers(free.point()) {
            *noted = free;
        }
        *freed += bytes;
        self.withheld += bytes;
    }

    /// Those that have since been overtaken by a later free stay.
    pub fn forget(&mut self, frees: &[Arc<Mark>]) {
        for free in frees {
            let timeline = free.point().timeline();
            if self.latest.get(&timeline).is_some_and(|(noted, _)| Arc::ptr_eq(noted, free)) {
                self.withheld -= self.latest.remove(&timeline).map_or(0, |(_, bytes)| bytes);
            }
        }
        if self.turns.len() > 2 * self.latest.len() {
            self.turns = self.latest.keys().copied().collect();
        }
    }

    /// Looks at a few streams, and returns the last frees of those that have gone.
    pub fn review(&mut self) -> Vec<Arc<Mark>> {
        let mut orphans = Vec::new();
        for _ in 0..REVIEWED.min(self.turns.len()) {
            let Some((free, bytes)) = self.turns.pop_front().and_then(|next| self.latest.get_mut(&next)) else {
                continue;
            };
            self.turns.push_back(free.point().timeline());
            if free.point().is_over() {
                self.withheld -= std::mem::take(bytes);
            }
            orphans.extend(free.point().stream_tail().is_none().then(|| free.clone()));
        }
        orphans
    }

    /// The withheld bytes that `queue` is not known to be able to take.
    pub fn out_of_reach(&self, queue: &Queue) -> usize {
        let frees = near(queue).filter_map(|timeline| self.latest.get(&timeline));
        self.withheld - frees.filter(|(free, _)| queue.follows(free.point())).map(|(_, bytes)| bytes).sum::<usize>()
    }

    /// Notes that `queue` has taken `bytes`, from the frees that it follows as far as they go.
    pub fn reuse(&mut self, queue: &Queue, mut bytes: usize) {
        for timeline in near(queue) {
            if let Some((_, freed)) = self.latest.get_mut(&timeline).filter(|(free, _)| queue.follows(free.point())) {
                let reused = bytes.min(*freed);
                (*freed, bytes, self.withheld) = (*freed - reused, bytes - reused, self.withheld - reused);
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
