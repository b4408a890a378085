//! Which graphs use which buffers.
//!
//! A graph that is being captured is *pending* on each buffer that it uses. When it is committed, it joins the groups
//! of those buffers, and a group of which it uses only some is split first. A split costs a step for each of the group's
//! graphs, and so does the merge that undoes it. Nothing else here costs more for a buffer that many graphs share.

#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::group::{BufferId, GraphId, Group, LayerIndex, Replay, Usage};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::timeline::{Mark, Point, Points, Queue};
use crate::wait::{Deadline, Wait, block};

/// Memory that its owner has dropped. Letting it go calls on the registry, so that is left to the caller.
pub type Kept = Arc<dyn Any + Send + Sync>;

/// A temporary's place in the order of its capture's allocations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TemporaryId(pub usize);

/// How far a replay must have got.
pub enum ReplayPoint {
    Layer(Arc<Mark>),
    End(Point),
}

impl ReplayPoint {
    /// Where its replay ends.
    pub fn end(&self) -> Point {
        match self {
            Self::Layer(layer) => layer.point(),
            Self::End(end) => *end,
        }
    }

    pub fn order(&self, queue: &Queue) -> Result<()> {
        match self {
            Self::Layer(layer) => queue.follow_mark(layer),
            Self::End(end) => queue.follow(*end),
        }
    }

    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        match self {
            Self::Layer(layer) => block(layer.clone().reached(Wait::Blocking(deadline))),
            Self::End(end) => Points::from(*end).wait(deadline),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct GroupId(u64);

#[derive(Default)]
pub struct Registry {
    graphs: FxHashMap<GraphId, Graph>,
    groups: FxHashMap<GroupId, Group>,
    buffers: FxHashMap<BufferId, Buffer>,
    issued: u64,
}

#[derive(Default)]
struct Graph {
    /// Some of these may have gone.
    groups: Vec<(GroupId, Usage)>,
    /// Likewise.
    pending: Vec<BufferId>,
    /// Work that its next replay must follow, and that its groups do not know of.
    awaited: Points,
    /// Of its latest replay.
    end: Option<Point>,
    layers: Vec<Arc<Mark>>,
    /// How many times it has been replayed with groups that might be merged.
    replays_before_merge: usize,
}

#[derive(Default)]
struct Buffer {
    /// None until a graph that uses it has been committed.
    group: Option<GroupId>,
    pending: BTreeMap<GraphId, Usage>,
    /// Set until the capture that allocated it has ended.
    temporary: Option<TemporaryId>,
    /// The unfinished work that a temporary's memory came with.
    inherited: Points,
    loans: usize,
    kept: Vec<Kept>,
}

/// What a graph does.
impl Registry {
    pub fn add_graph(&mut self) -> GraphId {
        let id = GraphId(self.next_id());
        self.graphs.insert(id, Graph::default());
        id
    }

    /// Makes `graph` pending on `buffer`. Its first replay is to follow `work`.
    pub fn add_use(&mut self, graph: GraphId, id: BufferId, usage: Usage, work: &Points) {
        let (Some(user), Some(buffer)) = (self.graphs.get_mut(&graph), self.buffers.get_mut(&id)) else { return };
        user.awaited.merge(work);
        user.awaited.merge(&buffer.inherited);
        let known = buffer.pending.entry(graph).or_insert_with(|| {
            user.pending.push(id);
            usage
        });
        *known = known.and(usage);
    }

    /// Asks `settle` of each temporary that `graph` is pending on: for what more the graph does to it, and for the work
    /// that its memory came with.
    pub fn settle(&mut self, graph: GraphId, settle: impl Fn(TemporaryId) -> Option<(Usage, Points)>) {
        for id in &self.graphs[&graph].pending {
            if let Some(buffer) = self.buffers.get_mut(id)
                && let Some((usage, inherited)) = buffer.temporary.and_then(&settle)
            {
                buffer.pending.entry(graph).and_modify(|known| *known = known.and(usage));
                buffer.inherited = inherited;
            }
        }
    }

    /// Says that `graph` will use no more buffers.
    pub fn commit(&mut self, graph: GraphId) {
        let Some(user) = self.graphs.get_mut(&graph).filter(|user| !user.pending.is_empty()) else { return };
        let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for id in std::mem::take(&mut user.pending) {
            if let Some(buffer) = self.buffers.get_mut(&id)
                && let Some(usage) = buffer.pending.remove(&graph)
            {
                buffer.temporary = None;
                alike.entry((buffer.group, usage)).or_default().push(id);
            }
        }
        for ((old, usage), buffers) in alike {
            let whole = old.filter(|old| self.groups[old].buffers.len() == buffers.len());
            let group = whole.unwrap_or_else(|| self.split_off(old, &buffers));
            self.groups.entry(group).and_modify(|group| group.add_graph(graph, usage));
            self.graphs.entry(graph).and_modify(|user| user.groups.push((group, usage)));
        }
    }

    fn split_off(&mut self, old: Option<GroupId>, buffers: &[BufferId]) -> GroupId {
        let (id, mut loans) = (GroupId(self.next_id()), 0);
        for buffer in buffers {
            self.buffers.entry(*buffer).and_modify(|it| (it.group, loans) = (Some(id), loans + it.loans));
        }
        let mut ungrouped = Group::default();
        ungrouped.loans = loans;
        let old = old.and_then(|old| self.groups.get_mut(&old)).unwrap_or(&mut ungrouped);
        let mut new = old.split_off(buffers, |graph, usage, work| {
            let user = self.graphs.get_mut(&graph).expect("a group's graphs are alive");
            user.groups.push((id, usage));
            user.awaited.merge(work);
        });
        (old.loans, new.loans) = (old.loans - loans, loans);
        self.groups.insert(id, new);
        id
    }

    /// All that the next replay must follow. The caller has the replay's lock.
    pub fn before_replay(&mut self, graph: GraphId) -> Result<Points> {
        let user = self.graphs.get_mut(&graph).ok_or(Error::Abandoned)?;
        let (mut work, mut is_on_loan, mut may_merge, mut most_graphs) = (user.awaited.clone(), false, false, 0);
        work.extend(user.end);
        user.groups.retain(|(id, usage)| {
            let Some(group) = self.groups.get_mut(id) else { return false };
            if let Some(access) = usage.access() {
                is_on_loan |= access == Access::Write && group.loans > 0;
                group.add_work_before(access, &mut work);
            }
            (may_merge, most_graphs) = (may_merge || group.may_merge(), most_graphs.max(group.graph_count()));
            true
        });
        // A merge costs a step for each graph, and may soon be undone. So it waits until it would have saved as many.
        user.replays_before_merge += usize::from(may_merge);
        if user.replays_before_merge > most_graphs {
            user.replays_before_merge = 0;
            self.merge_groups_of(graph);
        }
        if is_on_loan { Err(Error::OnLoan) } else { Ok(work) }
    }

    /// Undoes the splits that were made for graphs which have gone.
    #[cold]
    fn merge_groups_of(&mut self, graph: GraphId) {
        let mut first_alike = FxHashMap::default();
        for &(id, _) in &self.graphs[&graph].groups {
            let Some(signature) = self.groups.get_mut(&id).and_then(Group::signature) else { continue };
            let first = *first_alike.entry(signature).or_insert(id);
            if let Some(group) = (first != id).then(|| self.groups.remove(&id)).flatten() {
                group.buffers.iter().for_each(|it| _ = self.buffers.entry(*it).and_modify(|it| it.group = Some(first)));
                self.groups.entry(first).and_modify(|first| first.merge(group));
            }
        }
    }

    /// Notes a replay that followed `before_replay`, under the same lock. Returns the layers of the one before.
    pub fn note_replay(&mut self, graph: GraphId, end: Point, layers: Vec<Arc<Mark>>) -> Vec<Arc<Mark>> {
        let Some(user) = self.graphs.get_mut(&graph) else { return layers };
        for (id, usage) in &user.groups {
            if let (Some(group), Some(access)) = (self.groups.get_mut(id), usage.access()) {
                group.note_replay(Replay { graph, end }, access);
            }
        }
        (user.end, user.awaited) = (Some(end), Points::default());
        std::mem::replace(&mut user.layers, layers)
    }

    /// Returns where its last replay ends, and what the caller is to drop: the memory that no graph needs any more, and that
    /// replay's layers.
    pub fn remove_graph(&mut self, graph: GraphId) -> (Option<Point>, Vec<Kept>, Vec<Arc<Mark>>) {
        let Graph { groups, pending: mut left, end, layers, .. } = self.graphs.remove(&graph).unwrap_or_default();
        for id in &left {
            self.buffers.entry(*id).and_modify(|buffer| _ = buffer.pending.remove(&graph));
        }
        for (id, _) in groups {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            group.remove_graph(graph, end);
            if group.graph_count() == 0 {
                left.extend(&group.buffers);
            }
        }
        left.retain(|id| self.buffers.contains_key(id) && !self.is_used(*id));
        (end, left.into_iter().flat_map(|id| std::mem::take(&mut self.buffer_mut(id).kept)).collect(), layers)
    }

    /// Whether one of two graphs writes a buffer that the other uses.
    pub fn are_in_conflict(&self, one: GraphId, other: GraphId) -> bool {
        let mut groups = self.graphs.get(&one).into_iter().flat_map(|user| &user.groups);
        groups.any(|(id, usage)| {
            let conflict = |access| self.groups.get(id)?.usage_of(other).conflict(access);
            usage.access().and_then(conflict).is_some()
        })
    }

    fn next_id(&mut self) -> u64 {
        self.issued += 1;
        self.issued
    }
}

/// What a buffer does.
impl Registry {
    pub fn add_buffer(&mut self, temporary: Option<TemporaryId>) -> BufferId {
        let id = BufferId(self.next_id());
        self.buffers.insert(id, Buffer { temporary, ..Buffer::default() });
        id
    }

    /// A new buffer that the graphs so far use as they do `original`.
    pub fn duplicate(&mut self, original: BufferId) -> BufferId {
        let id = BufferId(self.next_id());
        let Buffer { group, pending, temporary, inherited, .. } = &self.buffers[&original];
        let (group, pending, inherited) = (*group, pending.clone(), inherited.clone());
        let copy = Buffer { group, pending, temporary: *temporary, inherited, ..Buffer::default() };
        copy.pending.keys().for_each(|graph| _ = self.graphs.entry(*graph).and_modify(|user| user.pending.push(id)));
        self.buffers.insert(id, copy);
        if let Some(group) = self.group_mut(id) {
            group.buffers.insert(id);
        }
        id
    }

    pub fn remove_buffer(&mut self, id: BufferId) {
        let Some(group) = self.buffers.remove(&id).and_then(|buffer| buffer.group) else { return };
        self.groups.entry(group).and_modify(|group| _ = group.buffers.remove(&id));
        if let Entry::Occupied(group) = self.groups.entry(group)
            && group.get().buffers.is_empty()
        {
            // If it was duplicated while some work had it, the memory lives on, and only this group knows of that work.
            let await_it =
                |graph, _, work: &Points| _ = self.graphs.entry(graph).and_modify(|it| it.awaited.merge(work));
            group.remove().hand_on_work(await_it);
        }
    }

    /// Whether a graph that may still be replayed uses it, even for untracked work.
    pub fn is_used(&self, id: BufferId) -> bool {
        !self.buffers[&id].pending.is_empty() || self.group(id).is_some_and(|group| group.graph_count() > 0)
    }

    /// Whether it is known that no graph will touch it again.
    pub fn is_spent(&self, id: BufferId) -> bool {
        !self.is_used(id) && self.work_left_on(id).are_finished()
    }

    /// The unfinished work on a buffer that no graph uses any more.
    pub fn work_left_on(&self, id: BufferId) -> Points {
        let mut work = self.buffers[&id].inherited.clone();
        self.group(id).into_iter().for_each(|group| work.merge(group.work_of_dropped_graphs()));
        work
    }

    /// Whether a graph that may still be replayed conflicts with an access.
    pub fn has_conflict(&self, id: BufferId, access: Access) -> bool {
        self.group(id).is_some_and(|group| group.conflicts_with(access))
            || self.buffers[&id].pending.values().any(|usage| usage.conflict(access).is_some())
    }

    /// Whether `graph`, which has been committed, conflicts with an access.
    pub fn has_conflict_with(&self, id: BufferId, access: Access, graph: GraphId) -> bool {
        self.group(id).is_some_and(|group| group.usage_of(graph).conflict(access).is_some())
    }

    /// Adds to `points` all that an access from outside the graphs must come after.
    pub fn add_replays_before(&mut self, id: BufferId, access: Access, points: &mut SmallVec<[ReplayPoint; 2]>) {
        let buffer = &self.buffers[&id];
        points.extend(buffer.inherited.iter().filter(|point| !point.is_finished()).map(ReplayPoint::End));
        let Some(group) = buffer.group.and_then(|group| self.groups.get_mut(&group)) else { return };
        let replays: SmallVec<[_; 2]> = group.replays_before(access).collect();
        points.extend(replays.into_iter().map(|Replay { graph, end }| {
            // A graph knows the layers of its latest replay only.
            let is_latest = |user: &&Graph| user.end.is_some_and(|latest| end.covers(latest));
            let layer = self.graphs.get(&graph).filter(is_latest).and_then(|user| {
                let LayerIndex(index) = group.usage_of(graph).conflict(access)?;
                user.layers.get(index).cloned()
            });
            layer.map_or(ReplayPoint::End(end), ReplayPoint::Layer)
        }));
    }

    /// Notes an access from outside the graphs, for their next replays to follow.
    pub fn note_use(&mut self, id: BufferId, access: Access, point: Point) {
        let buffer = &self.buffers[&id];
        for (graph, _) in buffer.pending.iter().filter(|(_, usage)| usage.conflict(access).is_some()) {
            self.graphs.entry(*graph).and_modify(|user| user.awaited.insert(point));
        }
        self.group_mut(id).into_iter().for_each(|group| group.note_other_work(point, access));
    }

    pub fn count_loan(&mut self, id: BufferId, change: isize) {
        let count = |loans: &mut usize| *loans = loans.strict_add_signed(change);
        count(&mut self.buffer_mut(id).loans);
        self.group_mut(id).into_iter().for_each(|group| count(&mut group.loans));
    }

    /// Keeps `memory` for as long as any graph uses the buffer.
    pub fn keep(&mut self, id: BufferId, memory: &Kept) {
        if self.is_used(id) {
            self.buffer_mut(id).kept.push(memory.clone());
        }
    }

    fn buffer_mut(&mut self, id: BufferId) -> &mut Buffer {
        self.buffers.get_mut(&id).expect("a buffer is listed while its handle lives")
    }

    fn group(&self, id: BufferId) -> Option<&Group> {
        self.groups.get(&self.buffers[&id].group?)
    }

    fn group_mut(&mut self, id: BufferId) -> Option<&mut Group> {
        self.groups.get_mut(&self.buffers[&id].group?)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_graph_gets_its_one_group_back_when_the_graphs_that_split_it_have_gone() {
        let (mut registry, write) = (Registry::default(), Usage::new(Some(Access::Write), LayerIndex::LAST));
        let buffers: Vec<_> = (0..100).map(|_| registry.add_buffer(None)).collect();
        let mut capture = |buffers: &[BufferId]| {
            let graph = registry.add_graph();
            buffers.iter().for_each(|&buffer| registry.add_use(graph, buffer, write, &Points::default()));
            registry.commit(graph);
            graph
        };
        let (whole, passing): (_, Vec<_>) = (capture(&buffers), buffers.chunks(1).map(capture).collect());
        assert_eq!(registry.graphs[&whole].groups.len(), 100);

        passing.into_iter().for_each(|graph| _ = registry.remove_graph(graph));
        (0..3).for_each(|_| _ = registry.before_replay(whole).unwrap());
        assert_eq!((registry.graphs[&whole].groups.len(), registry.groups.len()), (1, 1));
        assert!(buffers.iter().all(|&buffer| registry.has_conflict_with(buffer, Access::Read, whole)));
    }
}
