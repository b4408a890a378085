//! The unfinished work on one buffer.

use std::sync::Arc;

use super::replays::{Embargo, Replays, Tie};
use super::temporary::Stage;
use super::turns::{Turn, Visits};
use crate::capturing;
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::primitives::{QuickGuard, QuickMutex};
use crate::queue::Queue;
use crate::timeline::{Point, Points};
use crate::wait::Deadline;

/// Locked, because readers on several threads note their uses through `&`.
#[derive(Debug, Default)]
pub struct Tracker(QuickMutex<Uses>);

#[derive(Clone, Debug, Default)]
struct Uses {
    /// What a read must come after. More than one only when parts were joined or memory inherited.
    writes: Points,
    /// What a write must come after: the last read on each stream, and the writes that no read follows.
    all: Points,
    /// Few buffers have any.
    others: Option<Box<Others>>,
}

/// Uses that are not noted one by one.
#[derive(Clone, Debug, Default)]
struct Others {
    /// Streams that may use the buffer unseen until it is dropped, each named by one of its points.
    recorded: Points,
    /// One for each graph that uses it.
    ties: Vec<Tie>,
}

impl Others {
    fn add(&mut self, tie: Tie) {
        match self.ties.iter_mut().find(|known| Arc::ptr_eq(&known.graph, &tie.graph)) {
            Some(known) => known.absorb(&tie),
            None => self.ties.push(tie),
        }
    }
}

impl Uses {
    #[inline]
    fn before(&self, access: Access) -> &Points {
        match access {
            Access::Read => &self.writes,
            Access::Write => &self.all,
        }
    }

    /// The graphs that conflict with an access, and how far each must have got.
    fn conflicts(&mut self, access: Access) -> Vec<(Arc<Replays>, Stage)> {
        let Some(others) = &mut self.others else { return Vec::new() };
        others.ties.retain(|tie| tie.conflict(access).is_none() || !tie.graph.is_spent());
        others.ties.iter().filter_map(|tie| Some((tie.graph.clone(), tie.conflict(access)?))).collect()
    }
}

impl Tracker {
    /// For memory that comes with the unfinished work of its earlier owners.
    #[inline(always)]
    pub fn inheriting(work: Points) -> Self {
        Self(QuickMutex::new(Uses { writes: work.clone(), all: work, others: None }))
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
    pub fn order(&self, queue: &Queue, access: Access, visits: &mut Visits) -> Result<()> {
        let uses = self.0.lock();
        let is_in_order = uses.others.is_none() && uses.before(access).are_all_beside(queue.start());
        if is_in_order { Ok(()) } else { Self::order_slowly(uses, queue, access, visits) }
    }

    #[inline(never)]
    fn order_slowly(mut uses: QuickGuard<'_, Uses>, queue: &Queue, access: Access, visits: &mut Visits) -> Result<()> {
        let mut missing = Points::default();
        for point in uses.before(access).iter() {
            if !queue.follows(point) {
                missing.insert(point);
            }
        }
        let graphs = uses.conflicts(access);
        drop(uses);
        if !graphs.is_empty() {
            visits.add(graphs.iter().map(|(graph, _)| graph))?;
            graphs.iter().try_for_each(|(graph, stage)| graph.milestone(*stage).order(queue))?;
        }
        queue.follow_all(&missing)
    }

    /// Blocks until the host may make an access, which it may for as long as it has the result.
    pub fn wait_for_host(&self, access: Access, deadline: Deadline) -> Result<Option<Turn>> {
        let mut uses = self.0.lock();
        let (work, graphs) = (uses.before(access).clone(), uses.conflicts(access));
        drop(uses);
        if graphs.is_empty() {
            return work.wait(deadline).map(|()| None);
        }
        capturing::refuse(if access == Access::Read { "read_at" } else { "write_at" })?;
        work.wait(deadline)?;
        let milestones = || graphs.iter().map(|(graph, stage)| graph.milestone(*stage));
        loop {
            // Waiting with the turn would make a replay wait for the GPU.
            let awaited = milestones().map(|it| it.wait(deadline).map(|()| it.replay)).collect::<Result<Vec<_>>>()?;
            let turn = Turn::to_visit(graphs.iter().map(|(graph, _)| graph.clone()).collect(), deadline)?;
            if milestones().map(|it| it.replay).eq(awaited) {
                return Ok(Some(turn));
            }
            deadline.remaining("a pause between replays")?;
        }
    }

    /// Fails if a graph could be replayed in conflict with an access that has no end that we would know of.
    pub fn check_lendable(&self, access: Access) -> Result<()> {
        let graphs = self.0.lock().conflicts(access);
        if graphs.iter().all(|(graph, _)| graph.is_dropped()) { Ok(()) } else { Err(Error::HeldByGraph) }
    }

    /// Notes what a graph that is being captured does.
    pub fn tie(&self, tie: Tie) {
        let mut uses = self.0.lock();
        let is_known = |known: &Tie| Arc::ptr_eq(&known.graph, &tie.graph) && known.ordered >= tie.ordered;
        if !uses.others.as_ref().is_some_and(|others| others.ties.iter().any(is_known)) {
            uses.others.get_or_insert_default().ties.retain(|known| !known.graph.is_spent());
            if let Some(access) = tie.ordered {
                tie.graph.await_next(uses.before(access));
                let rivals = uses.conflicts(access).into_iter().filter(|(other, _)| !Arc::ptr_eq(other, &tie.graph));
                rivals.for_each(|(other, _)| tie.graph.rival(&other));
            }
        }
        uses.others.get_or_insert_default().add(tie);
    }

    /// Adds to `visits` the graphs that conflict with an access.
    pub fn visit(&self, access: Access, visits: &mut Visits) -> Result<()> {
        let graphs = self.0.lock().conflicts(access);
        visits.add(graphs.iter().map(|(graph, _)| graph))
    }

    /// All the work on it, unless a graph may add more.
    #[inline]
    pub fn all_work(&mut self) -> Option<Points> {
        match self.0.get_mut() {
            Uses { others: None, all, .. } => Some(all.clone()),
            _ => (!self.is_tied()).then(|| self.before_host(Access::Write)),
        }
    }

    /// As `note`, for a write, and with no lock.
    #[inline]
    pub fn restart(&mut self, point: Point) {
        let Uses { writes, all, .. } = self.0.get_mut();
        (*writes, *all) = (point.into(), point.into());
    }

    /// Stops the graphs that write it from being replayed.
    pub fn embargo_writers(&self) -> Vec<Embargo> {
        let writers = self.0.lock().conflicts(Access::Read);
        writers.into_iter().map(|(graph, _)| Embargo::on(graph)).collect()
    }

    /// Whether any graph that may still run uses it.
    pub fn is_tied(&self) -> bool {
        self.0.lock().others.as_ref().is_some_and(|others| others.ties.iter().any(|tie| !tie.graph.is_dropped()))
    }

    /// All the work that the host must wait for, if no graph that conflicts can be replayed again.
    pub fn before_host(&self, access: Access) -> Points {
        let mut uses = self.0.lock();
        let mut work = uses.before(access).clone();
        uses.conflicts(access).iter().for_each(|(graph, _)| work.merge(&graph.end()));
        work
    }

    #[inline(always)]
    pub fn may_be_tied(&mut self) -> bool {
        self.0.get_mut().others.is_some()
    }

    /// Forgets its ties, and returns the graphs that need the buffer kept.
    pub fn untie(&mut self) -> Vec<Arc<Replays>> {
        let ties = self.0.get_mut().others.iter_mut().flat_map(|others| std::mem::take(&mut others.ties));
        ties.filter(|tie| tie.own.is_none()).map(|tie| tie.graph).collect()
    }

    /// Withholds the memory until `work` has finished too.
    pub fn withhold(&self, work: &Points) {
        self.0.lock().all.merge(work);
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

    /// As `note`, when it may not have been ordered after every use so far.
    #[cold]
    pub fn note_beside_others(&self, point: Point, access: Access) {
        let Uses { writes, all, .. } = &mut *self.0.lock();
        for uses in [Some(all), (access == Access::Write).then_some(writes)].into_iter().flatten() {
            uses.prune(|earlier| !earlier.is_finished());
            uses.insert(point);
        }
    }

    pub fn record_stream(&self, stream: Point) {
        self.0.lock().others.get_or_insert_default().recorded.insert(stream);
    }

    /// Takes on the uses of a part.
    pub fn absorb(&self, part: &mut Self) {
        let (mut uses, part) = (self.0.lock(), part.0.get_mut());
        uses.writes.merge(&part.writes);
        uses.all.merge(&part.all);
        if let Some(theirs) = part.others.take() {
            let ours = uses.others.get_or_insert_default();
            ours.recorded.merge(&theirs.recorded);
            theirs.ties.into_iter().for_each(|tie| ours.add(tie));
        }
        // No graph has been ordered against the uses of both.
        uses.others.iter_mut().flat_map(|others| &mut others.ties).for_each(|tie| tie.ordered = None);
    }

    /// The work that must finish before the memory is used again. `home` is the allocating stream.
    #[inline(always)]
    pub fn finish(&mut self, home: Option<Point>) -> Points {
        let Uses { all, others, .. } = self.0.get_mut();
        // Work queued on a raw handle is never counted, so such a stream is as good as recorded.
        let exposed_tail = |point: Point| point.is_exposed().then(|| point.stream_tail()).flatten();
        let mut after = std::mem::take(all);
        after.advance(exposed_tail);
        after.extend(home.and_then(exposed_tail));
        if let Some(others) = others {
            after.extend(others.recorded.iter().filter_map(Point::stream_tail));
        }
        after
    }
}
