//! Sets of points: the work that something must come after.

use std::collections::HashMap;
use std::{fmt, slice};

use smallvec::SmallVec;

use super::point::{Point, TimelineIndex};

/// Up to this many points are simply searched.
const FEW: usize = 8;

/// The latest of some points on each stream, in the order that the streams came.
///
/// It is nearly always empty or a single point, and every buffer and piece has some, so it is two
/// words and those cases take no loop.
#[derive(Clone)]
pub struct Points(Set);

#[derive(Clone)]
enum Set {
    One(Point),
    Other(Option<Box<Many>>),
}

#[derive(Clone, Default)]
struct Many {
    /// Two are common: a block's own stream and one other.
    points: SmallVec<[Point; 2]>,
    /// Where each timeline is in `points`, once there are more than a few.
    places: Option<HashMap<TimelineIndex, usize>>,
    /// How many were left by the latest `retain`.
    retained: usize,
}

impl Many {
    fn place_of(&self, point: Point) -> Option<usize> {
        match &self.places {
            Some(places) => places.get(&point.timeline()).copied(),
            None => self.points.iter().position(|known| known.shares_timeline(point)),
        }
    }

    fn insert(&mut self, point: Point) {
        if let Some(place) = self.place_of(point) {
            return self.points[place].tick = self.points[place].tick.max(point.tick);
        }
        self.points.push(point);
        match &mut self.places {
            Some(places) => _ = places.insert(point.timeline(), self.points.len() - 1),
            None => self.index(),
        }
    }

    fn index(&mut self) {
        let places = self.points.iter().map(|point| point.timeline()).zip(0..);
        self.places = (self.points.len() > FEW).then(|| places.collect());
    }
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
            Set::One(known) if known.shares_timeline(point) => known.tick = known.tick.max(point.tick),
            _ => self.insert_among_others(point),
        }
    }

    fn insert_among_others(&mut self, point: Point) {
        match &mut self.0 {
            Set::Other(Some(many)) => many.insert(point),
            _ => {
                let points = SmallVec::from_buf([self.as_slice()[0], point]);
                self.0 = Set::Other(Some(Box::new(Many { points, ..Many::default() })));
            }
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
        match &self.0 {
            Set::One(known) => known.covers(point),
            Set::Other(None) => false,
            Set::Other(Some(many)) => many.place_of(point).is_some_and(|place| many.points[place].covers(point)),
        }
    }

    /// Whether none is on another stream than `point`.
    #[inline]
    pub fn are_all_on_timeline_of(&self, point: Point) -> bool {
        match &self.0 {
            Set::One(known) => known.shares_timeline(point),
            Set::Other(others) => others.is_none(),
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Point> + '_ {
        self.as_slice().iter().copied()
    }

    #[inline]
    fn as_slice(&self) -> &[Point] {
        match &self.0 {
            Set::One(point) => slice::from_ref(point),
            Set::Other(many) => many.as_deref().map_or(&[], |many| &many.points),
        }
    }

    /// The last few to have come, for a use that can do without the rest.
    #[inline(always)]
    pub fn few(&self) -> Self {
        match self.as_slice() {
            points if points.len() > FEW => points[points.len() - FEW..].iter().copied().collect(),
            _ => self.clone(),
        }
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
        if let Set::Other(Some(many)) = &mut self.0 {
            let before = many.points.len();
            many.points.retain(|point| keep(*point));
            many.retained = many.points.len();
            match many.retained {
                0 | 1 => self.0 = many.points.pop().map_or(Set::Other(None), Set::One),
                left if left < before => many.index(),
                _ => {}
            }
        }
    }

    /// As `retain`, for points that do no harm if they stay. A large set is gone through only when it has doubled.
    #[inline(always)]
    pub fn prune(&mut self, keep: impl FnMut(Point) -> bool) {
        if !matches!(&self.0, Set::Other(Some(many)) if (FEW..2 * many.retained).contains(&many.points.len())) {
            self.retain(keep);
        }
    }

    /// Replaces each point for which `later` gives another, of the same stream.
    #[inline]
    pub fn advance(&mut self, later: impl Fn(Point) -> Option<Point>) {
        let points = match &mut self.0 {
            Set::One(point) => slice::from_mut(point),
            Set::Other(many) => many.as_deref_mut().map_or(&mut [][..], |many| &mut many.points),
        };
        for point in points {
            point.tick = later(*point).map_or(point.tick, |later| later.tick.max(point.tick));
        }
    }

    #[inline]
    pub fn forget_finished(&mut self) {
        if self.iter().any(Point::is_finished) {
            self.retain(|point| !point.is_finished());
        }
    }

    /// Whether all are already known to have finished.
    #[inline]
    pub fn are_finished(&self) -> bool {
        self.iter().all(Point::is_finished)
    }
}

/// Sets whose streams came in another order count as different.
impl PartialEq for Points {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let is_same = |(ours, theirs): (Point, Point)| ours.shares_timeline(theirs) && ours.tick == theirs.tick;
        self.as_slice().len() == other.as_slice().len() && self.iter().zip(other.iter()).all(is_same)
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
