//! Which bytes of a buffer nothing has written, in a strict simulation.
//!
//! Work takes its buffers' contents along when it is queued, and updates them when it runs. By then the buffer may have
//! been dropped, and its addresses be another's.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::driver::{Extent, Origin};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::sim::address_space::is_pinned;

#[derive(Clone)]
pub struct Contents(Arc<Mutex<State>>);

struct State {
    unwritten: RangeSet<DeviceAddress>,
    /// The last copy to bring unwritten bytes here, and the first run of them at its source.
    brought_by: Option<(Origin, Extent)>,
}

impl Contents {
    /// For a new buffer. The host writes pinned memory unseen, so that counts as written.
    pub fn new(buffer: Extent) -> Self {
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
        self.write(
            to,
            gaps.iter().map(|gap| Extent { start: to.start.byte_add(gap.start.bytes_from(from.start)), ..*gap }),
        );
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
