//! Figures of a snapshot that cannot all be true. It is read all the same.

use std::mem::discriminant;

use super::origin::Origin;
use crate::units::Bytes;

/// A segment is named by its position in the snapshot's `segments`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    #[error(
        "{at}: {} is live but PyTorch holds only {}, which is impossible; the snapshot lacks segments or \
         frees, so do not rely on the comparison",
        live.in_full(), held.in_full()
    )]
    MoreLiveThanHeld { at: Origin, live: Bytes, held: Bytes },
    #[error(
        "by the trace PyTorch holds at least {} at the end, but the segments add up to {}; what it held is a guess",
        traced.in_full(), held.in_full()
    )]
    SegmentsMissing { traced: Bytes, held: Bytes },
    #[error("segment {segment} is {}, but has {} in use, which is impossible", size.in_full(), used.in_full())]
    Overfull { segment: usize, size: Bytes, used: Bytes },
    #[error("the blocks of segment {segment} do not fill it end to end, so its holes may be wrong")]
    BlocksDoNotFill { segment: usize },
    #[error(
        "segment {segment} has a block of {} that serves a request for {}, which is impossible",
        size.in_full(), requested.in_full()
    )]
    BlockTooSmall { segment: usize, size: Bytes, requested: Bytes },
    #[error("segments {0} and {1} share addresses, which is impossible; PyTorch held less than they add up to")]
    SegmentsOverlap(usize, usize),
}

/// The first warning of each kind, since one fault tends to repeat throughout a file.
#[derive(Debug, Default)]
pub struct Warnings(pub Vec<Warning>);

impl Warnings {
    pub(super) fn add(&mut self, warning: Warning) {
        if self.0.iter().all(|known| discriminant(known) != discriminant(&warning)) {
            self.0.push(warning);
        }
    }
}
