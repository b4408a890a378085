//! A graph as its buffers see it: one more owner, which reads and writes them at every replay.
//!
//! A replay must not cost more for the graph's many buffers, nor the use of a buffer for its many graphs. So the two meet
//! in a `group`: the buffers that the same graphs use in the same way. A group remembers the latest replays that wrote and
//! read it, as a tracker does, and the other work on its buffers. A replay looks only at its graph's groups, which are few,
//! and other work only at its buffer's.
//!
//! Lock order: a buffer's tracker, then the board. No handle to anything on the board is dropped under its lock.

mod claims;
mod group;
mod registry;

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::replays::claims::Claims;
pub use super::replays::claims::{FIRST_DELAY, Length, Party, Ticket};
pub use super::replays::group::Usage;
use super::replays::group::{BufferId, GraphId};
pub use super::replays::registry::Kept;
use super::replays::registry::Registry;
use super::temporary::{Stage, TemporaryId};
use crate::driver::{Access, Process};
use crate::error::Result;
use crate::primitives::global;
use crate::timeline::{Mark, Point, Points, Queue};
use crate::wait::{Deadline, Signal};

// There is one for all devices, since a graph may use a peer's buffers.
global!(static BOARD: Signal<Board>);

#[derive(Default)]
pub struct Board {
    pub registry: Registry,
    pub claims: Claims,
}

pub fn board() -> &'static Signal<Board> {
    &BOARD
}

fn with_registry<R>(change: impl FnOnce(&mut Registry) -> R) -> R {
    BOARD.change(|board| change(&mut board.registry))
}

/// The replays of one graph.
pub struct Replays {
    pub(super) id: GraphId,
    process: Process,
}

impl Replays {
    pub fn new(process: Process) -> Arc<Self> {
        Arc::new(Self { id: with_registry(Registry::add_graph), process })
    }

    /// `settle` gives, for a buffer that outlives this graph's capture, what the graph does to it besides its nodes'
    /// work, and the unfinished work that its memory came with.
    pub fn settle(&self, settle: impl Fn(TemporaryId) -> Option<(Usage, Points)>) {
        with_registry(|registry| registry.settle(self.id, settle));
    }

    /// Says that it will have no more ties. Its first replay says so too.
    pub fn commit(&self) {
        with_registry(|registry| registry.commit(self.id));
    }

    /// Where the latest replay ends.
    pub fn end(&self) -> Points {
        BOARD.read(|board| board.registry.end_of(self.id)).into_iter().collect()
    }

    /// All that the next replay must follow. The caller has the turn.
    pub fn before_next(&self) -> Result<Points> {
        with_registry(|registry| registry.before_replay(self.id))
    }

    /// Notes a replay that followed `before_next`, in the same turn.
    pub fn note(&self, end: Point, layers: Vec<Arc<Mark>>) {
        drop(with_registry(|registry| registry.note_replay(self.id, end, layers)));
    }

    pub fn note_dropped(&self) {
        drop(with_registry(|registry| registry.remove_graph(self.id)));
    }
}

/// Something that a graph does to a buffer.
#[derive(Clone, Copy)]
pub struct Tie<'a> {
    graph: &'a Replays,
    pub usage: Usage,
    /// Set if the graph's capture is allocating the buffer.
    pub temporary: Option<TemporaryId>,
}

impl<'a> Tie<'a> {
    /// `access` is none for the untracked route.
    pub fn new(graph: &'a Arc<Replays>, access: Option<Access>, stage: Stage) -> Self {
        Self { graph, usage: Usage::new(access, stage), temporary: None }
    }

    pub fn allocating(graph: &'a Arc<Replays>, temporary: TemporaryId) -> Self {
        Self { graph, usage: Usage::default(), temporary: Some(temporary) }
    }
}

/// A buffer's entry in the registry. Parts share that of the buffer that they were cut from.
pub struct TiedBuffer {
    pub(super) id: BufferId,
    process: Process,
}

impl TiedBuffer {
    /// Adds `tie` to an entry, which becomes the caller's alone. The graph's first replay is to follow `work`.
    pub fn tie(entry: &mut Option<Arc<Self>>, tie: Tie<'_>, work: &Points) {
        let new = with_registry(|registry| {
            let id = match entry {
                None => registry.add_buffer(tie.temporary),
                Some(shared) if Arc::strong_count(shared) > 1 => registry.duplicate(shared.id),
                Some(own) => own.id,
            };
            registry.tie(tie.graph.id, id, tie.usage, work);
            entry.as_ref().is_none_or(|old| old.id != id).then_some(id)
        });
        if let Some(id) = new {
            *entry = Some(Arc::new(Self { id, process: tie.graph.process }));
        }
    }

    /// Whether a graph that may still be replayed uses it.
    pub fn is_used(&self) -> bool {
        self.ask(|registry| registry.is_used(self.id))
    }

    /// Whether such a graph conflicts with an access.
    pub fn has_conflict(&self, access: Access) -> bool {
        self.ask(|registry| registry.has_conflict(self.id, access))
    }

    /// Whether it is known that no graph will touch it again.
    pub fn is_spent(&self) -> bool {
        self.ask(|registry| registry.is_spent(self.id))
    }

    /// The unfinished work on a buffer that no graph uses any more.
    pub fn work_left(&self) -> Points {
        self.ask(|registry| registry.work_left_on(self.id))
    }

    /// Keeps `memory` for as long as any graph uses the buffer.
    pub fn keep(&self, memory: &Kept) {
        self.ask(|registry| registry.keep(self.id, memory));
    }

    /// A forked child gets the default, since a thread that it lacks may have the lock.
    fn ask<R: Default>(&self, ask: impl FnOnce(&mut Registry) -> R) -> R {
        if self.process.is_current() { with_registry(ask) } else { R::default() }
    }
}

impl Drop for TiedBuffer {
    fn drop(&mut self) {
        self.ask(|registry| registry.remove_buffer(self.id));
    }
}

impl fmt::Debug for TiedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

/// How far a replay must have got.
pub enum Milestone {
    Layer(Arc<Mark>),
    End(Point),
}

impl Milestone {
    /// All that an access to `buffers`, from outside their graphs, must come after.
    pub fn all_before(buffers: &[Arc<TiedBuffer>], access: Access) -> SmallVec<[Self; 2]> {
        let mut all = SmallVec::new();
        buffers.iter().for_each(|buffer| buffer.ask(|registry| registry.add_milestones(buffer.id, access, &mut all)));
        all
    }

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
            Self::Layer(layer) => layer.wait(deadline),
            Self::End(end) => Points::from(*end).wait(deadline),
        }
    }
}

/// While it lives, the graphs that write its buffer are refused a replay.
pub struct ReplayBan(Arc<TiedBuffer>);

impl ReplayBan {
    pub fn on(buffer: Arc<TiedBuffer>) -> Self {
        buffer.ask(|registry| registry.count_loan(buffer.id, 1));
        Self(buffer)
    }
}

impl Drop for ReplayBan {
    fn drop(&mut self) {
        self.0.ask(|registry| registry.count_loan(self.0.id, -1));
    }
}
