//! The unfinished work on one buffer.

use crate::driver::Access;
use crate::error::Result;
use crate::primitives::{QuickGuard, QuickMutex};
use crate::queue::Queue;
use crate::timeline::{Point, Points};

/// Locked, because readers on several threads note their uses through `&`.
#[derive(Debug, Default)]
pub struct Tracker(QuickMutex<Uses>);

#[derive(Clone, Debug, Default)]
struct Uses {
    /// What a read must come after. More than one only when parts were joined or memory inherited.
    writes: Points,
    /// What a write must come after: the last read on each stream, and the writes that no read follows.
    all: Points,
    /// Streams that may use the buffer unseen until it is dropped, each named by one of its points.
    /// Few buffers have any.
    recorded: Option<Box<Points>>,
}

impl Uses {
    #[inline]
    fn before(&self, access: Access) -> &Points {
        match access {
            Access::Read => &self.writes,
            Access::Write => &self.all,
        }
    }
}

impl Tracker {
    /// For memory that comes with the unfinished work of its earlier owners.
    #[inline(always)]
    pub fn inheriting(work: Points) -> Self {
        Self(QuickMutex::new(Uses { writes: work.clone(), all: work, recorded: None }))
    }

    pub fn duplicate(&self) -> Self {
        Self(QuickMutex::new(self.0.lock().clone()))
    }

    /// The work that an access must come after.
    pub fn before(&self, access: Access) -> Points {
        self.0.lock().before(access).clone()
    }

    /// Makes `queue` wait for whatever an access must come after and it does not follow yet.
    #[inline(always)]
    pub fn order(&self, queue: &Queue, access: Access) -> Result<()> {
        let uses = self.0.lock();
        let is_in_order = uses.before(access).are_all_beside(queue.start());
        if is_in_order { Ok(()) } else { Self::order_across_streams(uses, queue, access) }
    }

    #[inline(never)]
    fn order_across_streams(uses: QuickGuard<'_, Uses>, queue: &Queue, access: Access) -> Result<()> {
        let mut missing = Points::default();
        for point in uses.before(access).iter() {
            if !queue.follows(point) {
                missing.insert(point);
            }
        }
        drop(uses);
        queue.follow_all(&missing)
    }

    /// Notes an access that was ordered, and then queued at `point`.
    #[inline(always)]
    pub fn note(&self, point: Point, access: Access) {
        let Uses { writes, all, .. } = &mut *self.0.lock();
        match access {
            Access::Read => {
                all.prune(|earlier| !writes.covers(earlier) && !earlier.is_finished());
                all.insert(point);
            }
            Access::Write => (*writes, *all) = (point.into(), point.into()),
        }
    }

    pub fn record_stream(&self, stream: Point) {
        self.0.lock().recorded.get_or_insert_default().insert(stream);
    }

    /// Takes on the uses of a part.
    pub fn absorb(&self, part: &mut Self) {
        let (mut uses, part) = (self.0.lock(), part.0.get_mut());
        uses.writes.merge(&part.writes);
        uses.all.merge(&part.all);
        if let Some(recorded) = &part.recorded {
            uses.recorded.get_or_insert_default().merge(recorded);
        }
    }

    /// The work that must finish before the memory is used again. `home` is the allocating stream.
    #[inline(always)]
    pub fn finish(&mut self, home: Option<Point>) -> Points {
        let Uses { all, recorded, .. } = self.0.get_mut();
        // Work queued on a raw handle is never counted, so such a stream is as good as recorded.
        let exposed_tail = |point: Point| point.is_exposed().then(|| point.stream_tail()).flatten();
        let mut after = std::mem::take(all);
        after.advance(exposed_tail);
        after.extend(home.and_then(exposed_tail));
        if let Some(recorded) = recorded {
            after.extend(recorded.iter().filter_map(Point::stream_tail));
        }
        after
    }
}
