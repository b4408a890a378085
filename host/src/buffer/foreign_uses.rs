//! What other libraries' graphs do to a buffer.
//!
//! Their replays cannot be ordered against anything, since we never see them. Where the memory is that library's too, whoever
//! wrapped it has promised to order them. Where it is ours, the graph has it as if by a borrow: any use that could conflict
//! is refused for as long as the graph lives.

use std::sync::{Arc, Weak};

use super::region::Operand;
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::id::StreamId;
use crate::timeline::{ForeignGraph, Queue};
use crate::wait::Deadline;

const HELD: &str = "another library's graph has this buffer, and tidegate cannot order anything against its replays; order them \
                    yourself and use `Buffer::untracked`. The driver lets go of it some time after that graph is destroyed";
const ON_TWO_STREAMS: &str = "two streams of another library's capture would use one buffer, and tidegate cannot order them there; \
                              use one stream";
const BORROWED: &str = "a graph would outlast the borrow of this memory; wrap it with `Stream::adopt_memory`";
const IN_OUR_GRAPH: &str =
    "another library's graph cannot have a buffer that one of tidegate's has, since their replays could race";
const CAN_MOVE: &str = "another library's graph cannot have memory that can sleep or be resized, since its replays would not be refused afterwards";
const UNFINISHED: &str = "earlier work on the buffer may be unfinished, and a capture cannot wait for that; call `synchronize` on its \
                          stream before the capture begins, and allocate inside it with `alloc_scratch`";

/// Who answers for the memory's other uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ownership {
    /// It has none, since it is ours or has been given to us.
    #[default]
    Ours,
    /// Another library's, which the buffer keeps allocated.
    Adopted,
    /// Another library's, for the length of a scope.
    Borrowed,
}

#[derive(Clone, Debug, Default)]
pub struct ForeignUses {
    pub ownership: Ownership,
    uses: Vec<Use>,
}

#[derive(Clone, Debug)]
struct Use {
    graph: Weak<ForeignGraph>,
    stream: StreamId,
    /// None if it is not tracked.
    access: Option<Access>,
}

impl ForeignUses {
    /// The graphs that are alive.
    pub fn graphs(&self) -> impl Iterator<Item = Arc<ForeignGraph>> {
        self.uses.iter().filter_map(|it| it.graph.upgrade())
    }

    pub fn is_in_graph(&self) -> bool {
        self.uses.iter().any(|it| it.graph.strong_count() > 0)
    }

    pub fn merge(&mut self, other: &Self) {
        other.uses.iter().cloned().for_each(|it| self.add(it));
    }

    /// For any use but another library's capture.
    pub fn check(&self, access: Access) -> Result<()> {
        refuse_if(self.ownership == Ownership::Ours && self.conflicts(access).next().is_some(), HELD)
    }

    /// For a graph of ours.
    pub fn check_capturable(&self, access: Access) -> Result<()> {
        refuse_if(self.ownership == Ownership::Borrowed, BORROWED).and_then(|()| self.check(access))
    }

    fn check_beside(&self, new: &Use, access: Access) -> Result<()> {
        self.conflicts(access).try_for_each(|earlier| match earlier.graph.ptr_eq(&new.graph) {
            true => refuse_if(earlier.stream != new.stream, ON_TWO_STREAMS),
            false => refuse_if(self.ownership == Ownership::Ours, HELD),
        })
    }

    fn conflicts(&self, access: Access) -> impl Iterator<Item = &Use> {
        let is_conflict = move |theirs| theirs == Access::Write || access == Access::Write;
        self.uses.iter().filter(move |it| it.graph.strong_count() > 0 && it.access.is_some_and(is_conflict))
    }

    fn add(&mut self, new: Use) {
        let is_same = |it: &Use| it.graph.ptr_eq(&new.graph) && (it.stream, it.access) == (new.stream, new.access);
        self.uses.retain(|it| it.graph.strong_count() > 0 && !is_same(it));
        self.uses.push(new);
    }
}

/// Gives `operands` to the graph that the driver is capturing `queue` into, and returns that. If it fails, the graph has none of them.
#[cold]
pub fn lend_to_foreign_graph(queue: &Queue, operands: &[Operand<'_>]) -> Result<Arc<ForeignGraph>> {
    let (_capture, graph) = (queue.context().note_foreign_capture(), ForeignGraph::of(queue)?);
    let use_of = |Operand { region, access }: &Operand<'_>| Use {
        graph: Arc::downgrade(&graph),
        stream: queue.id(),
        access: region.is_tracked().then_some(*access),
    };
    for operand @ &Operand { region, access } in operands {
        let tracker = region.tracker;
        refuse_if(tracker.group().is_some() || tracker.growable().is_some(), CAN_MOVE)?;
        if !region.is_tracked() {
            continue;
        }
        refuse_if(tracker.conflicts(access).iter().any(|entry| entry.has_conflict(access)), IN_OUR_GRAPH)?;
        let ownership =
            tracker.with_foreign(|uses| uses.check_beside(&use_of(operand), access).map(|()| uses.ownership))?;
        // A replay can be on any stream. Only the owner of the memory knows that it comes after this one's work.
        let mut earlier = tracker.before_host(access);
        earlier.retain(|point| ownership == Ownership::Ours || !queue.follows(point));
        match earlier.wait(Deadline::Never) {
            Err(Error::Capturing { .. }) => refuse_if(true, UNFINISHED),
            outcome => outcome,
        }?;
    }
    operands.iter().for_each(|operand| operand.region.tracker.with_foreign(|uses| uses.add(use_of(operand))));
    Ok(graph)
}

fn refuse_if(is_refused: bool, reason: &'static str) -> Result<()> {
    if is_refused { Err(Error::ForeignGraph { reason }) } else { Ok(()) }
}
