//! The unfinished work on one buffer.

use std::sync::{Arc, Weak};

use super::foreign_uses::ForeignUses;
use super::in_graphs::{
    Entries, EntryRuns, FIRST_DELAY, GraphUse, LockTime, ReplayLock, ReplayLocks, ReplayPoint, replays_before,
};
use crate::allocator::{Group, Growable};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::{Mutex, QuickGuard, QuickMutex, thread_number};
use crate::stream::capturing;
use crate::timeline::{Point, Points, Queue};
use crate::wait::Deadline;

/// Locked, because readers on several threads note their uses through `&`.
#[derive(Debug, Default)]
pub struct Tracker(QuickMutex<Uses>);

#[derive(Debug, Default)]
struct Uses {
    /// What a read must come after. More than one only when parts were joined or memory inherited.
    writes: Points,
    /// What a write must come after: the last read on each stream, and the writes that no read follows.
    all: Points,
    /// Few buffers have any.
    others: Option<Box<Others>>,
}

/// Uses that are not noted one by one, and the memory group that every use must be cleared with.
#[derive(Debug, Default)]
struct Others {
    /// Streams that may use the buffer unseen until it is dropped, each named by one of its points.
    recorded: Points,
    graphs: EntryRuns,
    foreign: ForeignUses,
    pending_reads: Vec<Weak<Copies>>,
    group: Option<Arc<Group>>,
    /// Set if the buffer can be resized, which a capture must allow for.
    growable: Option<Arc<Growable>>,
}

/// The copies that a pending read has queued, or None once it may queue no more. It is locked while one is queued.
pub type Copies = Mutex<Option<Points>>;

impl Uses {
    #[inline]
    fn before(&self, access: Access) -> &Points {
        match access {
            Access::Read => &self.writes,
            Access::Write => &self.all,
        }
    }

    fn conflicts(&mut self, access: Access) -> Entries {
        self.others.as_mut().map_or_else(Entries::new, |others| others.graphs.conflicts(access))
    }

    fn check_foreign(&self, access: Access) -> Result<()> {
        self.others.as_ref().map_or(Ok(()), |others| others.foreign.check(access))
    }

    fn group(&self) -> Option<Arc<Group>> {
        self.others.as_ref()?.group.clone()
    }

    fn absorb(&mut self, other: &Self) {
        self.writes.merge(&other.writes);
        self.all.merge(&other.all);
        let Some(Others { recorded, pending_reads, foreign, .. }) = other.others.as_deref() else { return };
        if !recorded.is_empty() || !pending_reads.is_empty() || foreign.is_in_graph() {
            let ours = self.others.get_or_insert_default();
            ours.foreign.merge(foreign);
            ours.recorded.merge(recorded);
            ours.pending_reads.extend(pending_reads.iter().filter(|read| read.strong_count() > 0).cloned());
        }
    }

    fn graphs_mut(&mut self) -> &mut EntryRuns {
        &mut self.others.get_or_insert_default().graphs
    }

    fn take_graphs(&mut self) -> Option<EntryRuns> {
        self.others.as_mut().map(|others| std::mem::take(&mut others.graphs))
    }
}

impl Tracker {
    /// For memory that comes with the unfinished work of its earlier owners.
    #[inline(always)]
    pub fn inheriting(work: Points) -> Self {
        Self(QuickMutex::new(Uses { writes: work.clone(), all: work, others: None }))
    }

    /// The tracker for the bytes from `at` on. Both go on from the uses so far. Recorded streams and pending reads stay with
    /// this one, since they matter only when the whole allocation is freed.
    pub fn split_off(&mut self, at: DeviceAddress) -> Self {
        let Uses { writes, all, others } = self.0.get_mut();
        let others = others.as_mut().map(|it| {
            let (graphs, foreign, group) = (it.graphs.split_off(at), it.foreign.clone(), it.group.clone());
            Box::new(Others { graphs, foreign, group, ..Others::default() })
        });
        Self(QuickMutex::new(Uses { writes: writes.clone(), all: all.clone(), others }))
    }

    /// The memory group that must be awake for any use.
    pub fn group(&self) -> Option<Arc<Group>> {
        self.0.lock().group()
    }

    pub fn set_group(&mut self, group: Arc<Group>) {
        self.0.get_mut().others.get_or_insert_default().group = Some(group);
    }

    pub fn growable(&self) -> Option<Arc<Growable>> {
        self.0.lock().others.as_ref()?.growable.clone()
    }

    pub fn set_growable(&mut self, memory: Arc<Growable>) {
        self.0.get_mut().others.get_or_insert_default().growable = Some(memory);
    }

    /// The work that an access must come after.
    pub fn before(&self, access: Access) -> Points {
        self.0.lock().before(access).clone()
    }

    /// Makes `queue` wait for whatever an access must come after and it does not follow yet.
    #[inline(always)]
    pub fn order(&self, queue: &Queue, access: Access, locks: &mut ReplayLocks) -> Result<()> {
        let uses = self.0.lock();
        let is_in_order = uses.others.is_none() && uses.before(access).are_all_on_timeline_of(queue.start());
        if is_in_order { Ok(()) } else { Self::order_slowly(uses, queue, access, locks) }
    }

    #[inline(never)]
    fn order_slowly(
        mut uses: QuickGuard<'_, Uses>,
        queue: &Queue,
        access: Access,
        locks: &mut ReplayLocks,
    ) -> Result<()> {
        uses.check_foreign(access)?;
        let mut missing = Points::default();
        for point in uses.before(access).iter() {
            if !queue.follows(point) {
                missing.insert(point);
            }
        }
        let (entries, group) = (uses.conflicts(access), uses.group());
        drop(uses);
        locks.keep_awake(group)?;
        if !entries.is_empty() {
            locks.add(entries.clone(), access)?;
            replays_before(&entries, access).iter().try_for_each(|replay| replay.order(queue))?;
        }
        queue.follow_all(&missing)
    }

    /// Blocks until the host may make an access, which it may for as long as it has the result.
    pub fn wait_for_host(&self, access: Access, deadline: Deadline) -> Result<Option<ReplayLock>> {
        let mut uses = self.0.lock();
        uses.check_foreign(access)?;
        let (work, entries) = (uses.before(access).clone(), uses.conflicts(access));
        drop(uses);
        if entries.is_empty() {
            return work.wait(deadline).map(|()| None);
        }
        capturing::refuse(if access == Access::Read { "read_at" } else { "write_at" })?;
        let wait_for_replays = |deadline| replays_before(&entries, access).iter().try_for_each(|it| it.wait(deadline));
        work.wait(deadline)?;
        // First without the lock, which would make a replay wait for the GPU. Then with it, for the replays that came
        // meanwhile, or a thread that keeps replaying could keep the host out for ever. But those may be waiting for
        // that thread, so the lock is given back after a while.
        let mut delay = FIRST_DELAY;
        loop {
            wait_for_replays(deadline)?;
            let lock = ReplayLock::for_use(thread_number(), entries.clone(), access, LockTime::Long, deadline)?;
            let is_last_try = deadline.left() <= delay;
            match wait_for_replays(if is_last_try { deadline } else { Deadline::after(delay) }) {
                Err(Error::Timeout { .. }) if !is_last_try => delay *= 2,
                outcome => return outcome.map(|()| Some(lock)),
            }
        }
    }

    /// The entries whose graphs may conflict with an access.
    pub fn conflicts(&self, access: Access) -> Entries {
        self.0.lock().conflicts(access)
    }

    /// Fails if a graph could be replayed in conflict with an access. It is for accesses whose end we are not told of.
    pub fn check_lendable(&self, access: Access) -> Result<()> {
        self.0.lock().check_foreign(access)?;
        if self.conflicts(access).iter().any(|entry| entry.has_conflict(access)) {
            Err(Error::HeldByGraph)
        } else {
            Ok(())
        }
    }

    /// Fails if a graph of ours may not make this access.
    pub fn check_capturable(&self, access: Access) -> Result<()> {
        self.0.lock().others.as_ref().map_or(Ok(()), |others| others.foreign.check_capturable(access))
    }

    /// `work` must not drop a graph.
    pub fn with_foreign<R>(&self, work: impl FnOnce(&mut ForeignUses) -> R) -> R {
        work(&mut self.0.lock().others.get_or_insert_default().foreign)
    }

    /// Notes what a graph that is being captured does.
    pub fn add_graph_use(&self, graph_use: GraphUse) {
        let mut uses = self.0.lock();
        let work = graph_use.usage.access().map(|access| uses.before(access).clone());
        uses.graphs_mut().add(graph_use, &work.unwrap_or_default());
    }

    /// All the work on it, unless a graph may add more.
    #[inline]
    pub fn all_work(&mut self) -> Option<Points> {
        match self.0.get_mut() {
            Uses { others: None, all, .. } => Some(all.clone()),
            Uses { others: Some(others), .. } if others.foreign.is_in_graph() => None,
            Uses { others: Some(others), all, .. } => others.graphs.all().try_fold(all.clone(), |mut work, entry| {
                (!entry.is_used()).then(|| work.merge(&entry.work_left())).map(|()| work)
            }),
        }
    }

    /// As `note`, for a write, and with no lock.
    #[inline]
    pub fn restart(&mut self, point: Point) {
        let Uses { writes, all, .. } = self.0.get_mut();
        (*writes, *all) = (point.into(), point.into());
    }

    /// Whether any graph that may still run uses it.
    pub fn is_in_graph(&self) -> bool {
        let is_used =
            |others: &Others| others.graphs.all().any(|entry| entry.is_used()) || others.foreign.is_in_graph();
        self.0.lock().others.as_deref().is_some_and(is_used)
    }

    /// All the work that the host must wait for, if no graph that conflicts can be replayed again.
    pub fn before_host(&self, access: Access) -> Points {
        let mut uses = self.0.lock();
        let (mut work, entries) = (uses.before(access).clone(), uses.conflicts(access));
        drop(uses);
        work.extend(replays_before(&entries, access).iter().map(ReplayPoint::end));
        work
    }

    #[inline(always)]
    pub fn may_be_in_graph(&mut self) -> bool {
        self.0.get_mut().others.is_some()
    }

    /// Forgets its graphs, and returns them.
    pub fn take_graphs(&mut self) -> Entries {
        self.0.get_mut().take_graphs().iter().flat_map(EntryRuns::all).cloned().collect()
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
        self.group().inspect(|group| group.record_stream(stream));
    }

    /// Has `finish` end a pending read, if that is still open by then.
    pub fn add_pending_read(&self, copies: &Arc<Copies>) {
        let mut uses = self.0.lock();
        let reads = &mut uses.others.get_or_insert_default().pending_reads;
        if reads.len() == reads.capacity() {
            reads.retain(|read| read.strong_count() > 0);
            reads.reserve(reads.len());
        }
        reads.push(Arc::downgrade(copies));
    }

    /// Takes on the uses of a part, but not its graphs.
    pub fn absorb(&self, part: &mut Self) {
        self.0.lock().absorb(part.0.get_mut());
    }

    /// Takes on all of the part that follows, which begins at `at`.
    pub fn join(&mut self, next: &mut Self, at: DeviceAddress) {
        let (uses, next) = (self.0.get_mut(), next.0.get_mut());
        uses.absorb(next);
        if uses.others.is_some() || next.others.is_some() {
            uses.graphs_mut().join(next.take_graphs().unwrap_or_default(), at);
        }
    }

    /// Takes on all the uses of `proxy`, which has been tracking this memory in its place, and has followed its graphs' work.
    pub fn take_over(&mut self, proxy: &mut Self) {
        let (uses, proxy) = (self.0.get_mut(), proxy.0.get_mut());
        uses.absorb(proxy);
        proxy.others.iter().for_each(|others| uses.graphs_mut().clone_from(&others.graphs));
    }

    /// As `finish`, with its replays too, for a buffer that gives up only some of its memory.
    pub fn work_so_far(&mut self, home: Option<Point>) -> Points {
        let own = self.finish(home);
        self.withhold(&own);
        self.before_host(Access::Write)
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
            others.finish(&mut after);
        }
        after
    }
}

impl Others {
    #[inline(never)]
    fn finish(&self, after: &mut Points) {
        after.extend(self.recorded.iter().filter_map(Point::stream_tail));
        let open_reads = self.pending_reads.iter().filter_map(Weak::upgrade);
        open_reads.for_each(|copies| after.merge(&copies.lock().take().unwrap_or_default()));
    }
}
