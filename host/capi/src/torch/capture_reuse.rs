//! Using a block again within a capture, although other streams were recorded for it.
//!
//! No event can say when captured work has finished. But once a stream's next node follows the last nodes of those
//! streams, the graph itself puts the new use after the old.

use std::collections::{HashMap, HashSet};
use std::slice;

use tidegate::RawStream;

use crate::tensor::CaptureId;

/// A `cudaGraphNode_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
struct Node(usize);

/// Nodes that the adapter keeps until this thread's next call.
#[repr(C)]
struct NodeList {
    start: *const Node,
    count: usize,
}

impl NodeList {
    fn to_vec(&self) -> Vec<Node> {
        // SAFETY: the adapter has just given these.
        if self.count == 0 { Vec::new() } else { unsafe { slice::from_raw_parts(self.start, self.count) }.to_vec() }
    }
}

/// The adapter's functions for reading a graph while it is being captured.
#[repr(C)]
pub struct GraphCalls {
    /// The nodes that a stream's next will follow. It stores their capture, unless the stream is under none.
    last_nodes: extern "C" fn(RawStream, &mut CaptureId) -> NodeList,
    dependencies: extern "C" fn(Node) -> NodeList,
}

/// How far some streams had got in a capture.
#[derive(Debug)]
pub struct CapturedWork {
    capture: CaptureId,
    last_nodes: Vec<Node>,
}

impl GraphCalls {
    pub fn capture_of(&self, stream: RawStream) -> CaptureId {
        self.work_of([stream]).map(|work| work.capture).unwrap_or_default()
    }

    /// None unless all the streams are in one capture.
    pub fn work_of(&self, streams: impl IntoIterator<Item = RawStream>) -> Option<CapturedWork> {
        let of_one = |stream| {
            let mut capture = CaptureId::default();
            let last_nodes = (self.last_nodes)(stream, &mut capture).to_vec();
            (capture != CaptureId::default()).then_some(CapturedWork { capture, last_nodes })
        };
        let mut streams = streams.into_iter().map(of_one);
        let first = streams.next()??;
        streams.try_fold(first, |mut all, work| {
            all.last_nodes.extend(work.filter(|work| work.capture == all.capture)?.last_nodes);
            Some(all)
        })
    }
}

/// The nodes that one stream's next will follow, however indirectly.
#[derive(Default)]
pub struct Ancestors {
    capture: CaptureId,
    nodes: HashSet<Node>,
}

impl Ancestors {
    pub fn covers(&self, work: &CapturedWork) -> bool {
        work.capture == self.capture && work.last_nodes.iter().all(|node| self.nodes.contains(node))
    }
}

/// Each stream's ancestors in its latest capture. They are kept so that the driver is asked about each node once.
#[derive(Default)]
pub struct AncestorCache(HashMap<RawStream, Ancestors>);

impl AncestorCache {
    /// None unless the stream is under capture.
    pub fn of(&mut self, stream: RawStream, calls: &GraphCalls) -> Option<&Ancestors> {
        let CapturedWork { capture, last_nodes: mut unvisited } = calls.work_of([stream])?;
        let ancestors = self.0.entry(stream).or_default();
        if ancestors.capture != capture {
            *ancestors = Ancestors { capture, nodes: HashSet::new() };
        }
        while let Some(node) = unvisited.pop() {
            if ancestors.nodes.insert(node) {
                unvisited.extend((calls.dependencies)(node).to_vec());
            }
        }
        Some(ancestors)
    }
}
