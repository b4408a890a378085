//! The simulated device's graphs. A launch runs the nodes on several streams, with waits where there are edges. So the
//! schedule may run them in any order that the edges allow, and the race checker finds an edge that is missing.

use std::collections::HashMap;
use std::sync::Arc;

use super::device::Simulated;
use crate::driver::{
    CaptureId, DriverCall, GraphCalls, Launch, Origin, RawEvent, RawExecutable, RawGraph, RawNode, RawStream, Work,
};
use crate::error::Result;
use crate::sim::executor::Request;
use crate::sim::graph::{Capture, Executable, Graph, Node, Step};
use crate::sim::machine::Object;

const CAPTURE_INVALIDATED: u32 = 901;

impl Simulated {
    /// A call on one graph, which is invalid if `work` gives nothing.
    fn on_graph<T>(&self, graph: RawGraph, work: impl FnOnce(&mut Graph) -> Option<T>) -> Result<T> {
        self.call(DriverCall::BuildGraph, |call| call.graphs.built.get_mut(&graph).and_then(work))
    }
}

impl GraphCalls for Simulated {
    fn create_graph(&self) -> Result<RawGraph> {
        let mut call = self.enter(DriverCall::BuildGraph)?;
        let graph = RawGraph(call.charge(Object::Graph)?);
        call.graphs.built.insert(graph, Graph::default());
        Ok(graph)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        self.call(DriverCall::DestroyGraph, |call| call.graphs.built.remove(&graph).map(|_| call.refund(Object::Graph)))
    }

    unsafe fn add_work(&self, graph: RawGraph, after: &[RawNode], origin: Origin, work: Work<'_>) -> Result<RawNode> {
        let node = Node::Work(origin, Request::of(work)?);
        self.on_graph(graph, |graph| graph.add(after, node))
    }

    unsafe fn add_record(&self, graph: RawGraph, after: &[RawNode], event: RawEvent) -> Result<RawNode> {
        self.on_graph(graph, |graph| graph.add(after, Node::Record(event)))
    }

    unsafe fn begin_capture(&self, graph: RawGraph, after: &[RawNode], stream: RawStream) -> Result<()> {
        let mut call = self.enter(DriverCall::BuildGraph)?;
        let (stream, id) = (call.stream(stream)?, CaptureId(call.next_handle() as u64));
        call.graphs.captures.insert(stream, Capture { id, graph, last: after.into(), is_invalidated: false });
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<Vec<RawNode>> {
        // The capture ends even if the call fails.
        let entered = self.enter(DriverCall::BuildGraph).map(drop);
        self.machine.process.check()?;
        let mut call = self.lock(DriverCall::BuildGraph);
        let id = call.stream(stream)?;
        let capture = call.graphs.captures.remove(&id).ok_or_else(|| call.invalid())?;
        if entered.is_ok() && !capture.is_invalidated {
            return Ok(capture.last);
        }
        call.graphs.built.remove(&capture.graph);
        call.refund(Object::Graph);
        entered.and(Err(call.error(CAPTURE_INVALIDATED, "operation failed due to a previous error during capture")))
    }

    unsafe fn capture_on(&self, stream: RawStream) -> Result<Option<(CaptureId, RawGraph)>> {
        let mut call = self.enter(DriverCall::QueryStream)?;
        let stream = call.stream(stream)?;
        Ok(call.graphs.captures.get(&stream).filter(|capture| !capture.is_invalidated).map(|it| (it.id, it.graph)))
    }

    /// Only tidegate makes graphs here, and it destroys each after its launches.
    unsafe fn keep_with_graph(&self, graph: RawGraph, kept: Box<dyn Send + Sync>) -> Result<()> {
        self.on_graph(graph, |graph| {
            graph.kept.push(kept.into());
            Some(())
        })
    }

    unsafe fn parents_of(&self, graph: RawGraph, node: RawNode) -> Result<Vec<RawNode>> {
        self.on_graph(graph, |graph| graph.parents.get(node.0).cloned())
    }

    unsafe fn add_edge(&self, graph: RawGraph, parent: RawNode, child: RawNode) -> Result<()> {
        self.on_graph(graph, |graph| graph.add_edge(parent, child))
    }

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExecutable> {
        let mut call = self.enter(DriverCall::BuildGraph)?;
        let executable = call.graphs.built.get(&graph).and_then(Graph::instantiate).ok_or_else(|| call.invalid())?;
        let handle = RawExecutable(call.charge(Object::Graph)?);
        call.graphs.executables.insert(handle, executable);
        Ok(handle)
    }

    unsafe fn set_launch(
        &self,
        executable: RawExecutable,
        node: RawNode,
        origin: Origin,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let new = Node::Work(origin, Request::of(Work::Launch(launch))?);
        self.call(DriverCall::BuildGraph, |call| {
            let nodes = Arc::make_mut(&mut call.graphs.executables.get_mut(&executable)?.nodes);
            nodes.get_mut(node.0).filter(|old| matches!(old, Node::Work(_, Request::Launch(_)))).map(|old| *old = new)
        })
    }

    unsafe fn destroy_executable(&self, executable: RawExecutable) -> Result<()> {
        let mut call = self.enter(DriverCall::DestroyGraph)?;
        call.graphs.executables.remove(&executable).map(|_| call.refund(Object::Graph)).ok_or_else(|| call.invalid())
    }

    unsafe fn launch_graph(
        &self,
        origin: Origin,
        executable: RawExecutable,
        records: &[(RawNode, RawEvent)],
    ) -> Result<()> {
        let mut call = self.enter(DriverCall::LaunchGraph)?;
        let home = call.uncaptured_stream(origin.raw)?;
        // CUDA will not even replace an event that has been destroyed.
        let state = &mut *call;
        let is_whole = |it: &&mut Executable| it.events.values().all(|event| state.events.contains_key(event));
        let Some(executable) = state.graphs.executables.get_mut(&executable).filter(is_whole) else {
            return Err(call.invalid());
        };
        executable.events.extend(records.iter().copied());
        let Executable { nodes, assignment, events, .. } = executable.clone();

        let mut helpers = call.graphs.helpers.remove(&home).unwrap_or_default();
        helpers.extend((helpers.len()..assignment.width).map(|_| call.open_stream(self.index)));
        let (streams, start, mut ends) = (&helpers[..assignment.width], call.record(home), HashMap::new());
        streams.iter().for_each(|&stream| call.wait(stream, &start));
        let outcome = assignment.steps.iter().try_for_each(|Step { node, stream, waits_for, is_waited_for }| {
            let stream = streams[*stream];
            waits_for.iter().for_each(|parent| call.wait(stream, &ends[parent]));
            match &nodes[*node] {
                Node::Work(built, request) => {
                    call.queue_work(stream, Origin { caller: built.caller, ..origin }, request.clone())?;
                }
                Node::Record(_) => call.record_event(events[&RawNode(*node)], stream),
            }
            ends.extend(is_waited_for.then(|| (*node, call.record(stream))));
            Ok(())
        });
        let tails: Vec<_> = streams.iter().map(|&stream| call.record(stream)).collect();
        tails.iter().for_each(|tail| call.wait(home, tail));
        call.graphs.helpers.insert(home, helpers);
        outcome.map(|()| call.executor.run_early())
    }
}
