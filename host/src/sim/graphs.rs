//! The simulated device's graphs. A launch spreads the nodes over several streams, joined by events where there are
//! edges. So the schedule may run them in any order that the edges allow, and the race checker finds an edge that is missing.

use std::collections::HashMap;
use std::sync::Arc;

use super::Simulated;
use super::agenda::SimStreamId;
use super::machine::State;
use super::memory::Object;
use super::spread::{Spread, Step};
use super::work::Request;
use crate::driver::{DriverCall, GraphCalls, Origin, RawEvent, RawExecutable, RawGraph, RawNode, RawStream, Work};
use crate::error::Result;

const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;

#[derive(Default)]
pub struct Graphs {
    /// A node's handle is its place in its graph.
    built: HashMap<RawGraph, Vec<Node>>,
    executables: HashMap<RawExecutable, Executable>,
    captures: HashMap<SimStreamId, Capture>,
    /// The streams that the launches on each stream are spread over. One launch follows the last anyway, so sharing them
    /// hides no race, and the checker's clocks do not grow with the launches.
    helpers: HashMap<SimStreamId, Vec<SimStreamId>>,
}

#[derive(Clone)]
struct Node {
    after: Vec<RawNode>,
    action: Action,
}

#[derive(Clone)]
enum Action {
    Work(Origin, Request),
    Record(RawEvent),
}

struct Executable {
    nodes: Arc<[Node]>,
    spread: Arc<Spread>,
    /// The event that each recording node has now.
    events: HashMap<RawNode, RawEvent>,
}

struct Capture {
    graph: RawGraph,
    last: Vec<RawNode>,
    is_spoiled: bool,
}

impl Graphs {
    pub fn is_capturing(&self, stream: SimStreamId) -> bool {
        self.captures.contains_key(&stream)
    }

    /// Turns work on a stream under capture into a node.
    pub fn capture(&mut self, stream: SimStreamId, origin: Origin, request: Request) {
        let Capture { graph, last, .. } = &self.captures[&stream];
        let node = self.add(*graph, &last.clone(), Action::Work(origin, request));
        self.captures.entry(stream).and_modify(|capture| capture.last = node.into_iter().collect());
    }

    /// Forgets a stream that has been destroyed, and returns the streams that go with it.
    pub fn remove_stream(&mut self, stream: SimStreamId) -> Vec<SimStreamId> {
        self.helpers.remove(&stream).unwrap_or_default()
    }

    fn add(&mut self, graph: RawGraph, after: &[RawNode], action: Action) -> Option<RawNode> {
        let nodes = self.built.get_mut(&graph)?;
        let node = nodes.len();
        nodes.push(Node { after: Vec::new(), action });
        after.iter().try_for_each(|&parent| self.add_edge(graph, parent, RawNode(node)))?;
        Some(RawNode(node))
    }

    fn add_edge(&mut self, graph: RawGraph, parent: RawNode, child: RawNode) -> Option<()> {
        let nodes = self.built.get_mut(&graph).filter(|nodes| parent.0 < nodes.len())?;
        nodes.get_mut(child.0).filter(|child| !child.after.contains(&parent)).map(|child| child.after.push(parent))
    }
}

impl Simulated {
    /// Fails if a call `touches` any stream that is under capture.
    pub(super) fn spoil_captures(
        &self,
        state: &mut State,
        kind: DriverCall,
        touches: impl Fn(SimStreamId) -> bool,
    ) -> Result<()> {
        let touched = state.graphs.captures.iter_mut().filter(|(stream, _)| touches(**stream));
        match touched.map(|(_, capture)| capture.is_spoiled = true).count() {
            0 => Ok(()),
            _ => Err(self.refusal(kind, CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing")),
        }
    }

    /// Records an event that no driver call has created.
    fn record_anew(&self, state: &mut State, stream: SimStreamId) -> RawEvent {
        let event = RawEvent(state.next_handle());
        self.queue_record(state, stream, event);
        event
    }

    fn add_node(&self, graph: RawGraph, after: &[RawNode], action: Action) -> Result<RawNode> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        state.graphs.add(graph, after, action).ok_or_else(|| self.invalid(DriverCall::BuildGraph))
    }
}

impl GraphCalls for Simulated {
    fn create_graph(&self) -> Result<RawGraph> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        self.charge(&mut state, Object::Graph, DriverCall::BuildGraph)?;
        let graph = RawGraph(state.next_handle());
        state.graphs.built.insert(graph, Vec::new());
        Ok(graph)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let mut state = self.enter(DriverCall::DestroyGraph)?;
        state.graphs.built.remove(&graph).ok_or_else(|| self.invalid(DriverCall::DestroyGraph))?;
        self.refund(&mut state, Object::Graph);
        Ok(())
    }

    unsafe fn add_work(&self, graph: RawGraph, after: &[RawNode], origin: Origin, work: Work<'_>) -> Result<RawNode> {
        self.add_node(graph, after, Action::Work(origin, Request::of(work)?))
    }

    unsafe fn add_record(&self, graph: RawGraph, after: &[RawNode], event: RawEvent) -> Result<RawNode> {
        self.add_node(graph, after, Action::Record(event))
    }

    unsafe fn begin_capture(&self, graph: RawGraph, after: &[RawNode], stream: RawStream) -> Result<()> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        let id = self.stream_id(&state, stream, DriverCall::BuildGraph)?;
        state.graphs.captures.insert(id, Capture { graph, last: after.into(), is_spoiled: false });
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<Vec<RawNode>> {
        // The capture ends even if the call fails.
        let entered = self.enter(DriverCall::BuildGraph).map(drop);
        self.machine.process.check()?;
        let mut state = self.machine.state.lock();
        let id = self.stream_id(&state, stream, DriverCall::BuildGraph)?;
        let capture = state.graphs.captures.remove(&id).ok_or_else(|| self.invalid(DriverCall::BuildGraph))?;
        if entered.is_ok() && !capture.is_spoiled {
            return Ok(capture.last);
        }
        state.graphs.built.remove(&capture.graph);
        self.refund(&mut state, Object::Graph);
        let message = "operation failed due to a previous error during capture";
        entered.and(Err(self.refusal(DriverCall::BuildGraph, CAPTURE_INVALIDATED, message)))
    }

    unsafe fn parents_of(&self, graph: RawGraph, node: RawNode) -> Result<Vec<RawNode>> {
        let state = self.enter(DriverCall::BuildGraph)?;
        let node = state.graphs.built.get(&graph).and_then(|nodes| nodes.get(node.0));
        node.map(|node| node.after.clone()).ok_or_else(|| self.invalid(DriverCall::BuildGraph))
    }

    unsafe fn add_edge(&self, graph: RawGraph, parent: RawNode, child: RawNode) -> Result<()> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        state.graphs.add_edge(graph, parent, child).ok_or_else(|| self.invalid(DriverCall::BuildGraph))
    }

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExecutable> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        let nodes = state.graphs.built.get(&graph).ok_or_else(|| self.invalid(DriverCall::BuildGraph))?;
        let events = nodes.iter().enumerate().filter_map(|(place, node)| match node.action {
            Action::Record(event) => Some((RawNode(place), event)),
            Action::Work(..) => None,
        });
        let parents: Vec<Vec<_>> =
            nodes.iter().map(|node| node.after.iter().map(|parent| parent.0).collect()).collect();
        let spread = Arc::new(Spread::of(&parents).ok_or_else(|| self.invalid(DriverCall::BuildGraph))?);
        let executable = Executable { events: events.collect(), nodes: nodes[..].into(), spread };
        self.charge(&mut state, Object::Graph, DriverCall::BuildGraph)?;
        let handle = RawExecutable(state.next_handle());
        state.graphs.executables.insert(handle, executable);
        Ok(handle)
    }

    unsafe fn destroy_executable(&self, executable: RawExecutable) -> Result<()> {
        let mut state = self.enter(DriverCall::DestroyGraph)?;
        state.graphs.executables.remove(&executable).ok_or_else(|| self.invalid(DriverCall::DestroyGraph))?;
        self.refund(&mut state, Object::Graph);
        Ok(())
    }

    unsafe fn launch_graph(
        &self,
        origin: Origin,
        executable: RawExecutable,
        records: &[(RawNode, RawEvent)],
    ) -> Result<()> {
        let state = &mut *self.enter(DriverCall::LaunchGraph)?;
        let home = self.stream_id(state, origin.raw, DriverCall::LaunchGraph)?;
        self.spoil_captures(state, DriverCall::LaunchGraph, |captured| captured == home)?;
        // CUDA will not even replace an event that has been destroyed.
        let is_whole = |it: &&mut Executable| it.events.values().all(|event| state.events.contains_key(event));
        let Executable { nodes, spread, events } = (state.graphs.executables.get_mut(&executable).filter(is_whole))
            .ok_or_else(|| self.invalid(DriverCall::LaunchGraph))?;
        events.extend(records.iter().copied());
        let (nodes, spread, events) = (nodes.clone(), spread.clone(), events.clone());

        let mut streams = state.graphs.helpers.remove(&home).unwrap_or_default();
        streams.extend((streams.len()..spread.width).map(|_| state.open_stream(self.index())));
        let (start, mut ends) = (self.record_anew(state, home), HashMap::new());
        streams[..spread.width].iter().for_each(|&stream| self.queue_wait(state, stream, start));
        let outcome = spread.steps.iter().try_for_each(|Step { node, stream, waits_for, is_waited_for }| {
            let stream = streams[*stream];
            waits_for.iter().for_each(|parent| self.queue_wait(state, stream, ends[parent]));
            match &nodes[*node].action {
                Action::Work(built, request) => {
                    self.queue_work(state, stream, Origin { caller: built.caller, ..origin }, request.clone())?;
                }
                Action::Record(_) => self.queue_record(state, stream, events[&RawNode(*node)]),
            }
            ends.extend(is_waited_for.then(|| (*node, self.record_anew(state, stream))));
            Ok(())
        });
        let tails: Vec<_> = streams[..spread.width].iter().map(|&stream| self.record_anew(state, stream)).collect();
        tails.iter().for_each(|&tail| self.queue_wait(state, home, tail));
        for event in ends.into_values().chain(tails).chain([start]) {
            self.checker().order(|order| order.destroy_event(event));
            state.events.remove(&event);
        }
        state.graphs.helpers.insert(home, streams);
        outcome.map(|()| state.run_unasked())
    }
}
