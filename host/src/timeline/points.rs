//! Sets of points: the work that something must come after.

use std::{fmt, slice};

use super::point::Point;
use crate::error::Result;
use crate::wait::{Deadline, poll_until};

/// The latest of some points on each stream.
///
/// It is nearly always empty or a single point, and every buffer and piece has some, so it is two
/// words and those cases take no loop.
#[derive(Clone)]
pub struct Points(Set);

#[derive(Clone)]
enum Set {
    One(Point),
    #[expect(clippy::box_collection, reason = "one word, so that it fits beside a point's null niche")]
    Other(Option<Box<Vec<Point>>>),
}

impl Default for Points {
    #[inline]
    fn default() -> Self {
        Self(Set::Other(None))
    }
}

impl Points {
    #[inline]
    pub fn insert(&mut self, point: Point) {
        match &mut self.0 {
            Set::Other(None) => self.0 = Set::One(point),
            Set::One(known) if known.is_beside(point) => known.tick = known.tick.max(point.tick),
            _ => self.insert_among_others(point),
        }
    }

    fn insert_among_others(&mut self, point: Point) {
        match &mut self.0 {
            Set::Other(Some(points)) => match points.iter_mut().find(|known| known.is_beside(point)) {
                Some(known) => known.tick = known.tick.max(point.tick),
                None => points.push(point),
            },
            _ => self.0 = Set::Other(Some(Box::new(self.iter().chain([point]).collect()))),
        }
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        if !other.is_empty() {
            self.extend(other.iter());
        }
    }

    #[inline]
    pub fn covers(&self, point: Point) -> bool {
        self.iter().any(|known| known.covers(point))
    }

    /// Whether none is on another stream than `point`.
    #[inline]
    pub fn are_all_beside(&self, point: Point) -> bool {
        match &self.0 {
            Set::One(known) => known.is_beside(point),
            Set::Other(others) => others.is_none(),
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Point> + '_ {
        let points = match &self.0 {
            Set::One(point) => slice::from_ref(point),
            Set::Other(points) => points.as_deref().map_or(&[][..], |points| points),
        };
        points.iter().copied()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self.0, Set::Other(None))
    }

    #[inline(always)]
    pub fn retain(&mut self, mut keep: impl FnMut(Point) -> bool) {
        match &mut self.0 {
            Set::Other(None) => {}
            Set::One(point) if keep(*point) => {}
            Set::One(_) => *self = Self::default(),
            Set::Other(Some(_)) => self.retain_among_others(keep),
        }
    }

    #[inline(never)]
    fn retain_among_others(&mut self, mut keep: impl FnMut(Point) -> bool) {
        if let Set::Other(Some(points)) = &mut self.0 {
            points.retain(|point| keep(*point));
            if points.len() < 2 {
                self.0 = points.pop().map_or(Set::Other(None), Set::One);
            }
        }
    }

    /// Replaces each point for which `later` gives another, of the same stream.
    #[inline]
    pub fn advance(&mut self, later: impl Fn(Point) -> Option<Point>) {
        let points = match &mut self.0 {
            Set::One(point) => slice::from_mut(point),
            Set::Other(points) => points.as_deref_mut().map_or(&mut [][..], |points| points),
        };
        for point in points {
            point.tick = later(*point).map_or(point.tick, |later| later.tick.max(point.tick));
        }
    }

    #[inline]
    pub fn forget_finished(&mut self) {
        self.retain(|point| !point.is_finished());
    }

    /// Whether all are already known to have finished.
    #[inline]
    pub fn are_finished(&self) -> bool {
        self.iter().all(Point::is_finished)
    }

    /// Whether all have finished. Every one is asked about, so that all get their events at once.
    pub fn poll(&self) -> Result<bool> {
        self.iter().try_fold(true, |all, point| Ok(point.poll()? && all))
    }

    /// Learns what it can about which have finished, for callers that can do without knowing.
    pub fn refresh(&self) {
        for point in self.iter() {
            // Even if the point itself is not finished, earlier work on its stream may be.
            if !point.poll_over() {
                point.line.catch_up();
            }
        }
    }

    /// Pieces until all have finished.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        let is_done = || if matches!(deadline, Deadline::Known) { Ok(self.are_finished()) } else { self.poll() };
        poll_until(deadline, "GPU work to finish", is_done)
    }
}

impl fmt::Debug for Points {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

impl From<Point> for Points {
    #[inline]
    fn from(point: Point) -> Self {
        Self(Set::One(point))
    }
}

impl Extend<Point> for Points {
    #[inline]
    fn extend<I: IntoIterator<Item = Point>>(&mut self, points: I) {
        points.into_iter().for_each(|point| self.insert(point));
    }
}

impl FromIterator<Point> for Points {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut set = Self::default();
        set.extend(points);
        set
    }
}
