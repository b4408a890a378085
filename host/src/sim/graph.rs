//! What the simulated driver keeps of graphs and captures, and the streams that a graph's nodes run on.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::checker::SimStreamId;
use super::executor::Request;
use crate::driver::{CaptureId, Origin, RawEvent, RawExecutable, RawGraph, RawNode};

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
    /// Its user objects.
    pub kept: Vec<Arc<dyn Send + Sync>>,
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
    pub _kept: Vec<Arc<dyn Send + Sync>>,
}

pub struct Capture {
    pub id: CaptureId,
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
        Some(Executable {
            nodes: self.nodes[..].into(),
            assignment,
            events: events.collect(),
            _kept: self.kept.clone(),
        })
    }
}

/// A stream for each node, so that each follows its parents and nothing that they do not. It shares no logic with the code that
/// makes the edges, so one mistake cannot hide in both.
pub struct Assignment {
    /// How many streams it takes.
    pub width: usize,
    /// Parents come before their children.
    pub steps: Vec<Step>,
}

pub struct Step {
    pub node: usize,
    pub stream: usize,
    /// Its parents on other streams.
    pub waits_for: Vec<usize>,
    pub is_waited_for: bool,
}

impl Assignment {
    /// `parents` are those of each node. None if they make a cycle.
    fn of(parents: &[Vec<RawNode>]) -> Option<Self> {
        // For each node, its step, and how many nodes of each stream it follows or is.
        let (mut step_of, mut pasts) = (vec![0; parents.len()], vec![Vec::<u32>::new(); parents.len()]);
        let (mut steps, mut lengths) = (Vec::<Step>::new(), Vec::new());
        for node in parents_first(parents)? {
            let (mut past, parents) = (vec![0u32; lengths.len()], parents[node].iter().map(|parent| parent.0));
            for parent in parents.clone() {
                past.iter_mut().zip(&pasts[parent]).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
            }
            let stream_of = |parent: usize| steps[step_of[parent]].stream;
            let mut streams = parents.clone().map(stream_of).chain(0..lengths.len());
            let stream = streams.find(|&stream| past[stream] == lengths[stream]).unwrap_or(lengths.len());
            let waits_for: Vec<_> = parents.filter(|&it| stream_of(it) != stream).collect();
            for counts in [&mut past, &mut lengths] {
                counts.resize(counts.len().max(stream + 1), 0);
                counts[stream] += 1;
            }
            waits_for.iter().for_each(|&parent| steps[step_of[parent]].is_waited_for = true);
            (step_of[node], pasts[node]) = (steps.len(), past);
            steps.push(Step { node, stream, waits_for, is_waited_for: false });
        }
        Some(Self { width: lengths.len(), steps })
    }
}

/// The nodes in their own order, but for those that have a later parent.
fn parents_first(parents: &[Vec<RawNode>]) -> Option<Vec<usize>> {
    let (mut missing, mut children) = (Vec::from_iter(parents.iter().map(Vec::len)), vec![Vec::new(); parents.len()]);
    for (node, parents) in parents.iter().enumerate() {
        parents.iter().for_each(|parent| children[parent.0].push(node));
    }
    let (mut ready, mut sorted) = (BTreeSet::from_iter((0..parents.len()).filter(|&it| missing[it] == 0)), Vec::new());
    while let Some(node) = ready.pop_first() {
        sorted.push(node);
        for &child in &children[node] {
            missing[child] -= 1;
            ready.extend((missing[child] == 0).then_some(child));
        }
    }
    (sorted.len() == parents.len()).then_some(sorted)
}
