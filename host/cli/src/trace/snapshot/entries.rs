//! Reads one device's trace: what PyTorch's allocator did, in order.

use super::frames::StackReader;
use super::record::Record;
use crate::trace::builder::{Alloc, StreamName};
use crate::trace::error::{Name, Result};
use crate::trace::limits::{self, Limit};
use crate::trace::origin::Origin;
use crate::trace::pickle::{Heap, Value};
use crate::trace::stacks::StackIndex;
use crate::units::Bytes;

/// A device pointer in the process that was recorded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(pub u64);

/// A block as an entry or a segment describes it.
#[derive(Clone, Copy)]
pub struct Request {
    pub address: Address,
    pub size: Bytes,
    pub stream: StreamName,
    pub stack: StackIndex,
}

impl From<Request> for Alloc {
    fn from(request: Request) -> Self {
        Self {
            name: Name::Address(request.address.0),
            size: request.size,
            stream: request.stream,
            stack: request.stack,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Entry {
    Alloc(Request),
    /// The program has let go of the block, but another stream may still be using it.
    FreeRequested(Request),
    /// The block has become reusable.
    FreeCompleted(Request),
    /// PyTorch took a segment from the driver, or mapped more of an expandable one.
    Grow(Bytes),
    /// PyTorch gave such memory back.
    Shrink(Bytes),
    /// Nothing changed: an `oom`, a `snapshot`, or an action of some later version.
    Other,
}

/// One [`Entry`] for each of `trace`, so that their positions agree.
pub fn read(heap: &Heap, trace: &[Value], stacks: &mut StackReader) -> Result<Vec<Entry>> {
    if trace.len() > limits::ENTRIES {
        return Err(Limit::Entries.into());
    }
    let read_one = |(index, &value)| {
        Record::new(heap, value, "the entry")
            .and_then(|entry| read_entry(entry, stacks))
            .map_err(|problem| problem.at(Origin::Entry(index)))
    };
    (0..).zip(trace).map(read_one).collect()
}

/// Whether `trace` allocates or frees a block. A bad entry counts, so that reading it will say what is wrong.
pub fn has_requests(heap: &Heap, trace: &[Value]) -> bool {
    trace.iter().any(|&value| {
        let action = Record::new(heap, value, "the entry").and_then(|entry| entry.require("action", Record::text));
        matches!(action, Ok("alloc" | "free_requested" | "free_completed" | "free") | Err(_))
    })
}

fn read_entry(entry: Record, stacks: &mut StackReader) -> Result<Entry> {
    let size = || entry.require("size", Record::size);
    let request = |stack| -> Result<_> {
        Ok(Request {
            address: Address(entry.require("addr", Record::word)?),
            size: size()?,
            stream: StreamName(entry.word("stream")?.unwrap_or(0)),
            stack,
        })
    };
    Ok(match entry.require("action", Record::text)? {
        "alloc" => Entry::Alloc(request(stacks.read(entry))?),
        // A free's frames may be those of the free, which would mislead as a block's.
        "free_requested" => Entry::FreeRequested(request(StackIndex::EMPTY)?),
        "free_completed" | "free" => Entry::FreeCompleted(request(StackIndex::EMPTY)?),
        "segment_alloc" | "segment_map" => Entry::Grow(size()?),
        "segment_free" | "segment_unmap" => Entry::Shrink(size()?),
        _ => Entry::Other,
    })
}
