//! A graph as its buffers see it: one more owner, which reads and writes them at every replay.
//!
//! A replay never visits its buffers, so it costs the same however many there are. Each buffer has a [`Tie`] to the
//! graph instead. Any other use of the buffer follows the latest replay, and leaves its own point for the next to follow.
//!
//! Lock order: the turns, or a buffer's tracker; then one graph's state.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::temporary::{Stage, Temporary};
use crate::driver::{Access, Process};
use crate::error::{Error, Result};
use crate::primitives::QuickMutex;
use crate::queue::Queue;
use crate::timeline::{Mark, Point, Points};
use crate::wait::Deadline;

/// What one graph does to one buffer.
#[derive(Clone, Debug)]
pub struct Tie {
    pub graph: Arc<Replays>,
    last_write: Option<Stage>,
    /// None if the graph uses it only by the untracked route.
    last_use: Option<Stage>,
    /// The strongest access for which the graph has been ordered against the buffer's earlier uses and other graphs.
    pub ordered: Option<Access>,
    /// Set if this graph's capture allocated the buffer. The graph then keeps its memory, and not the buffer.
    pub own: Option<Arc<Temporary>>,
}

impl Tie {
    pub fn new(graph: &Arc<Replays>, access: Option<Access>, stage: Stage) -> Self {
        let (last_write, last_use) = ((access == Some(Access::Write)).then_some(stage), access.map(|_| stage));
        Self { graph: graph.clone(), last_write, last_use, ordered: access, own: None }
    }

    /// The stage that an access from outside must come after, if they conflict.
    pub fn conflict(&self, access: Access) -> Option<Stage> {
        let stage = if access == Access::Read { self.last_write } else { self.last_use }?;
        Some(stage.max(self.own.as_ref().map_or(stage, |own| own.arrives_in())))
    }

    /// Takes in another tie to the same graph.
    pub fn absorb(&mut self, other: &Self) {
        (self.last_write, self.last_use) = (self.last_write.max(other.last_write), self.last_use.max(other.last_use));
        self.ordered = self.ordered.max(other.ordered);
    }
}

/// The replays of one graph.
pub struct Replays {
    process: Process,
    state: QuickMutex<State>,
}

#[derive(Default)]
struct State {
    count: u64,
    /// Where the latest ends. Before the first, it is the unfinished work that the temporaries' memory came with.
    end: Points,
    /// The latest one's layers.
    layers: Vec<Arc<Mark>>,
    /// Other uses of its buffers, which the next must follow.
    awaited: Points,
    /// The graphs that it conflicts with.
    rivals: Vec<Arc<Replays>>,
    /// Its buffers that have been dropped.
    kept: Vec<Arc<dyn Any + Send + Sync>>,
    /// How many of the buffers that it writes are on loan to other processes.
    loans: usize,
    is_dropped: bool,
}

/// How far one replay must have got.
pub struct Milestone {
    /// Which replay it is in.
    pub replay: u64,
    layer: Option<Arc<Mark>>,
    end: Points,
}

impl Milestone {
    pub fn order(&self, queue: &Queue) -> Result<()> {
        self.layer.as_ref().map_or_else(|| queue.follow_all(&self.end), |layer| queue.follow_mark(layer))
    }

    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        self.layer.as_ref().map_or_else(|| self.end.wait(deadline), |layer| layer.wait(deadline))
    }
}

impl Replays {
    pub fn new(process: Process) -> Arc<Self> {
        Arc::new(Self { process, state: QuickMutex::default() })
    }

    /// The end of `stage` in the latest replay.
    pub fn milestone(&self, stage: Stage) -> Milestone {
        let state = self.state.lock();
        Milestone { replay: state.count, layer: state.layers.get(stage.0).cloned(), end: state.end.clone() }
    }

    /// Nothing, in a forked child.
    pub fn end(&self) -> Points {
        if self.process.is_current() { self.state.lock().end.clone() } else { Points::default() }
    }

    /// Makes the next replay follow `work`.
    pub fn await_next(&self, work: &Points) {
        self.state.lock().awaited.merge(work);
    }

    /// Makes every use of its own temporaries follow `work`.
    pub fn inherit(&self, work: &Points) {
        self.state.lock().end.merge(work);
    }

    pub fn rival(self: &Arc<Self>, other: &Arc<Self>) {
        for (one, other) in [(self, other), (other, self)] {
            one.forget_spent_rivals();
            let mut state = one.state.lock();
            if !state.is_dropped && !state.rivals.iter().any(|known| Arc::ptr_eq(known, other)) {
                state.rivals.push(other.clone());
            }
        }
    }

    pub fn is_rival(&self, other: &Arc<Self>) -> bool {
        self.state.lock().rivals.iter().any(|rival| Arc::ptr_eq(rival, other))
    }

    fn forget_spent_rivals(&self) {
        let mut spent = self.state.lock().rivals.clone();
        spent.retain(|rival| rival.is_spent());
        self.state.lock().rivals.retain(|rival| !spent.iter().any(|spent| Arc::ptr_eq(spent, rival)));
    }

    /// All that the next replay must follow. The caller has the turn.
    pub fn before_next(&self) -> Result<Points> {
        let state = self.state.lock();
        if state.loans > 0 {
            return Err(Error::OnLoan);
        }
        let (mut before, rivals) = (state.awaited.clone(), state.rivals.clone());
        before.merge(&state.end);
        drop(state);
        rivals.iter().for_each(|rival| before.merge(&rival.state.lock().end));
        Ok(before)
    }

    /// Notes a replay that followed `before_next`, in the same turn.
    pub fn note(&self, end: Point, layers: Vec<Arc<Mark>>) {
        let state = &mut *self.state.lock();
        (state.count, state.end, state.layers, state.awaited) =
            (state.count + 1, end.into(), layers, Points::default());
    }

    /// Keeps a dropped buffer until the graph is dropped too.
    pub fn keep(&self, buffer: Arc<dyn Any + Send + Sync>) {
        if self.process.is_current()
            && let mut state = self.state.lock()
            && !state.is_dropped
        {
            state.kept.push(buffer);
        }
    }

    pub fn note_dropped(&self) {
        let mut state = self.state.lock();
        let (count, end) = (state.count, state.end.clone());
        let rest = std::mem::replace(&mut *state, State { count, end, is_dropped: true, ..State::default() });
        // The buffers that it kept ask for its end as they go.
        drop((state, rest));
    }

    pub fn is_dropped(&self) -> bool {
        self.state.lock().is_dropped
    }

    /// Whether it is known that it will never touch memory again.
    pub fn is_spent(&self) -> bool {
        let state = self.state.lock();
        state.is_dropped && state.end.are_finished()
    }
}

/// While it lives, its graph is refused a replay.
pub struct Embargo(Arc<Replays>);

impl Embargo {
    pub fn on(graph: Arc<Replays>) -> Self {
        graph.state.lock().loans += 1;
        Self(graph)
    }
}

impl Drop for Embargo {
    fn drop(&mut self) {
        if self.0.process.is_current() {
            // A graph that has been dropped has forgotten its count.
            let mut state = self.0.state.lock();
            state.loans = state.loans.saturating_sub(1);
        }
    }
}

impl fmt::Debug for Replays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replays").finish_non_exhaustive()
    }
}
