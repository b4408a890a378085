//! Reads the state that one device was in when the snapshot was taken.

use super::entries::{Address, Request};
use super::frames::StackReader;
use super::record::Record;
use crate::trace::builder::StreamName;
use crate::trace::error::{Place, Problem, Result};
use crate::trace::limits::{self, Limit};
use crate::trace::pickle::{Heap, Value};
use crate::trace::types::TraceDevice;
use crate::units::Bytes;

#[derive(Default)]
pub struct FinalState {
    /// The sum of the segments. An expandable one is listed as its mapped parts.
    pub held: Bytes,
    /// The blocks that were not yet reusable.
    pub live: Vec<Request>,
    /// How many of those had been freed by the program, and were waiting for another stream.
    pub pending_frees: usize,
}

pub fn read(heap: &Heap, segments: &[Value], device: TraceDevice, stacks: &mut StackReader) -> Result<FinalState> {
    let mut reader =
        SegmentReader { heap, device, stacks, blocks_left: heap.item_count(), state: FinalState::default() };
    for (index, &segment) in segments.iter().enumerate() {
        let place = Place::Segment(index);
        reader.read_segment(segment).map_err(|p| p.at(place))?;
    }
    Ok(reader.state)
}

struct SegmentReader<'a, 'heap> {
    heap: &'a Heap,
    device: TraceDevice,
    stacks: &'a mut StackReader<'heap>,
    /// Runs out only if segments share a list of blocks, which would make the work quadratic.
    blocks_left: usize,
    state: FinalState,
}

impl SegmentReader<'_, '_> {
    fn read_segment(&mut self, segment: Value) -> Result<()> {
        let segment = Record::new(self.heap, segment, "the segment")?;
        if segment.word("device")?.unwrap_or(0) != self.device.0 as u64 {
            return Ok(());
        }
        let size = segment.require("total_size", Record::size)?;
        let held = self.state.held.0.checked_add(size.0);
        self.state.held = Bytes(held.ok_or(Problem::Overflow)?);

        let blocks = segment.list("blocks")?;
        let left = self.blocks_left.checked_sub(blocks.len());
        self.blocks_left = left.ok_or(Problem::SharedBlocks)?;

        let stream = StreamName(segment.word("stream")?.unwrap_or(0));
        // Blocks tile their segment, and older versions give them no address of their own.
        let mut next = segment.require("address", Record::word)?;
        for &block in blocks {
            let block = Record::new(self.heap, block, "a block")?;
            let address = block.word("address")?.unwrap_or(next);
            let size = block.require("size", Record::size)?;
            next = address.wrapping_add(size.0);
            self.read_block(block, Address(address), size, stream)?;
        }
        Ok(())
    }

    fn read_block(&mut self, block: Record, address: Address, rounded: Bytes, stream: StreamName) -> Result<()> {
        match block.require("state", Record::text)? {
            "active_pending_free" | "active_awaiting_free" => self.state.pending_frees += 1,
            state if state.starts_with("active") => {}
            _ => return Ok(()),
        }
        if self.state.live.len() == limits::ENTRIES {
            return Err(Limit::Entries.into());
        }
        // Up to PyTorch 2.0, the size requested and the frames are in the block's `history`.
        let details = match block.list("history")?.first() {
            Some(&newest) => Record::new(self.heap, newest, "a block's history")?,
            None => block,
        };
        let requested = block.size("requested_size")?.or(details.size("real_size")?);
        self.state.live.push(Request {
            address,
            size: requested.unwrap_or(rounded),
            stream,
            stack: self.stacks.read(details),
        });
        Ok(())
    }
}
