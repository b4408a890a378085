//! What a trace is once it has been read: steps, blocks, and the figures that follow from them.

use super::layout::Layout;
use super::origin::Origin;
use super::stacks::{Frame, StackIndex, Stacks};
use super::warning::{Warning, Warnings};
use crate::units::Bytes;

/// A GPU of the machine that recorded a snapshot, by PyTorch's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TraceDevice(pub usize);

/// A position in [`Trace::blocks`]. Each allocation has its own, even where the file reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TraceBlockIndex(pub(super) u32);

/// A position in [`Trace::steps`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepIndex(pub(super) u32);

/// A stream, numbered from zero in order of first use and below [`Trace::stream_count`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamIndex(pub(super) u16);

impl TraceBlockIndex {
    /// The position, for indexing a table with one row for each block.
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl StepIndex {
    /// The position, for indexing a table with one row for each step.
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl StreamIndex {
    /// The position, for indexing a table with one row for each stream.
    pub fn get(self) -> usize {
        self.0.into()
    }
}

/// What a step does to its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The block is requested.
    Alloc,
    /// The block becomes reusable.
    Free,
}

/// One request to the allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// What is asked.
    pub op: Op,
    /// The block that it is asked for.
    pub block: TraceBlockIndex,
    /// The stream that asks. A free that names none has the stream of its alloc.
    pub stream: StreamIndex,
    /// Where the file says so.
    pub origin: Origin,
}

/// One allocation, from its alloc to its free if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceBlock {
    /// The bytes requested, before any rounding. It may be zero.
    pub size: Bytes,
    pub(super) stack: StackIndex,
}

/// The most bytes that are live at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peak {
    /// The sum of the live blocks' sizes.
    pub bytes: Bytes,
    /// The first step after which that many are live.
    pub step: StepIndex,
}

/// A change in what PyTorch held from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    /// The change came just before this step, which is one past the last for a change at the end.
    pub before: StepIndex,
    /// What it held from then on.
    pub bytes: Bytes,
}

/// What a snapshot tells of PyTorch's own allocator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recording {
    /// The GPU whose trace was read.
    pub device: TraceDevice,
    /// Held bytes over time, in order. The first is before step zero; several may share a step.
    pub held: Vec<Held>,
    /// The most that it held.
    pub peak_held: Bytes,
    /// Its segments when the snapshot was taken.
    pub end: Layout,
    pub(super) warnings: Warnings,
}

/// A sequence of requests that is known to make sense.
///
/// Blocks are allocated once each, in the order of their indices, and freed at most once, afterwards.
/// The live bytes never overflow a `u64`. Only a snapshot with no history may have no steps.
#[derive(Debug)]
pub struct Trace {
    pub(super) steps: Vec<Step>,
    pub(super) blocks: Vec<TraceBlock>,
    pub(super) stream_count: usize,
    pub(super) allocations: usize,
    pub(super) peak_live: Peak,
    pub(super) stacks: Stacks,
    pub(super) recording: Option<Recording>,
}

impl Trace {
    /// Every step in order, starting with the blocks that were live before the trace began.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Every block, in order of allocation.
    pub fn blocks(&self) -> &[TraceBlock] {
        &self.blocks
    }

    /// The block that a step names.
    pub fn block(&self, block: TraceBlockIndex) -> &TraceBlock {
        &self.blocks[block.get()]
    }

    /// How many streams the steps use.
    pub fn stream_count(&self) -> usize {
        self.stream_count
    }

    /// How many blocks the trace itself allocates, which leaves out those live before it began.
    pub fn allocations(&self) -> usize {
        self.allocations
    }

    /// Whether it tells how its blocks came to be. A snapshot may tell only which were live.
    pub fn has_history(&self) -> bool {
        self.allocations > 0
    }

    /// The peak of the live bytes, including blocks that were live before the trace began.
    pub fn peak_live(&self) -> Peak {
        self.peak_live
    }

    /// The Python frames that allocated `block`, innermost first; none if they were not recorded.
    pub fn frames(&self, block: TraceBlockIndex) -> impl ExactSizeIterator<Item = &Frame> {
        self.stacks.frames(self.block(block).stack)
    }

    /// What PyTorch's allocator did with these requests, if the trace came from a snapshot.
    pub fn recording(&self) -> Option<&Recording> {
        self.recording.as_ref()
    }

    /// What the file says that cannot be true.
    pub fn warnings(&self) -> &[Warning] {
        self.recording().map_or(&[], |recording| recording.warnings.as_slice())
    }
}
