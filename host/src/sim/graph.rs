//! What the simulated driver keeps of graphs and captures.

use std::collections::HashMap;
use std::sync::Arc;

use super::checker::SimStreamId;
use super::executor::Request;
use super::graph_streams::Assignment;
use crate::driver::{Origin, RawEvent, RawExecutable, RawGraph, RawNode};

#[derive(Default)]
pub struct Graphs {
    pub built: HashMap<RawGraph, Graph>,
    pub executables: HashMap<RawExecutable, Executable>,
    pub captures: HashMap<SimStreamId, Capture>,
    /// The streams that the launches on each stream run their nodes on. One launch follows the last anyway, so sharing them
    /// hides no race, and the checker's clocks do not grow with the launches.
    pub helpers: HashMap<SimStreamId, Vec<SimStreamId>>,
}

/// A node's handle is its index in both lists.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub parents: Vec<Vec<RawNode>>,
}

#[derive(Clone)]
pub enum Node {
    Work(Origin, Request),
    Record(RawEvent),
}

#[derive(Clone)]
pub struct Executable {
    pub nodes: Arc<[Node]>,
    pub assignment: Arc<Assignment>,
    /// The event that each recording node has now.
    pub events: HashMap<RawNode, RawEvent>,
}

pub struct Capture {
    pub graph: RawGraph,
    pub last: Vec<RawNode>,
    pub is_invalidated: bool,
}

impl Graph {
    pub fn add(&mut self, after: &[RawNode], node: Node) -> Option<RawNode> {
        let handle = RawNode(self.nodes.len());
        self.nodes.push(node);
        self.parents.push(Vec::new());
        after.iter().try_for_each(|&parent| self.add_edge(parent, handle)).map(|()| handle)
    }

    pub fn add_edge(&mut self, parent: RawNode, child: RawNode) -> Option<()> {
        let parents = self.parents.get_mut(child.0)?;
        (parent.0 < self.nodes.len() && !parents.contains(&parent)).then(|| parents.push(parent))
    }

    /// None if it has a cycle.
    pub fn instantiate(&self) -> Option<Executable> {
        let events = self.nodes.iter().enumerate().filter_map(|(index, node)| match *node {
            Node::Record(event) => Some((RawNode(index), event)),
            Node::Work(..) => None,
        });
        let assignment = Arc::new(Assignment::of(&self.parents)?);
        Some(Executable { nodes: self.nodes[..].into(), assignment, events: events.collect() })
    }
}
