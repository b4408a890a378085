//! Which virtual memory is mapped, and which other devices may reach it.

use std::collections::{BTreeMap, HashMap};

use rangemap::RangeSet;

use crate::driver::{Access, Extent};
use crate::id::{DeviceAddress, DeviceId};

/// The virtual memory of every device, and who it is open to. Each mapping is open to its own device alone at first.
#[derive(Default)]
pub struct Mappings {
    /// Each page by its start, with the most access that it can be opened for.
    pages: BTreeMap<DeviceAddress, (Extent, Access)>,
    pub by_peer: HashMap<DeviceId, RangeSet<DeviceAddress>>,
}

impl Mappings {
    pub fn note_mapped(&mut self, page: Extent, access: Access) {
        self.pages.insert(page.start, (page, access));
    }

    /// The pages that `memory` touches, highest first.
    pub fn touched_by(&self, memory: Extent) -> impl Iterator<Item = (Extent, Access)> {
        let below_end = self.pages.range(..memory.end()).rev().map(|(_, &page)| page);
        below_end.take_while(move |(page, _)| page.end() > memory.start)
    }

    pub fn forget(&mut self, pages: Extent) {
        self.pages.extract_if(pages.addresses(), |_, _| true).for_each(drop);
        self.by_peer.values_mut().for_each(|opened| opened.remove(pages.addresses()));
    }
}
