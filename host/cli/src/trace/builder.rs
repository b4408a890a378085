//! Checks allocs and frees as a format reads them, and numbers their blocks and streams.
//!
//! This is the only maker of a [`Trace`], so the promises in that type's documentation rest here.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::error::{Name, Problem, Result};
use super::limits::{self, Limit};
use super::origin::Origin;
use super::stacks::{StackIndex, Stacks};
use super::types::{Op, Peak, Recording, Step, StepIndex, StreamIndex, Trace, TraceBlock, TraceBlockIndex};
use crate::units::Bytes;

/// What a file calls a stream: a small number in CSV, a `cudaStream_t` in a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StreamName(pub u64);

/// A request for a block, in the file's own terms.
#[derive(Clone, Copy)]
pub struct Alloc {
    pub name: Name,
    pub size: Bytes,
    pub stream: StreamName,
    pub stack: StackIndex,
}

/// The end of a block, with whatever else the file chose to say about it.
#[derive(Clone, Copy)]
pub struct Free {
    pub name: Name,
    pub size: Option<Bytes>,
    pub stream: Option<StreamName>,
}

pub struct Builder {
    steps: Vec<Step>,
    blocks: Vec<TraceBlock>,
    /// The last step that used each name. Frees stay, to tell a double free from an unknown name.
    latest: HashMap<Name, StepIndex>,
    streams: IndexSet<StreamName>,
    allocations: usize,
    live: Bytes,
    peak_live: Peak,
}

impl Builder {
    pub fn new() -> Self {
        Self {
            steps: Vec::new(),
            blocks: Vec::new(),
            latest: HashMap::new(),
            streams: IndexSet::new(),
            allocations: 0,
            live: Bytes(0),
            peak_live: Peak { bytes: Bytes(0), step: StepIndex(0) },
        }
    }

    /// The index that the next step will have.
    pub fn next_step(&self) -> StepIndex {
        StepIndex(self.steps.len() as u32)
    }

    /// The sum of the blocks that are live so far.
    pub fn live(&self) -> Bytes {
        self.live
    }

    pub fn alloc(&mut self, alloc: Alloc, origin: Origin) -> Result<()> {
        let Alloc { name, size, .. } = alloc;
        let step = self.next_step();
        if let Some(previous) = self.claim(name)?.filter(|step| step.op == Op::Alloc) {
            let since = previous.origin;
            return Err(Problem::StillLive { name, since });
        }

        self.live.0 = self.live.0.checked_add(size.0).ok_or(Problem::Overflow)?;
        if self.live > self.peak_live.bytes {
            let bytes = self.live;
            self.peak_live = Peak { bytes, step };
        }
        if origin != Origin::BeforeTrace {
            self.allocations += 1;
        }

        let stream = self.stream(alloc.stream)?;
        self.steps.push(Step { op: Op::Alloc, block: TraceBlockIndex(self.blocks.len() as u32), stream, origin });
        self.blocks.push(TraceBlock { size, stack: alloc.stack });
        Ok(())
    }

    pub fn free(&mut self, free: Free, origin: Origin) -> Result<()> {
        let name = free.name;
        let previous = self.claim(name)?.ok_or(Problem::NeverAllocated(name))?;
        if previous.op == Op::Free {
            let first = previous.origin;
            return Err(Problem::DoubleFree { name, first });
        }
        let allocated = self.blocks[previous.block.get()].size;
        if let Some(freed) = free.size.filter(|&size| size != allocated) {
            return Err(Problem::SizeMismatch { name, freed, allocated, since: previous.origin });
        }

        self.live.0 -= allocated.0;
        let stream = match free.stream {
            Some(name) => self.stream(name)?,
            None => previous.stream,
        };
        self.steps.push(Step { op: Op::Free, block: previous.block, stream, origin });
        Ok(())
    }

    pub fn finish(self, stacks: Stacks, recording: Option<Recording>) -> Trace {
        Trace {
            steps: self.steps,
            blocks: self.blocks,
            stream_count: self.streams.len(),
            allocations: self.allocations,
            peak_live: self.peak_live,
            stacks,
            recording,
        }
    }

    /// Makes the next step the last to use `name`, and returns the one that was.
    fn claim(&mut self, name: Name) -> Result<Option<Step>> {
        if self.steps.len() == limits::STEPS {
            return Err(Limit::Steps.into());
        }
        let previous = self.latest.insert(name, self.next_step());
        Ok(previous.map(|step| self.steps[step.get()]))
    }

    fn stream(&mut self, name: StreamName) -> Result<StreamIndex> {
        match self.streams.insert_full(name).0 {
            index @ ..limits::STREAMS => Ok(StreamIndex(index as u16)),
            _ => Err(Limit::Streams.into()),
        }
    }
}
