//! What a trace is once it has been read: steps, blocks, and the figures that follow from them.

use serde::Serialize;

use super::frames::Frame;
use super::layout::Layout;
use super::origin::Origin;
use super::pickle::{Heap, Value};
use super::warning::{Warning, Warnings};
use crate::units::Bytes;

/// A sequence of requests that is known to make sense.
///
/// Blocks are allocated once each, in order, and freed at most once, afterwards. The live bytes never overflow a `u64`.
/// Only a snapshot with no history may have no steps.
#[derive(Debug, Default)]
pub struct Trace {
    /// They start with the blocks that were live before the trace began.
    pub steps: Vec<Step>,
    /// Each allocation has its own, even where the file reuses an id.
    pub blocks: Vec<Block>,
    pub stream_count: usize,
    /// How many blocks the trace itself allocates, which leaves out those live before it began.
    pub allocations: usize,
    /// The most bytes that are live at once, and the first step after which they are.
    pub peak_live: Bytes,
    pub peak_step: usize,
    /// What PyTorch's allocator did with these requests, if they came from a snapshot.
    pub recording: Option<Recording>,
}

/// One request to the allocator. Its indices are narrow, since there may be a hundred million.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub op: Op,
    /// An index in [`Trace::blocks`].
    pub block: u32,
    /// Streams are numbered in order of first use. A free that names none has the stream of its alloc.
    pub stream: u16,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The block is requested.
    Alloc,
    /// The block becomes reusable.
    Free,
}

/// One allocation, from its alloc to its free if it has one.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The bytes requested, before any rounding. It may be zero.
    pub size: Bytes,
    /// What a snapshot gives as its `frames`.
    pub frames: Option<Value>,
}

/// What a snapshot tells of PyTorch's own allocator.
#[derive(Debug)]
pub struct Recording {
    /// The GPU whose trace was read, by PyTorch's numbering.
    pub device: usize,
    /// Held bytes over time, in order. The first is before step zero; several may share a step.
    pub held: Vec<Held>,
    pub peak_held: Bytes,
    /// Its segments when the snapshot was taken.
    pub end: Layout,
    /// The memory groups that slept, if PyTorch ran on tidegate.
    pub groups: Vec<Group>,
    pub(super) warnings: Warnings,
    /// The decoded pickle, which has the blocks' frames.
    pub(super) heap: Heap,
}

/// A memory group's sleeps. Scripts rely on these keys, so none may change its name or its meaning.
#[derive(Debug, Default, Serialize)]
pub struct Group {
    pub name: String,
    pub sleeps: usize,
    /// The most that one sleep gave up, as its blocks requested it.
    pub peak_sleeping_bytes: Bytes,
    /// What its last sleep gave up, or zero if it has woken since.
    pub sleeping_bytes: Bytes,
}

/// A change in what PyTorch held from the driver.
#[derive(Clone, Copy, Debug)]
pub struct Held {
    /// The change came just before this step, which is one past the last for a change at the end.
    pub before: usize,
    /// What it held from then on.
    pub bytes: Bytes,
}

impl Trace {
    pub fn block(&self, index: u32) -> Block {
        self.blocks[index as usize]
    }

    /// Whether it tells how its blocks came to be. A snapshot may tell only which were live.
    pub fn has_history(&self) -> bool {
        self.allocations > 0
    }

    /// The Python frames that allocated `block`, innermost first; none if they were not recorded.
    pub fn frames(&self, block: u32) -> Vec<Frame<'_>> {
        let (Some(Recording { heap, .. }), Some(Value::List(frames))) = (&self.recording, self.block(block).frames)
        else {
            return Vec::new();
        };
        heap.items(frames).iter().filter_map(|&frame| Frame::read(heap, frame)).collect()
    }

    /// What the file says that cannot be true.
    pub fn warnings(&self) -> &[Warning] {
        self.recording.as_ref().map_or(&[], |recording| &recording.warnings.0)
    }
}
