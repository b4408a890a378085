//! Reads one device's trace: what PyTorch's allocator did, in order.

use anyhow::{Context, Result, ensure};

use crate::trace::builder::{Name, Request};
use crate::trace::limits::{self, Limit};
use crate::trace::origin::Origin;
use crate::trace::pickle::{Heap, Record, Value};
use crate::trace::types::Block;
use crate::units::Bytes;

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
pub fn read(heap: &Heap, trace: &[Value]) -> Result<Vec<Entry>> {
    ensure!(trace.len() <= limits::ENTRIES, Limit::Entries);
    (0..).zip(trace).map(|(index, &entry)| read_entry(heap, entry).context(Origin::Entry(index))).collect()
}

/// Whether `trace` allocates or frees a block. A bad entry counts, so that reading it will say what is wrong.
pub fn has_requests(heap: &Heap, trace: &[Value]) -> bool {
    trace.iter().any(|&value| {
        let action = Record::new(heap, value, "the entry").and_then(|entry| entry.require("action", Record::text));
        matches!(action, Ok("alloc" | "free_requested" | "free_completed" | "free") | Err(_))
    })
}

fn read_entry(heap: &Heap, entry: Value) -> Result<Entry> {
    let entry = Record::new(heap, entry, "the entry")?;
    let size = || entry.require("size", Record::size);
    let request = |frames| -> Result<_> {
        let name = Name::Address(entry.require("addr", Record::word)?);
        Ok(Request { name, block: Block { size: size()?, frames }, stream: entry.word("stream")?.unwrap_or(0) })
    };
    Ok(match entry.require("action", Record::text)? {
        "alloc" => Entry::Alloc(request(entry.get("frames"))?),
        // A free's frames may be those of the free, which would mislead as a block's.
        "free_requested" => Entry::FreeRequested(request(None)?),
        "free_completed" | "free" => Entry::FreeCompleted(request(None)?),
        "segment_alloc" | "segment_map" => Entry::Grow(size()?),
        "segment_free" | "segment_unmap" => Entry::Shrink(size()?),
        _ => Entry::Other,
    })
}
