//! The pinned memory that a group's contents are kept in. Pinning is far slower than copying, so it lasts between sleeps.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use crate::buffer::PinnedBuffer;
use crate::driver::Extent;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::size::GIB;
use crate::stream::Device;
use crate::wait::Deadline;

/// It is pinned in chunks of at most this, so that a group which shrinks can give some back.
const CHUNK: usize = GIB;

#[derive(Default)]
pub struct Saved {
    /// They count as one array of bytes. Each is listed by where it begins in that.
    chunks: BTreeMap<usize, PinnedBuffer<u8>>,
    /// Where each run of device memory is in the array, by its first address. It is empty unless contents are kept.
    offsets: BTreeMap<DeviceAddress, usize>,
}

impl Saved {
    /// Makes room for `runs`, and gives back the chunks that they do not need. If it fails, it pins no more than before.
    pub fn prepare(&mut self, device: &Device, runs: &[Extent], deadline: Deadline) -> Result<()> {
        let (needed, mut new) = (runs.iter().map(|run| run.bytes).sum(), Vec::new());
        for start in (self.bytes()..needed).step_by(CHUNK) {
            new.push((start, device.alloc_pinned_timeout(CHUNK.min(needed - start), deadline.left())?));
        }
        self.chunks.extend(new);
        self.chunks.retain(|&start, _| start < needed);
        let mut next = 0;
        self.offsets.clear();
        for run in runs {
            self.offsets.insert(run.start, next);
            next += run.bytes;
        }
        Ok(())
    }

    pub fn has_contents(&self) -> bool {
        !self.offsets.is_empty()
    }

    /// Forgets the contents, and keeps the memory.
    pub fn forget(&mut self) {
        self.offsets.clear();
    }

    /// Calls `copy` for each part of `memory`, with the chunk that has its place and the range of that. `memory` must lie
    /// within one of the runs that were prepared for.
    pub fn for_each_part(
        &mut self,
        mut memory: Extent,
        mut copy: impl FnMut(Extent, &mut PinnedBuffer<u8>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (&run, &offset) = self.offsets.range(..=memory.start).next_back().expect("the memory has a place");
        while memory.bytes > 0 {
            let offset = offset + memory.start.bytes_from(run);
            let (first, chunk) = self.chunks.range_mut(..=offset).next_back().expect("the first chunk begins at zero");
            let range = offset - first..chunk.len().min(offset - first + memory.bytes);
            let part = Extent { bytes: range.len(), ..memory };
            copy(part, chunk, range)?;
            memory = Extent::between(part.end(), memory.end());
        }
        Ok(())
    }

    /// The size of the pinned memory.
    pub fn bytes(&self) -> usize {
        self.chunks.last_key_value().map_or(0, |(start, chunk)| start + chunk.len())
    }
}
