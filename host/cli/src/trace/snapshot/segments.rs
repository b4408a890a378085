//! Reads the state that one device was in when the snapshot was taken.

use super::entries::{Address, Request};
use super::frames::StackReader;
use super::record::Record;
use crate::trace::builder::StreamName;
use crate::trace::error::{Problem, Result};
use crate::trace::layout::{Layout, Segment};
use crate::trace::limits::{self, Limit};
use crate::trace::origin::Place;
use crate::trace::pickle::{Heap, Value};
use crate::trace::types::TraceDevice;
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

pub fn read(heap: &Heap, segments: &[Value], device: TraceDevice, stacks: &mut StackReader) -> Result<FinalState> {
    let blocks_left = heap.item_count();
    let mut reader =
        SegmentReader { heap, device, stacks, blocks_left, extents: Vec::new(), state: FinalState::default() };
    for (index, &segment) in segments.iter().enumerate() {
        reader.read_segment(index, segment).map_err(|p| p.at(Place::Segment(index)))?;
    }
    reader.check_overlap();
    Ok(reader.state)
}

pub fn device_of(segment: Record) -> Result<TraceDevice> {
    Ok(TraceDevice(segment.word("device")?.unwrap_or(0).try_into().unwrap_or(usize::MAX)))
}

/// Where a segment is, in memory and in the file.
#[derive(Clone, Copy)]
struct Extent {
    index: usize,
    start: u64,
    size: Bytes,
}

struct SegmentReader<'a, 'heap> {
    heap: &'a Heap,
    device: TraceDevice,
    stacks: &'a mut StackReader<'heap>,
    /// Runs out only if segments share a list of blocks, which would make the work quadratic.
    blocks_left: usize,
    extents: Vec<Extent>,
    state: FinalState,
}

impl SegmentReader<'_, '_> {
    fn read_segment(&mut self, index: usize, segment: Value) -> Result<()> {
        let segment = Record::new(self.heap, segment, "the segment")?;
        if device_of(segment)? != self.device {
            return Ok(());
        }
        if self.extents.len() == limits::ENTRIES {
            return Err(Limit::Entries.into());
        }
        let size = segment.require("total_size", Record::size)?;
        let held = self.state.layout.held.0.checked_add(size.0);
        self.state.layout.held = Bytes(held.ok_or(Problem::Overflow)?);

        let extent = Extent { index, start: segment.require("address", Record::word)?, size };
        let live = self.read_blocks(segment, extent)?;

        // A replay needs none of the segment's own totals, so an odd one is passed over.
        let totals = ["allocated_size", "active_size", "requested_size"].map(|key| segment.size(key).ok().flatten());
        let used = totals.into_iter().flatten().fold(live.iter().map(|&(_, size)| size).sum(), Bytes::max);
        if used > size {
            self.state.warnings.add(Warning::Overfull { segment: index, size, used });
        }
        self.extents.push(extent);
        self.state.layout.segments.push(Segment::around(size, live));
        Ok(())
    }

    /// Returns the offset and the rounded size of each live block.
    fn read_blocks(&mut self, segment: Record, extent: Extent) -> Result<Vec<(Bytes, Bytes)>> {
        let blocks = segment.list("blocks")?;
        let left = self.blocks_left.checked_sub(blocks.len());
        self.blocks_left = left.ok_or(Problem::SharedBlocks)?;

        let stream = StreamName(segment.word("stream")?.unwrap_or(0));
        // Blocks tile their segment, and older versions give them no address of their own.
        let (mut live, mut next, mut tiled) = (Vec::new(), extent.start, true);
        for &block in blocks {
            let block = Record::new(self.heap, block, "a block")?;
            let address = block.word("address")?.unwrap_or(next);
            let size = block.require("size", Record::size)?;
            tiled &= address == next;
            next = address.wrapping_add(size.0);

            let Some(requested) = self.read_block(block, Address(address), size, stream)? else { continue };
            if requested > size {
                self.state.warnings.add(Warning::BlockTooSmall { segment: extent.index, size, requested });
            }
            live.push((Bytes(address.wrapping_sub(extent.start)), size));
        }
        if !blocks.is_empty() && (!tiled || next != extent.start.wrapping_add(extent.size.0)) {
            self.state.warnings.add(Warning::BlocksDoNotFill { segment: extent.index });
        }
        Ok(live)
    }

    /// Returns what the block requested, if it is live.
    fn read_block(
        &mut self,
        block: Record,
        address: Address,
        rounded: Bytes,
        stream: StreamName,
    ) -> Result<Option<Bytes>> {
        match block.require("state", Record::text)? {
            "active_pending_free" | "active_awaiting_free" => self.state.pending_frees += 1,
            state if state.starts_with("active") => {}
            _ => return Ok(None),
        }
        if self.state.live.len() == limits::ENTRIES {
            return Err(Limit::Entries.into());
        }
        // Up to PyTorch 2.0, the size requested and the frames are in the block's `history`.
        let details = match block.list("history")?.first() {
            Some(&newest) => Record::new(self.heap, newest, "a block's history")?,
            None => block,
        };
        let size = block.size("requested_size")?.or(details.size("real_size")?).unwrap_or(rounded);
        self.state.live.push(Request { address, size, stream, stack: self.stacks.read(details) });
        self.state.layout.live = self.state.layout.live.saturating_add(size);
        Ok(Some(size))
    }

    fn check_overlap(&mut self) {
        self.extents.sort_by_key(|extent| extent.start);
        if let Some([low, high]) = self.extents.array_windows().find(|[low, high]| high.start - low.start < low.size.0)
        {
            self.state.warnings.add(Warning::SegmentsOverlap(low.index, high.index));
        }
    }
}
