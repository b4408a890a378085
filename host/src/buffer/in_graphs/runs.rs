//! A buffer's entries in the registry: one, unless it was joined from parts that graphs used apart.

use std::sync::Arc;

use smallvec::SmallVec;

use super::entry::{BufferEntry, Entries, GraphUse};
use crate::driver::Access;
use crate::id::DeviceAddress;
use crate::timeline::Points;

#[derive(Clone, Debug, Default)]
pub struct EntryRuns {
    /// In order. Each lasts until the next begins, and the first begins with the buffer, whatever it says.
    runs: SmallVec<[Run; 1]>,
    /// No graph makes a stronger access. It spares the readers of a model's weights the registry's lock.
    strongest: Option<Access>,
}

#[derive(Clone, Debug)]
struct Run {
    start: DeviceAddress,
    entry: Option<Arc<BufferEntry>>,
}

impl EntryRuns {
    /// The graph's first replay is to follow `work`.
    pub fn add(&mut self, graph_use: GraphUse, work: &Points) {
        self.cover();
        self.runs.iter_mut().for_each(|run| BufferEntry::add_use(&mut run.entry, graph_use, work));
        // What a graph does to a temporary is known only when its capture ends.
        self.strongest = self.strongest.max(graph_use.usage.access()).max(graph_use.temporary.map(|_| Access::Write));
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<BufferEntry>> {
        self.runs.iter().filter_map(|run| run.entry.as_ref())
    }

    /// The entries whose graphs may conflict with an access. It forgets those that no graph will touch again.
    pub fn conflicts(&mut self, access: Access) -> Entries {
        if self.strongest.is_none_or(|strongest| strongest.max(access) == Access::Read) {
            return Entries::new();
        }
        self.runs.iter_mut().for_each(|run| _ = run.entry.take_if(|entry| entry.is_spent()));
        self.runs.dedup_by(|next, run| next.is_like(run));
        let entries: Entries = self.all().cloned().collect();
        if entries.is_empty() {
            *self = Self::default();
        }
        entries
    }

    /// Keeps those of the bytes before `at`, and returns those of the rest.
    pub fn split_off(&mut self, at: DeviceAddress) -> Self {
        let later = self.runs.get(1..).unwrap_or_default();
        let (before, up_to) =
            (later.partition_point(|run| run.start < at), later.partition_point(|run| run.start <= at));
        let rest = self.runs[up_to..].into();
        self.runs.truncate(1 + before);
        Self { runs: rest, ..*self }
    }

    /// Takes in those of the part that follows, which begins at `at`.
    pub fn join(&mut self, mut next: Self, at: DeviceAddress) {
        self.cover();
        next.cover();
        next.runs[0].start = at;
        let is_continued = self.runs.last().is_some_and(|last| last.is_like(&next.runs[0]));
        self.runs.extend(next.runs.into_iter().skip(usize::from(is_continued)));
        self.strongest = self.strongest.max(next.strongest);
    }

    /// Makes sure that each byte is in a run.
    fn cover(&mut self) {
        if self.runs.is_empty() {
            self.runs.push(Run { start: DeviceAddress::NULL, entry: None });
        }
    }
}

impl Run {
    fn is_like(&self, other: &Self) -> bool {
        self.entry.as_ref().map(Arc::as_ptr) == other.entry.as_ref().map(Arc::as_ptr)
    }
}
