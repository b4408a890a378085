//! The stretches of free pieces that none of their work touches. Without them, a little stalled work would hold up all of
//! the holes that it has merged with.

use std::collections::BTreeMap;

use crate::driver::{Extent, GRANULE};
use crate::id::DeviceAddress;

/// They do not overlap, and none is smaller than a granule.
#[derive(Default)]
pub struct IdleStretches(BTreeMap<DeviceAddress, Extent>);

impl IdleStretches {
    #[cold]
    pub fn note(&mut self, stretch: Extent) {
        self.forget(stretch);
        self.0.insert(stretch.start, stretch);
    }

    /// Cuts `extent` out of those that it overlaps.
    #[cold]
    pub fn forget(&mut self, extent: Extent) {
        while let Some(stretch) = self.last_in(extent) {
            self.0.remove(&stretch.start);
            let rests = stretch.outside(extent).into_iter().flatten().filter(|rest| rest.bytes >= GRANULE);
            self.0.extend(rests.map(|rest| (rest.start, rest)));
        }
    }

    /// The highest that overlaps `extent`.
    pub fn last_in(&self, extent: Extent) -> Option<Extent> {
        self.0.range(..extent.end()).next_back().map(|(_, &stretch)| stretch).filter(|last| last.end() > extent.start)
    }
}
