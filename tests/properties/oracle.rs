//! A buffer beside its oracle: what each cell would hold if all work ran in the order it was queued.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tidegate::{Buffer, DeviceAddress, HostAccessibleBuffer, PinnedBuffer, Result, SharedSlice, Stream, View, ViewMut};

use crate::program::{Shape, Writer};

/// How many words at the start of a cell are written and checked.
pub const WORDS: usize = 64;

/// A value that no write has used, even in an earlier program on the same GPU.
pub fn fresh_value() -> u32 {
    static WRITES: AtomicU32 = AtomicU32::new(1);
    WRITES.fetch_add(1, Ordering::SeqCst)
}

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
    /// Which of the allocation's cells it has.
    cells: Range<usize>,
}

/// One cell of an allocation, whichever buffer has it. It keeps the allocation among the live ones.
pub struct CellValue(Arc<Claim>, usize);

impl CellValue {
    pub fn get(&self) -> Option<u32> {
        self.0.values.lock().unwrap()[self.1]
    }

    pub fn set(&self, value: Option<u32>) {
        self.0.values.lock().unwrap()[self.1] = value;
    }
}

impl CheckedBuffer {
    /// Panics if the memory overlaps that of a live buffer.
    pub fn new(memory: Memory, shape: Shape, live: &LiveBlocks) -> Result<Self> {
        let start = memory.view(0..0)?.address();
        let claim = Arc::new(live.claim(start..start.byte_add(shape.cells * shape.cell_bytes), shape.cells));
        Ok(Self { claim, memory, cell_words: shape.cell_bytes / 4, cells: 0..shape.cells })
    }

    pub fn value(&self, cell: usize) -> CellValue {
        CellValue(self.claim.clone(), self.cells.start + cell % self.cells.len())
    }

    pub fn words(&self, cell: usize) -> Range<usize> {
        let start = cell % self.cells.len() * self.cell_words;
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

    /// Has `stream` write a cell, and returns whether the buffer can be written.
    pub fn queue_write(&mut self, stream: &Stream, cell: usize, value: u32, writer: Writer) -> Result<bool> {
        let Some(mut view) = self.view_mut(cell)? else { return Ok(false) };
        let queued = match writer {
            Writer::Fill => stream.fill(&mut view, value),
            Writer::SlowFill(delay) => stream.fake_attention(&mut view, value, delay),
            Writer::Host => stream.upload_into(&[value; WORDS], &mut view),
        };
        queued.map(|()| true)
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
        let middle = self.cells.start + at / self.cell_words;
        let cells = middle..std::mem::replace(&mut self.cells.end, middle);
        Ok(Some(Self { claim: self.claim.clone(), memory, cells, ..*self }))
    }

    pub fn is_followed_by(&self, next: &Self) -> Result<bool> {
        let end = self.view(0)?.address().byte_add(self.cells.len() * self.cell_words * 4);
        let are_parts = ![self, next].iter().any(|part| matches!(part.memory, Memory::Shared(_)));
        Ok(are_parts && Arc::ptr_eq(&self.claim, &next.claim) && end == next.view(0)?.address())
    }

    pub fn join(&mut self, next: Self) -> Result<()> {
        self.cells.end = next.cells.end;
        match (&mut self.memory, next.memory) {
            (Memory::Device(ours), Memory::Device(theirs)) => Ok(ours.join(theirs)?),
            (Memory::Pinned(ours), Memory::Pinned(theirs)) => Ok(ours.join(theirs)?),
            (Memory::HostAccessible(ours), Memory::HostAccessible(theirs)) => Ok(ours.join(theirs)?),
            _ => unreachable!("the parts of a buffer are of one kind"),
        }
    }

    pub fn into_two_owners(self) -> [Self; 2] {
        let Self { claim, memory, cell_words, cells } = self;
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
            cells: cells.clone(),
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
struct Claim {
    live: LiveBlocks,
    start: DeviceAddress,
    /// `None` while a cell is stale.
    values: Mutex<Vec<Option<u32>>>,
}

impl LiveBlocks {
    fn claim(&self, block: Range<DeviceAddress>, cells: usize) -> Claim {
        let mut live = self.0.lock().unwrap();
        let overlapping = live.range(..block.end).next_back().filter(|&(_, &end)| end > block.start);
        assert_eq!(overlapping, None, "a new block, {block:?}, overlaps a live one");
        live.insert(block.start, block.end);
        Claim { live: self.clone(), start: block.start, values: Mutex::new(vec![None; cells]) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.live.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.start);
    }
}
