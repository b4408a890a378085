//! Buffers that the same graphs use in the same way. To a replay, they are as one buffer.

#![forbid(unsafe_code)]

use rustc_hash::{FxHashMap, FxHashSet};

use crate::driver::Access;
use crate::timeline::{Point, Points, TimelineIndex};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GraphId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub(super) u64);

/// Which of a graph's layers some work is in: how many the graph has recorded before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LayerIndex(pub usize);

impl LayerIndex {
    pub const LAST: Self = Self(usize::MAX);
}

/// What one graph does to one buffer. By default it only keeps the buffer allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Usage {
    last_write: Option<LayerIndex>,
    last_use: Option<LayerIndex>,
}

impl Usage {
    pub fn new(access: Option<Access>, layer: LayerIndex) -> Self {
        Self { last_write: (access == Some(Access::Write)).then_some(layer), last_use: access.map(|_| layer) }
    }

    pub fn and(self, other: Self) -> Self {
        Self { last_write: self.last_write.max(other.last_write), last_use: self.last_use.max(other.last_use) }
    }

    /// The strongest access that the graph makes.
    pub fn access(self) -> Option<Access> {
        self.last_write.map(|_| Access::Write).or(self.last_use.map(|_| Access::Read))
    }

    /// The layer that another access must come after, if they conflict.
    pub fn conflict(self, access: Access) -> Option<LayerIndex> {
        if access == Access::Read { self.last_write } else { self.last_use }
    }
}

#[derive(Clone, Copy)]
pub struct Replay {
    pub graph: GraphId,
    pub end: Point,
}

#[derive(Default)]
pub struct Group {
    pub buffers: FxHashSet<BufferId>,
    /// How many loans to other processes its buffers are in.
    pub loans: usize,
    graphs: FxHashMap<GraphId, Usage>,
    /// How many of `graphs` conflict with a read, and how many with a write.
    conflicts: [usize; 2],
    /// The latest replay that wrote it.
    write: Option<Replay>,
    /// The latest replay on each stream that has read it since.
    reads: FxHashMap<TimelineIndex, Replay>,
    /// Other work on its buffers since `write`, which replays must follow.
    other_writes: Points,
    other_reads: Points,
    /// The last replays of the graphs that have been dropped.
    dropped: Points,
    /// Whether it has lost a graph since it was last compared with other groups.
    has_shrunk: bool,
}

impl Group {
    pub fn add_graph(&mut self, graph: GraphId, usage: Usage) {
        self.graphs.insert(graph, usage);
        conflicting(usage).for_each(|access| self.conflicts[access as usize] += 1);
    }

    /// `end` is that of the graph's last replay.
    pub fn remove_graph(&mut self, graph: GraphId, end: Option<Point>) {
        let usage = self.graphs.remove(&graph).unwrap_or_default();
        conflicting(usage).for_each(|access| self.conflicts[access as usize] -= 1);
        self.dropped.prune(|end| !end.is_finished());
        self.dropped.extend(end);
        self.has_shrunk = true;
    }

    pub fn graph_count(&self) -> usize {
        self.graphs.len()
    }

    pub fn usage_of(&self, graph: GraphId) -> Usage {
        self.graphs.get(&graph).copied().unwrap_or_default()
    }

    /// Whether any of its graphs conflicts with an access.
    pub fn conflicts_with(&self, access: Access) -> bool {
        self.conflicts[access as usize] > 0
    }

    pub fn work_of_dropped_graphs(&self) -> &Points {
        &self.dropped
    }

    /// The replays that an access must come after.
    pub fn replays_before(&mut self, access: Access) -> impl Iterator<Item = Replay> + '_ {
        let reads = (access == Access::Write && !self.reads.is_empty()).then(|| {
            self.reads.retain(|_, read| !read.end.is_finished());
            self.reads.values().copied()
        });
        self.write.filter(|write| !write.end.is_finished()).into_iter().chain(reads.into_iter().flatten())
    }

    /// Adds to `work` all that a replay must come after, if it makes this access.
    pub fn add_work_before(&mut self, access: Access, work: &mut Points) {
        work.extend(self.replays_before(access).map(|replay| replay.end));
        self.other_writes.forget_finished();
        self.add_other_work_before(access, work);
    }

    fn add_other_work_before(&self, access: Access, work: &mut Points) {
        work.merge(&self.other_writes);
        if access == Access::Write {
            work.merge(&self.other_reads);
        }
    }

    /// Notes a replay that followed all that it had to.
    pub fn note_replay(&mut self, replay: Replay, access: Access) {
        if access == Access::Read {
            self.reads.insert(replay.end.timeline(), replay);
        } else {
            self.reads.clear();
            (self.write, self.other_writes, self.other_reads) = (Some(replay), Points::default(), Points::default());
        }
    }

    pub fn note_other_work(&mut self, point: Point, access: Access) {
        let work = if access == Access::Read { &mut self.other_reads } else { &mut self.other_writes };
        work.prune(|earlier| !earlier.is_finished());
        work.insert(point);
    }

    /// Forgets the other work. `hand_on` is given each graph, with what it has yet to follow of that.
    pub fn hand_on_work(&mut self, mut hand_on: impl FnMut(GraphId, Usage, &Points)) {
        for (&graph, &usage) in &self.graphs {
            let mut work = Points::default();
            usage.access().into_iter().for_each(|access| self.add_other_work_before(access, &mut work));
            hand_on(graph, usage, &work);
        }
        (self.other_writes, self.other_reads) = Default::default();
    }

    /// Moves `buffers` to a new group, which has the same graphs and replays.
    ///
    /// It is not known which buffers the other work was on, and a later graph must not wait for work on buffers that it
    /// does not use. So that work is handed on, to `hand_on`.
    pub fn split_off(&mut self, buffers: &[BufferId], hand_on: impl FnMut(GraphId, Usage, &Points)) -> Self {
        self.hand_on_work(hand_on);
        buffers.iter().for_each(|buffer| _ = self.buffers.remove(buffer));
        Self {
            buffers: buffers.iter().copied().collect(),
            graphs: self.graphs.clone(),
            conflicts: self.conflicts,
            write: self.write,
            reads: self.reads.clone(),
            dropped: self.dropped.clone(),
            has_shrunk: self.has_shrunk,
            ..Self::default()
        }
    }

    /// Whether it may have become like another group.
    pub fn may_merge(&self) -> bool {
        self.has_shrunk && self.dropped.are_finished()
    }

    /// What another group must have to be merged with it. None while the work of a dropped graph may set it apart.
    pub fn signature(&mut self) -> Option<Vec<(GraphId, Usage)>> {
        self.dropped.are_finished().then(|| {
            let mut graphs: Vec<_> = self.graphs.iter().map(|(&graph, &usage)| (graph, usage)).collect();
            graphs.sort_unstable();
            self.has_shrunk = false;
            graphs
        })
    }

    /// Takes in a group of the same signature. They have had the same replays, so a replay that one of them has forgotten
    /// came before a dropped graph's, and has finished.
    pub fn merge(&mut self, other: Self) {
        self.buffers.extend(other.buffers);
        self.loans += other.loans;
        self.other_writes.merge(&other.other_writes);
        self.other_reads.merge(&other.other_reads);
    }
}

fn conflicting(usage: Usage) -> impl Iterator<Item = Access> {
    [Access::Read, Access::Write].into_iter().filter(move |&access| usage.conflict(access).is_some())
}
