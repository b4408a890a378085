//! Which addresses belong to a buffer. A cache keeps a dropped buffer's memory mapped, so the driver's
//! own calls cannot tell.

use std::collections::BTreeMap;

use super::contents::Contents;
use crate::driver::Extent;
use crate::error::RaceKind;
use crate::id::DeviceAddress;

/// Tells a buffer from a later one at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(u64);

#[derive(Clone)]
pub struct Buffer {
    pub id: BufferId,
    pub extent: Extent,
    /// Only a strict simulation follows them.
    pub contents: Option<Contents>,
}

#[derive(Default)]
pub struct Buffers {
    /// By first address.
    live: BTreeMap<DeviceAddress, Buffer>,
    added: u64,
}

impl Buffers {
    /// Does nothing if it is there already.
    pub fn add(&mut self, extent: Extent, has_contents: bool) {
        if self.live.get(&extent.start).is_none_or(|known| known.extent != extent) {
            self.added += 1;
            let contents = (has_contents && extent.bytes > 0).then(|| Contents::new(extent));
            self.live.insert(extent.start, Buffer { id: BufferId(self.added), extent, contents });
        }
    }

    pub fn remove(&mut self, start: DeviceAddress) {
        self.live.remove(&start);
    }

    /// The buffer that has all of `extent`, or else what is wrong and with which bytes.
    pub fn holding(&self, extent: Extent) -> Result<&Buffer, (RaceKind, Extent)> {
        match self.live.range(..=extent.start).next_back().map(|(_, buffer)| (buffer, buffer.extent.end())) {
            Some((buffer, end)) if extent.start < end && extent.bytes <= end.bytes_from(extent.start) => Ok(buffer),
            Some((_, end)) if extent.start < end => Err((RaceKind::OutOfBounds, Extent::between(end, extent.end()))),
            _ => Err((RaceKind::UseAfterFree, extent)),
        }
    }
}
