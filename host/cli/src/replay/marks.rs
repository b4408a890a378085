//! `--verify`: kernels mark each block as it is allocated, and check the marks as it is freed.
//!
//! The host does not wait for either, so blocks are reused behind unfinished work, as in a real
//! program. It also checks that no two live blocks share an address, which marks at the ends alone
//! would miss.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Range;

use anyhow::{Result, bail};
use tidegate::{Buffer, Device, DeviceAddress, Stream, Verification};

use crate::trace::Origin;

/// How many checks may be unanswered. Each holds a page of pinned memory.
const WINDOW: usize = 128;
/// How much is marked at each end of a block, where only its ends are.
const END_BYTES: usize = 256;
const WORD: usize = size_of::<u64>();

/// How much of each block is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Whole,
    Ends,
}

impl Coverage {
    /// Simulated memory costs host memory wherever it is touched.
    pub fn for_device(device: &Device) -> Self {
        if device.id().is_simulated() { Self::Ends } else { Self::Whole }
    }

    /// The marks of a block of `len` bytes. They differ from block to block, and from word to word.
    fn marks(self, block: u32, len: usize) -> impl Iterator<Item = Mark> {
        // Multiplying by 2^64 over the golden ratio scatters neighbouring numbers.
        let key = (u64::from(block) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let words_end = len - len % WORD;
        let (front, back) = match self {
            Self::Ends if words_end > 2 * END_BYTES => (0..END_BYTES, words_end - END_BYTES..words_end),
            _ => (0..words_end, 0..0),
        };
        let words = |bytes: Range<usize>| Mark { pattern: Pattern::Words(key ^ bytes.start as u64), bytes };
        let tail = Mark { pattern: Pattern::Byte(key.to_be_bytes()[0]), bytes: words_end..len };
        [words(front), words(back), tail].into_iter().filter(|mark| !mark.bytes.is_empty())
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("every byte"),
            Self::Ends => write!(f, "{END_BYTES} bytes at each end"),
        }
    }
}

struct Mark {
    bytes: Range<usize>,
    pattern: Pattern,
}

enum Pattern {
    /// Words that count up from this one.
    Words(u64),
    /// For what is left after the last whole word.
    Byte(u8),
}

impl Mark {
    fn write(&self, stream: &Stream, buffer: &mut Buffer<u8>) -> tidegate::Result<()> {
        let mut view = buffer.view_mut(self.bytes.clone())?;
        match self.pattern {
            Pattern::Words(first) => stream.write_sequence(&mut view.cast()?, first, 1),
            Pattern::Byte(byte) => stream.fill(&mut view, byte),
        }
    }

    fn verify(&self, stream: &Stream, buffer: &Buffer<u8>) -> tidegate::Result<Verification> {
        let view = buffer.view(self.bytes.clone())?;
        match self.pattern {
            Pattern::Words(first) => stream.verify_sequence(&view.cast()?, first, 1),
            Pattern::Byte(byte) => stream.verify_fill(&view, byte),
        }
    }

    /// Where in the block the pattern's element `index` is.
    fn offset_of(&self, index: usize) -> usize {
        match self.pattern {
            Pattern::Words(_) => self.bytes.start + index * WORD,
            Pattern::Byte(_) => self.bytes.start + index,
        }
    }
}

/// A block that has been allocated and not yet freed.
pub struct LiveBlock {
    pub index: u32,
    pub allocated: Origin,
    pub buffer: Buffer<u8>,
}

/// A check that has been queued, and what to say if it fails.
struct Check {
    verification: Verification,
    mark: Mark,
    allocated: Origin,
    /// None for a block that the trace never frees.
    freed: Option<Origin>,
}

pub struct Verifier {
    coverage: Coverage,
    occupied: Occupied,
    /// Oldest first.
    unanswered: VecDeque<Check>,
}

impl Verifier {
    pub fn new(coverage: Coverage) -> Self {
        Self { coverage, occupied: Occupied::default(), unanswered: VecDeque::new() }
    }

    pub fn mark(&mut self, stream: &Stream, block: &mut LiveBlock) -> Result<()> {
        self.occupied.claim(block.buffer.address(), block.buffer.len(), block.allocated)?;
        let mut marks = self.coverage.marks(block.index, block.buffer.len());
        Ok(marks.try_for_each(|mark| mark.write(stream, &mut block.buffer))?)
    }

    /// Queues the checks of a block that is about to be dropped. The error may be an earlier block's.
    pub fn check(&mut self, stream: &Stream, block: &LiveBlock, freed: Option<Origin>) -> Result<()> {
        self.occupied.0.remove(&block.buffer.address());
        for mark in self.coverage.marks(block.index, block.buffer.len()) {
            let verification = mark.verify(stream, &block.buffer)?;
            self.unanswered.push_back(Check { verification, mark, allocated: block.allocated, freed });
        }
        self.wait_for_all_but(WINDOW)
    }

    pub fn finish(mut self) -> Result<()> {
        self.wait_for_all_but(0)
    }

    fn wait_for_all_but(&mut self, newest: usize) -> Result<()> {
        let oldest = self.unanswered.len().saturating_sub(newest);
        for Check { verification, mark, allocated, freed } in self.unanswered.drain(..oldest) {
            if let Some(wrong) = verification.wait()? {
                let at = freed.map_or("the end of the trace".into(), |origin| origin.to_string());
                let lost = format!("has lost its marks, first at about byte {}", mark.offset_of(wrong.first));
                bail!("{at}: verification failed: the block allocated at {allocated} {lost}");
            }
        }
        Ok(())
    }
}

/// The end and the origin of each live block that has any bytes, by its start.
#[derive(Default)]
struct Occupied(BTreeMap<DeviceAddress, (DeviceAddress, Origin)>);

impl Occupied {
    fn claim(&mut self, start: DeviceAddress, len: usize, at: Origin) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let end = start.byte_add(len);
        if let Some((_, &(other_end, other))) = self.0.range(..end).next_back()
            && other_end > start
        {
            bail!("{at}: verification failed: the block shares memory with the live block allocated at {other}");
        }
        self.0.insert(start, (end, at));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_may_touch_but_not_overlap() {
        let mut occupied = Occupied::default();
        let mut claim = |start, len| occupied.claim(DeviceAddress::new(start), len, Origin::Line(2));
        for (start, len) in [(1024, 1024), (768, 256), (2048, 1)] {
            claim(start, len).unwrap();
        }
        for (start, len) in [(1280, 1), (512, 257), (2047, 1), (256, 4096)] {
            assert!(claim(start, len).is_err(), "{len} bytes at {start}");
        }
    }
}
