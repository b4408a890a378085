//! Reads the state that one device was in when the snapshot was taken.

use anyhow::{Context, Result, ensure};

use crate::trace::builder::{Name, Request};
use crate::trace::layout::{Layout, Segment};
use crate::trace::limits::{self, Limit};
use crate::trace::pickle::{Heap, Record, Value};
use crate::trace::types::Block;
use crate::trace::warning::{Warning, Warnings};
use crate::units::Bytes;

#[derive(Default)]
pub struct FinalState {
    pub layout: Layout,
    /// The blocks that were not yet reusable.
    pub live: Vec<Request>,
    /// How many of those had been freed by the program, and were waiting for another stream.
    pub pending_frees: usize,
    pub warnings: Warnings,
}

pub fn read(heap: &Heap, segments: &[Value], device: usize) -> Result<FinalState> {
    let (mut state, mut extents) = (FinalState::default(), Vec::new());
    // It runs out only if segments share a list of blocks, which would make the work quadratic.
    let mut blocks_left = heap.item_count();
    for (index, &segment) in segments.iter().enumerate() {
        let segment = Record::new(heap, segment, "the segment")?;
        if device_of(segment)? == device {
            let extent = state.add_segment(heap, segment, index, &mut blocks_left);
            extents.push(extent.with_context(|| format!("segment {index}"))?);
        }
    }
    extents.sort_by_key(|extent| extent.start);
    if let Some([low, high]) = extents.array_windows().find(|[low, high]| high.start - low.start < low.size.0) {
        state.warnings.add(Warning::SegmentsOverlap(low.index, high.index));
    }
    Ok(state)
}

pub fn device_of(segment: Record) -> Result<usize> {
    Ok(segment.word("device")?.unwrap_or(0).try_into().unwrap_or(usize::MAX))
}

/// Where a segment is, in memory and in the file.
struct Extent {
    index: usize,
    start: u64,
    size: Bytes,
}

impl FinalState {
    fn add_segment(&mut self, heap: &Heap, segment: Record, index: usize, blocks_left: &mut usize) -> Result<Extent> {
        ensure!(self.layout.segments.len() < limits::ENTRIES, Limit::Entries);
        let size = segment.require("total_size", Record::size)?;
        self.layout.held.0 = self.layout.held.0.checked_add(size.0).ok_or(Limit::Overflow)?;
        let start = segment.require("address", Record::word)?;
        let blocks = segment.list("blocks")?;
        let shared = "segments share their lists of blocks, as none that PyTorch writes do";
        *blocks_left = blocks_left.checked_sub(blocks.len()).context(shared)?;
        let stream = segment.word("stream")?.unwrap_or(0);

        // The offset and the rounded size of each live block.
        let mut live = Vec::new();
        // Blocks tile their segment, and older versions give them no address of their own.
        let (mut next, mut are_tiled) = (start, true);
        for &block in blocks {
            let block = Record::new(heap, block, "a block")?;
            let address = block.word("address")?.unwrap_or(next);
            let rounded = block.require("size", Record::size)?;
            are_tiled &= address == next;
            next = address.wrapping_add(rounded.0);

            let Some(requested) = self.add_block(heap, block, address, rounded, stream)? else { continue };
            if requested > rounded {
                self.warnings.add(Warning::BlockTooSmall { segment: index, size: rounded, requested });
            }
            live.push((Bytes(address.wrapping_sub(start)), rounded));
        }
        if !blocks.is_empty() && (!are_tiled || next != start.wrapping_add(size.0)) {
            self.warnings.add(Warning::BlocksDoNotFill { segment: index });
        }

        // A replay needs none of the segment's own totals, so an odd one is passed over.
        let totals = ["allocated_size", "active_size", "requested_size"].map(|key| segment.size(key).ok().flatten());
        let used = totals.into_iter().flatten().fold(live.iter().map(|&(_, size)| size).sum(), Bytes::max);
        if used > size {
            self.warnings.add(Warning::Overfull { segment: index, size, used });
        }
        self.layout.segments.push(Segment::around(size, live));
        Ok(Extent { index, start, size })
    }

    /// Returns what the block requested, if it is live.
    fn add_block(&mut self, heap: &Heap, block: Record, at: u64, rounded: Bytes, stream: u64) -> Result<Option<Bytes>> {
        match block.require("state", Record::text)? {
            "active_pending_free" | "active_awaiting_free" => self.pending_frees += 1,
            state if state.starts_with("active") => {}
            _ => return Ok(None),
        }
        ensure!(self.live.len() < limits::ENTRIES, Limit::Entries);
        // Up to PyTorch 2.0, the size requested and the frames are in the block's `history`.
        let details = match block.list("history")?.first() {
            Some(&newest) => Record::new(heap, newest, "a block's history")?,
            None => block,
        };
        let size = block.size("requested_size")?.or(details.size("real_size")?).unwrap_or(rounded);
        let frames = details.get("frames");
        self.live.push(Request { name: Name::Address(at), block: Block { size, frames }, stream });
        self.layout.live = self.layout.live.saturating_add(size);
        Ok(Some(size))
    }
}
