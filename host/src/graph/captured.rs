//! A finished graph, and its replay.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::graphviz;
use super::lengths::FollowingNode;
use super::node::Node;
use crate::allocator::{Group, GroupUses};
use crate::buffer::Span;
use crate::buffer::in_graphs::{GraphId, ReplayLock, with_registry};
use crate::driver::{Driver, EventKind, ProcessLocal, RawExecutable, RawGraph, RawNode};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::stream::Stream;
use crate::timeline::{Context, Mark};
use crate::wait::Deadline;

/// Work that was captured once, and that any stream of its device can replay with one driver call.
///
/// It keeps alive all that it uses, and dropping it never waits. [`Stream::capture`] has an example.
pub struct CapturedGraph(pub(super) ProcessLocal<Graph>);

pub(super) struct Graph {
    pub context: Arc<Context>,
    pub id: GraphId,
    pub nodes: Vec<Node>,
    pub layers: Range<usize>,
    /// The node that records each of `layers`.
    pub records: Vec<RawNode>,
    /// What its temporaries lie in.
    pub memory: Vec<Arc<Span>>,
    /// The memory groups that must be awake for a replay.
    pub groups: Vec<Arc<Group>>,
    pub checks: BTreeMap<DeviceAddress, Box<dyn ReplayCheck>>,
    pub following: Mutex<Vec<FollowingNode>>,
    pub handles: Handles,
}

/// Something that must still hold for a replay to be safe. It is checked while the graph's buffers are locked.
pub trait ReplayCheck: Any + Send + Sync {
    fn check(&self) -> Result<()>;
}

/// What the driver has of a graph, and what must outlive that.
#[derive(Default)]
pub(super) struct Handles {
    pub graph: Option<RawGraph>,
    pub executable: Option<RawExecutable>,
    pub needed: Vec<Box<dyn Any + Send + Sync>>,
    /// Among them are the events that its nodes have now.
    marks: Mutex<Vec<Arc<Mark>>>,
}

impl Handles {
    /// It can be tried again if it fails.
    fn destroy(&mut self, driver: &dyn Driver) -> Result<()> {
        // SAFETY: the handles are this value's, and each is forgotten once it has been destroyed.
        unsafe {
            self.executable.map_or(Ok(()), |raw| driver.destroy_executable(raw)).map(|()| self.executable = None)?;
            self.graph.map_or(Ok(()), |raw| driver.destroy_graph(raw)).map(|()| self.graph = None)
        }
    }
}

impl Graph {
    pub fn empty(context: &Arc<Context>) -> Result<Self> {
        let raw = context.with_room(|| context.driver().create_graph())?;
        let (handles, id) =
            (Handles { graph: Some(raw), ..Handles::default() }, with_registry(|registry| registry.add_graph()));
        let (nodes, layers, records, memory, groups, checks, following) = Default::default();
        Ok(Self { context: context.clone(), id, nodes, layers, records, memory, groups, checks, following, handles })
    }
}

impl CapturedGraph {
    /// The graph in Graphviz's DOT language. Each node has its name and the line that queued it.
    pub fn to_graphviz(&self) -> String {
        graphviz::text(&self.0.nodes)
    }

    pub(crate) fn layers(&self) -> Range<usize> {
        self.0.layers.clone()
    }

    /// Replays it, and returns the mark of each layer.
    #[track_caller]
    pub(crate) fn launch_on(&self, stream: &Stream, deadline: Deadline) -> Result<Vec<Arc<Mark>>> {
        let (queue, graph) = (stream.uncaptured("replay")?, self.0.get()?);
        let context = &graph.context;
        queue.context().check_same(context.info().id)?;
        queue.refuse_driver_capture()?;
        // A mark never changes its meaning, so each replay records events of its own.
        let events =
            graph.records.iter().map(|_| context.events().take(EventKind::Plain)).collect::<Result<Vec<_>>>()?;
        let records: Vec<_> = graph.records.iter().zip(&events).map(|(&node, event)| (node, event.raw)).collect();
        let (origin, executable) = (queue.origin(), graph.handles.executable.expect("a finished graph has one"));

        let _lock = ReplayLock::for_replay(graph.id, deadline)?;
        let mut groups = GroupUses::default();
        graph.groups.iter().try_for_each(|group| groups.add(group))?;
        graph.checks.values().try_for_each(|check| check.check())?;
        // SAFETY: the nodes are this executable's, and the lock keeps other threads off it.
        graph.following.lock().iter_mut().try_for_each(|node| unsafe { node.update(context, executable) })?;
        queue.follow_all(&with_registry(|registry| registry.before_replay(graph.id))?)?;
        let peers = queue.followed_peers();
        // SAFETY: the graph keeps all that its nodes use, it has been ordered, and the lock keeps other threads off it.
        let outcome = context.submit(|| unsafe { context.driver().launch_graph(origin, executable, &records) });
        let (end, outcome) = (queue.tick(), outcome.map(drop));
        groups.end_after(end);
        let marks: Vec<_> = events
            .into_iter()
            .zip(0..)
            .map(|(event, part)| Arc::new(Mark::within(end, part, peers.clone(), event)))
            .collect();

        // A launch that failed may have queued part of itself, and changed only some of the events.
        let mut in_use = graph.handles.marks.lock();
        outcome.iter().for_each(|()| in_use.clear());
        in_use.extend_from_slice(&marks);
        let layers = if outcome.is_ok() { marks.clone() } else { Vec::new() };
        with_registry(|registry| registry.note_replay(graph.id, end, layers));
        outcome.map(|()| marks)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (mut handles, driver) = (std::mem::take(&mut self.handles), self.context.driver().clone());
        let (end, ..) = with_registry(|registry| registry.remove_graph(self.id));
        self.context.reclaimer().soon_after(end.into_iter().collect(), move || handles.destroy(&*driver));
    }
}

impl fmt::Debug for CapturedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CapturedGraph")
            .field("device", &self.0.context.info().id)
            .field("nodes", &self.0.nodes.len())
            .field("layers", &self.0.layers)
            .finish()
    }
}
