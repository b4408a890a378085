//! Which virtual memory is mapped, and which other devices may reach it.

use std::collections::HashMap;

use rangemap::{RangeMap, RangeSet};

use crate::driver::{Access, Extent};
use crate::id::{DeviceAddress, DeviceId};

/// The virtual memory of every device, and who it is open to. Each mapping is open to its own device alone at first.
#[derive(Default)]
pub struct Mappings {
    pub mapped: RangeMap<DeviceAddress, Mapping>,
    pub by_peer: HashMap<DeviceId, RangeSet<DeviceAddress>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Pages,
    /// It is opened all at once, for no more than this access.
    Whole(Extent, Access),
}

impl Mappings {
    pub fn note_mapped(&mut self, extent: Extent, mapping: Mapping) {
        self.mapped.insert(extent.addresses(), mapping);
    }

    pub fn forget(&mut self, extent: Extent) {
        self.mapped.remove(extent.addresses());
        self.by_peer.values_mut().for_each(|opened| opened.remove(extent.addresses()));
    }
}
