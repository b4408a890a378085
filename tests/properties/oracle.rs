//! A buffer beside its oracle: what each cell would hold if all work ran in the order it was queued.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use tidegate::{Buffer, DeviceAddress, HostAccessibleBuffer, PinnedBuffer, Result, SharedSlice, Stream, View, ViewMut};

use crate::program::Shape;

/// How many words at the start of a cell are written and checked.
pub const WORDS: usize = 64;

pub enum Memory {
    Device(Buffer<u32>),
    Pinned(PinnedBuffer<u32>),
    HostAccessible(HostAccessibleBuffer<u32>),
    Shared(SharedSlice<u32>),
}

pub struct CheckedBuffer {
    /// Before the memory, so that it is given up first.
    claim: Arc<Claim>,
    pub memory: Memory,
    cell_words: usize,
    /// `None` while a cell is stale.
    values: Vec<Option<u32>>,
}

impl CheckedBuffer {
    /// Panics if the memory overlaps that of a live buffer.
    pub fn new(memory: Memory, shape: Shape, live: &LiveBlocks) -> Result<Self> {
        let start = memory.view(0..0)?.address();
        let claim = Arc::new(live.claim(start..start.byte_add(shape.cells * shape.cell_bytes)));
        Ok(Self { claim, memory, cell_words: shape.cell_bytes / 4, values: vec![None; shape.cells] })
    }

    pub fn value(&self, cell: usize) -> Option<u32> {
        self.values[cell % self.values.len()]
    }

    pub fn set_value(&mut self, cell: usize, value: Option<u32>) {
        let cells = self.values.len();
        self.values[cell % cells] = value;
    }

    pub fn words(&self, cell: usize) -> Range<usize> {
        let start = cell % self.values.len() * self.cell_words;
        start..start + WORDS
    }

    pub fn view(&self, cell: usize) -> Result<View<'_, u32>> {
        self.memory.view(self.words(cell))
    }

    /// `None` if the buffer is read-only.
    pub fn view_mut(&mut self, cell: usize) -> Result<Option<ViewMut<'_, u32>>> {
        let words = self.words(cell);
        match &mut self.memory {
            Memory::Device(buffer) => buffer.view_mut(words).map(Some),
            Memory::Pinned(buffer) => buffer.view_mut(words).map(Some),
            Memory::HostAccessible(buffer) => buffer.view_mut(words).map(Some),
            Memory::Shared(_) => Ok(None),
        }
    }

    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        match &self.memory {
            Memory::Device(buffer) => buffer.record_stream(stream),
            Memory::Pinned(buffer) => buffer.record_stream(stream),
            Memory::HostAccessible(buffer) => buffer.record_stream(stream),
            Memory::Shared(slice) => slice.record_stream(stream),
        }
    }

    /// The cells from `cell` on, unless that leaves none or the buffer is read-only.
    pub fn split_off(&mut self, cell: usize) -> Result<Option<Self>> {
        let at = self.words(cell).start;
        let memory = match &mut self.memory {
            Memory::Device(buffer) if at > 0 => Memory::Device(buffer.split_off(at)?),
            Memory::Pinned(buffer) if at > 0 => Memory::Pinned(buffer.split_off(at)?),
            Memory::HostAccessible(buffer) if at > 0 => Memory::HostAccessible(buffer.split_off(at)?),
            _ => return Ok(None),
        };
        let values = self.values.split_off(at / self.cell_words);
        Ok(Some(Self { claim: self.claim.clone(), memory, values, ..*self }))
    }

    pub fn is_followed_by(&self, next: &Self) -> Result<bool> {
        let end = self.view(0)?.address().byte_add(self.values.len() * self.cell_words * 4);
        let are_parts = ![self, next].iter().any(|part| matches!(part.memory, Memory::Shared(_)));
        Ok(are_parts && Arc::ptr_eq(&self.claim, &next.claim) && end == next.view(0)?.address())
    }

    pub fn join(&mut self, next: Self) -> Result<()> {
        self.values.extend(next.values);
        match (&mut self.memory, next.memory) {
            (Memory::Device(ours), Memory::Device(theirs)) => Ok(ours.join(theirs)?),
            (Memory::Pinned(ours), Memory::Pinned(theirs)) => Ok(ours.join(theirs)?),
            (Memory::HostAccessible(ours), Memory::HostAccessible(theirs)) => Ok(ours.join(theirs)?),
            _ => unreachable!("the parts of a buffer are of one kind"),
        }
    }

    pub fn into_two_owners(self) -> [Self; 2] {
        let Self { claim, memory, cell_words, values } = self;
        let slice = match memory {
            Memory::Device(buffer) => buffer.into_shared(),
            Memory::Pinned(buffer) => buffer.into_shared(),
            Memory::HostAccessible(buffer) => buffer.into_shared(),
            Memory::Shared(slice) => slice,
        };
        [slice.clone(), slice].map(|slice| Self {
            claim: claim.clone(),
            memory: Memory::Shared(slice),
            cell_words,
            values: values.clone(),
        })
    }
}

impl Memory {
    fn view(&self, words: Range<usize>) -> Result<View<'_, u32>> {
        match self {
            Self::Device(buffer) => buffer.view(words),
            Self::Pinned(buffer) => buffer.view(words),
            Self::HostAccessible(buffer) => buffer.view(words),
            Self::Shared(slice) => slice.view(words),
        }
    }
}

/// The end of each live allocation, by its start.
#[derive(Clone, Default)]
pub struct LiveBlocks(Arc<Mutex<BTreeMap<DeviceAddress, DeviceAddress>>>);

/// An allocation's place among the live ones, which its parts share.
struct Claim(LiveBlocks, DeviceAddress);

impl LiveBlocks {
    fn claim(&self, block: Range<DeviceAddress>) -> Claim {
        let mut live = self.0.lock().unwrap();
        let overlapping = live.range(..block.end).next_back().filter(|&(_, &end)| end > block.start);
        assert_eq!(overlapping, None, "a new block, {block:?}, overlaps a live one");
        live.insert(block.start, block.end);
        Claim(self.clone(), block.start)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
    }
}
