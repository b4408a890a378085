//! Another library's work in a graph: the driver's own capture is open while the library is lent a stream.
//!
//! A library's nodes go into the driver's graph at once, and ours only when the capture ends. So each stretch of its work
//! is captured behind the stretch before, and its first nodes are given their other parents later.

use std::panic::Location as Caller;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::node::LibraryWork;
use crate::driver::{Priority, RawGraph, RawNode, RawStream};
use crate::error::Result;
use crate::timeline::{Context, Queue};

#[derive(Default)]
pub struct Scopes {
    /// Where each open `borrow_raw` scope began. While there is any, the driver is capturing the lent stream.
    pub open: Vec<&'static Caller<'static>>,
    /// The stream that other libraries are given.
    lent: Option<Queue>,
    /// All the libraries' nodes, and the last of them.
    known: FxHashSet<RawNode>,
    last: Vec<RawNode>,
}

impl Scopes {
    pub fn stream(&mut self, context: &Arc<Context>) -> Result<RawStream> {
        let lent = self.lent.take().map_or_else(|| Queue::create(context, Priority::Normal), Ok)?;
        Ok(self.lent.insert(lent).raw())
    }

    pub fn begin(&mut self, context: &Arc<Context>, graph: RawGraph) -> Result<()> {
        let (lent, gate) = (self.stream(context)?, &context.events().gate);
        gate.open(lent);
        // SAFETY: the graph, its nodes and the stream are alive.
        unsafe { context.driver().begin_capture(graph, &self.last, lent) }.inspect_err(|_| gate.close(lent))
    }

    /// **If it fails, the driver's graph is gone.**
    pub fn end(&mut self, context: &Arc<Context>) -> Result<()> {
        let lent = self.stream(context)?;
        // SAFETY: the stream is alive, and under capture.
        let last = unsafe { context.driver().end_capture(lent) };
        context.events().gate.close(lent);
        last.map(|last| self.last = last)
    }

    /// What was captured in the stretch that has just ended. It walks back from the last nodes.
    pub fn new_work(&mut self, context: &Context, graph: RawGraph) -> Result<LibraryWork> {
        let (mut first, mut new, mut left) = (Vec::new(), FxHashSet::default(), self.last.clone());
        while let Some(node) = left.pop() {
            if !self.known.contains(&node) && new.insert(node) {
                // SAFETY: the node is alive, since its graph is.
                let parents = unsafe { context.driver().parents_of(graph, node) }?;
                left.extend(&parents);
                first.extend(parents.iter().all(|parent| self.known.contains(parent)).then_some((node, parents)));
            }
        }
        let last = self.last.iter().copied().filter(|node| new.contains(node)).collect();
        self.known.extend(new);
        Ok(LibraryWork { first, last })
    }
}
