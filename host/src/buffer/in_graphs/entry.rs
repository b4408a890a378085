//! The one registry, and a buffer's entry in it.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::group::{BufferId, GraphId, Usage};
use super::lock_queue::LockQueue;
use super::registry::{Kept, Registry, ReplayPoint, TemporaryId};
use crate::driver::{Access, Process};
use crate::primitives::global;
use crate::timeline::Points;
use crate::wait::Signal;

// There is one for all devices, since a graph may use a peer's buffers.
global!(static SHARED: Signal<Shared>);

#[derive(Default)]
pub struct Shared {
    pub registry: Registry,
    pub queue: LockQueue,
}

pub fn shared() -> &'static Signal<Shared> {
    &SHARED
}

/// Whatever `change` takes out of the registry must be returned, so that it is dropped after the lock.
pub fn with_registry<R>(change: impl FnOnce(&mut Registry) -> R) -> R {
    SHARED.change(|shared| change(&mut shared.registry))
}

/// Something that a graph does to a buffer.
#[derive(Clone, Copy)]
pub struct GraphUse {
    pub graph: GraphId,
    pub usage: Usage,
    /// Set if the graph's capture is allocating the buffer.
    pub temporary: Option<TemporaryId>,
}

/// A buffer's entry in the registry. Parts share that of the buffer that they were cut from.
pub struct BufferEntry {
    pub(super) id: BufferId,
    process: Process,
}

impl BufferEntry {
    /// Adds `graph_use` to an entry, which becomes the caller's alone. The graph's first replay is to follow `work`.
    pub fn add_use(entry: &mut Option<Arc<Self>>, graph_use: GraphUse, work: &Points) {
        let new = with_registry(|registry| {
            let id = match entry {
                None => registry.add_buffer(graph_use.temporary),
                Some(shared) if Arc::strong_count(shared) > 1 => registry.duplicate(shared.id),
                Some(own) => own.id,
            };
            registry.add_use(graph_use.graph, id, graph_use.usage, work);
            entry.as_ref().is_none_or(|old| old.id != id).then_some(id)
        });
        if let Some(id) = new {
            *entry = Some(Arc::new(Self { id, process: Process::of_open_device() }));
        }
    }

    /// Whether a graph that may still be replayed uses it.
    pub fn is_used(&self) -> bool {
        with_registry(|registry| registry.is_used(self.id))
    }

    /// Whether such a graph conflicts with an access.
    pub fn has_conflict(&self, access: Access) -> bool {
        with_registry(|registry| registry.has_conflict(self.id, access))
    }

    /// Whether it is known that no graph will touch it again.
    pub fn is_spent(&self) -> bool {
        with_registry(|registry| registry.is_spent(self.id))
    }

    /// The unfinished work on a buffer that no graph uses any more.
    pub fn work_left(&self) -> Points {
        with_registry(|registry| registry.work_left_on(self.id))
    }

    /// Keeps `memory` for as long as any graph uses the buffer.
    pub fn keep(&self, memory: &Kept) {
        with_registry(|registry| registry.keep(self.id, memory));
    }
}

impl Drop for BufferEntry {
    fn drop(&mut self) {
        // A forked child can get here without dropping a buffer, as when a page set hands its entries to its pages.
        if self.process.is_current() {
            with_registry(|registry| registry.remove_buffer(self.id));
        }
    }
}

impl fmt::Debug for BufferEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

pub type Entries = SmallVec<[Arc<BufferEntry>; 1]>;

/// All that an access to `buffers`, from outside their graphs, must come after.
pub fn replays_before(buffers: &Entries, access: Access) -> SmallVec<[ReplayPoint; 2]> {
    let mut all = SmallVec::new();
    for buffer in buffers {
        with_registry(|registry| registry.add_replays_before(buffer.id, access, &mut all));
    }
    all
}

/// While it lives, the graphs that write its buffer are refused a replay.
pub struct ReplayBan(Arc<BufferEntry>);

impl ReplayBan {
    pub fn on(buffer: Arc<BufferEntry>) -> Self {
        with_registry(|registry| registry.count_loan(buffer.id, 1));
        Self(buffer)
    }
}

impl Drop for ReplayBan {
    fn drop(&mut self) {
        with_registry(|registry| registry.count_loan(self.0.id, -1));
    }
}
