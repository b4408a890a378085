//! The simulated device's graphs. A launch spreads the nodes over streams of its own, joined by events where there are
//! edges. So the schedule may run them in any order that the edges allow, and the race checker finds an edge that is missing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Simulated;
use super::agenda::SimStreamId;
use super::machine::State;
use super::memory::Object;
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

    fn add(&mut self, graph: RawGraph, after: &[RawNode], action: Action) -> Option<RawNode> {
        let nodes = self.built.get_mut(&graph).filter(|nodes| after.iter().all(|node| node.0 < nodes.len()))?;
        nodes.push(Node { after: after.into(), action });
        Some(RawNode(nodes.len() - 1))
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

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExecutable> {
        let mut state = self.enter(DriverCall::BuildGraph)?;
        let nodes = state.graphs.built.get(&graph).ok_or_else(|| self.invalid(DriverCall::BuildGraph))?;
        let events = nodes.iter().enumerate().filter_map(|(place, node)| match node.action {
            Action::Record(event) => Some((RawNode(place), event)),
            Action::Work(..) => None,
        });
        let executable = Executable { events: events.collect(), nodes: nodes[..].into() };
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
        let Executable { nodes, events } = (state.graphs.executables.get_mut(&executable).filter(is_whole))
            .ok_or_else(|| self.invalid(DriverCall::LaunchGraph))?;
        events.extend(records.iter().copied());
        let (nodes, events) = (nodes.clone(), events.clone());

        let mut spread = Spread::from(self, state, home);
        let outcome = nodes.iter().enumerate().try_for_each(|(place, Node { after, action })| {
            let stream = spread.stream_after(after);
            let queued = match action {
                Action::Work(built, request) => {
                    self.queue_work(spread.state, stream, Origin { caller: built.caller, ..origin }, request.clone())
                }
                Action::Record(_) => {
                    self.queue_record(spread.state, stream, events[&RawNode(place)]);
                    Ok(())
                }
            };
            spread.end_node(stream);
            queued
        });
        spread.gather(home);
        outcome.map(|()| state.run_unasked())
    }
}

/// The streams and events of one launch.
struct Spread<'a> {
    device: &'a Simulated,
    state: &'a mut State,
    start: RawEvent,
    /// Each node's stream and the event behind it, so far.
    ends: Vec<(SimStreamId, RawEvent)>,
    /// The latest node on each stream.
    tails: BTreeMap<SimStreamId, RawNode>,
}

impl<'a> Spread<'a> {
    fn from(device: &'a Simulated, state: &'a mut State, home: SimStreamId) -> Self {
        let start = RawEvent(state.next_handle());
        device.queue_record(state, home, start);
        Self { device, state, start, ends: Vec::new(), tails: BTreeMap::new() }
    }

    /// A stream whose next work follows these nodes, and no others than they do.
    fn stream_after(&mut self, nodes: &[RawNode]) -> SimStreamId {
        let continued =
            nodes.iter().map(|node| (self.ends[node.0].0, node)).find(|(on, node)| self.tails[on] == **node);
        let stream = continued.map_or_else(|| self.state.open_stream(self.device.index()), |(stream, _)| stream);
        let others = nodes.iter().map(|node| self.ends[node.0]).filter(|&(on, _)| on != stream);
        for event in others.map(|(_, event)| event).chain(nodes.is_empty().then_some(self.start)) {
            self.device.queue_wait(self.state, stream, event);
        }
        stream
    }

    fn end_node(&mut self, stream: SimStreamId) {
        let event = RawEvent(self.state.next_handle());
        self.device.queue_record(self.state, stream, event);
        self.tails.insert(stream, RawNode(self.ends.len()));
        self.ends.push((stream, event));
    }

    /// Makes `home` follow every node.
    fn gather(self, home: SimStreamId) {
        for (stream, tail) in self.tails {
            self.device.queue_wait(self.state, home, self.ends[tail.0].1);
            self.device.checker().order(|order| order.destroy_stream(stream));
            self.state.close_stream(stream);
        }
        for event in self.ends.into_iter().map(|(_, event)| event).chain([self.start]) {
            self.device.checker().order(|order| order.destroy_event(event));
            self.state.events.remove(&event);
        }
    }
}
