//! Checks allocs and frees as a format reads them, and numbers their blocks and streams.
//!
//! This is the only maker of a [`Trace`], so the promises in that type's documentation rest here.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use super::limits::{self, Limit};
use super::origin::Origin;
use super::types::{Block, Op, Step, Trace};
use crate::units::Bytes;

/// What a file calls a block. The name is free for another block once this one is freed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Name {
    Id(u64),
    Address(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(f, "id {id}"),
            Self::Address(address) => write!(f, "address {address:#x}"),
        }
    }
}

/// A request for a block, in the file's own terms.
#[derive(Clone, Copy)]
pub struct Request {
    pub name: Name,
    pub block: Block,
    /// A small number in CSV, and a `cudaStream_t` in a snapshot.
    pub stream: u64,
}

#[derive(Default)]
pub struct Builder {
    /// The steps so far.
    pub trace: Trace,
    /// The sum of the blocks that are live after them.
    pub live: Bytes,
    /// The last step that used each name. Frees stay, to tell a double free from an unknown name.
    latest: HashMap<Name, usize>,
    streams: HashMap<u64, u16>,
}

impl Builder {
    pub fn alloc(&mut self, Request { name, block, stream }: Request, origin: Origin) -> Result<()> {
        if let Some(Step { op: Op::Alloc, origin: since, .. }) = self.claim(name)? {
            bail!("alloc of {name}, which is still live since {since}; a free is missing between them");
        }
        self.live.0 = self.live.0.checked_add(block.size.0).ok_or(Limit::Overflow)?;
        let stream = self.stream(stream)?;

        let trace = &mut self.trace;
        if self.live > trace.peak_live {
            trace.peak_live = self.live;
            trace.peak_step = trace.steps.len();
        }
        trace.allocations += usize::from(origin != Origin::BeforeTrace);
        trace.steps.push(Step { op: Op::Alloc, block: trace.blocks.len() as u32, stream, origin });
        trace.blocks.push(block);
        Ok(())
    }

    /// A file need not give a free's size or its stream.
    pub fn free(&mut self, name: Name, size: Option<Bytes>, stream: Option<u64>, origin: Origin) -> Result<()> {
        let unknown = || format!("free of unknown {name}, which was never allocated; its alloc must come first");
        let previous = self.claim(name)?.with_context(unknown)?;
        ensure!(previous.op == Op::Alloc, "double free of {name}, which was already freed at {}", previous.origin);
        let Bytes(allocated) = self.trace.block(previous.block).size;
        let Bytes(freed) = size.unwrap_or(Bytes(allocated));
        ensure!(
            freed == allocated,
            "free of {name} with size {freed}, but {} allocated it with size {allocated}; correct the size or leave it empty",
            previous.origin
        );

        self.live.0 -= allocated;
        let stream = stream.map_or(Ok(previous.stream), |name| self.stream(name))?;
        self.trace.steps.push(Step { op: Op::Free, block: previous.block, stream, origin });
        Ok(())
    }

    /// Makes the next step the last to use `name`, and returns the one that was.
    fn claim(&mut self, name: Name) -> Result<Option<Step>> {
        let steps = &self.trace.steps;
        ensure!(steps.len() < limits::STEPS, Limit::Steps);
        Ok(self.latest.insert(name, steps.len()).map(|previous| steps[previous]))
    }

    fn stream(&mut self, name: u64) -> Result<u16> {
        let index = *self.streams.entry(name).or_insert(self.trace.stream_count as u16);
        self.trace.stream_count = self.streams.len();
        ensure!(self.streams.len() <= limits::STREAMS, Limit::Streams);
        Ok(index)
    }
}
