//! Which addresses belong to a buffer, and which of its bytes nothing has written. A cache keeps a dropped buffer's memory
//! mapped, so the driver's own calls cannot tell.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::driver::{Extent, Origin};
use crate::error::RaceKind;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::sim::address_space::is_pinned;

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
    /// Runs of memory that stand in for the buffers in them. Work on one leaves those as written or unwritten as they were.
    runs: Vec<Buffer>,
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

    /// What was ever written stays so, since work that is still queued may read it.
    pub fn resize(&mut self, extent: Extent) {
        self.live.entry(extent.start).and_modify(|buffer| buffer.extent = extent);
    }

    pub fn remove(&mut self, start: DeviceAddress) {
        self.live.remove(&start);
    }

    pub fn treat_as_one(&mut self, extent: Extent, is_on: bool) {
        self.added += 1;
        self.runs.retain(|run| run.extent != extent);
        self.runs.extend(is_on.then_some(Buffer { id: BufferId(self.added), extent, contents: None }));
    }

    /// The buffer that has all of `extent`, or else what is wrong and with which bytes.
    pub fn holding(&self, extent: Extent) -> Result<&Buffer, (RaceKind, Extent)> {
        if let Some(run) = self.runs.iter().find(|run| run.extent == extent) {
            return Ok(run);
        }
        match self.live.range(..=extent.start).next_back().map(|(_, buffer)| (buffer, buffer.extent.end())) {
            Some((buffer, end)) if extent.start < end && extent.bytes <= end.bytes_from(extent.start) => Ok(buffer),
            Some((_, end)) if extent.start < end => Err((RaceKind::OutOfBounds, Extent::between(end, extent.end()))),
            _ => Err((RaceKind::UseAfterFree, extent)),
        }
    }
}

/// Which bytes of a buffer are unwritten. Work takes this along when it is queued, and updates it when it runs. By then the buffer
/// may have been dropped, and its addresses be another's.
#[derive(Clone)]
pub struct Contents(Arc<Mutex<State>>);

struct State {
    unwritten: RangeSet<DeviceAddress>,
    /// The last copy to bring unwritten bytes here, and the first run of them at its source.
    brought_by: Option<(Origin, Extent)>,
}

impl Contents {
    /// For a new buffer. The host writes pinned memory unseen, so that counts as written.
    fn new(buffer: Extent) -> Self {
        let unwritten = (!is_pinned(buffer.start)).then(|| buffer.addresses()).into_iter().collect();
        Self(Arc::new(Mutex::new(State { unwritten, brought_by: None })))
    }

    /// The runs of `extent` that are unwritten, in order.
    pub fn unwritten(&self, extent: Extent) -> Vec<Extent> {
        let within = |Range { start, end }: &Range<_>| Extent::between(*start, *end).overlap(extent);
        self.0.lock().unwritten.overlapping(extent.addresses()).filter_map(within).collect()
    }

    /// Notes that all of `extent` has been written but for `gaps`.
    pub fn write(&self, extent: Extent, gaps: impl IntoIterator<Item = Extent>) {
        let unwritten = &mut self.0.lock().unwritten;
        unwritten.remove(extent.addresses());
        unwritten.extend(gaps.into_iter().map(Extent::addresses));
    }

    /// Notes a copy to `to`. What was unwritten at its source is so here too.
    pub fn copy(&self, to: Extent, (source, from): (&Self, Extent), origin: Origin) {
        let gaps = source.unwritten(from);
        let moved = |gap: &Extent| Extent { start: to.start.byte_add(gap.start.bytes_from(from.start)), ..*gap };
        self.write(to, gaps.iter().map(moved));
        if let Some(&first) = gaps.first() {
            self.0.lock().brought_by = Some((origin, first));
        }
    }

    /// The copy that has left unwritten bytes in `extent`, and where it took them from.
    pub fn unwritten_download(&self, extent: Extent) -> Option<(Origin, Extent)> {
        let state = self.0.lock();
        state.brought_by.filter(|_| state.unwritten.overlaps(&extent.addresses()))
    }
}
