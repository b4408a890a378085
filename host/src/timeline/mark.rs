//! An event, together with the points that have finished once it has.

use super::events::PooledEvent;
use super::mirror::WHOLE_TICK;
use super::point::Point;
use super::points::Points;
use crate::driver::RawEvent;
use crate::id::DeviceId;
use crate::wait::reactor::Rank;

pub struct Mark {
    pub(super) point: Point,
    /// Set if the event is this one of several inside the work that ends at `point`. Then the point's end proves the
    /// event, but not the reverse.
    pub(super) part: Option<usize>,
    /// Some of what its stream followed when it was recorded.
    pub(super) follows: Points,
    /// All that its stream followed across devices.
    pub(super) peers: Points,
    pub(super) event: PooledEvent,
}

impl Mark {
    /// For an event that a graph records on its way to `end`. Its stream followed `peers` before it was launched.
    pub fn within(end: Point, part: usize, peers: Points, event: PooledEvent) -> Self {
        Self { point: end, part: Some(part), follows: Points::default(), peers, event }
    }

    pub fn is_partial(&self) -> bool {
        self.part.is_some()
    }

    pub fn point(&self) -> Point {
        self.point
    }

    pub fn device(&self) -> DeviceId {
        self.event.pool.driver.info().id
    }

    pub fn raw(&self) -> RawEvent {
        self.event.raw
    }

    /// The marks of one timeline are reached in this order.
    pub fn rank(&self) -> Rank {
        (self.point.count(), self.part.unwrap_or(WHOLE_TICK))
    }
}
