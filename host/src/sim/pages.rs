//! The simulated devices' pages of virtual memory, and their aliases.
//!
//! Each address of a page has host memory of its own. A page is used at one address at a time, so the contents are not
//! carried over: work at one address discards what the last one had. Two live buffers on one page therefore lose data here
//! too, and the host backs a page once however many addresses it has.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::driver::Extent;
use crate::id::DeviceAddress;

/// Each address of each page.
#[derive(Default)]
pub struct Pages {
    mappings: BTreeMap<DeviceAddress, Mapping>,
    aliases: usize,
}

struct Mapping {
    bytes: usize,
    /// Where the page was created.
    origin: DeviceAddress,
    /// At the origin: how many aliases the page has, and the address that it was last used at.
    aliases: usize,
    used_at: Cell<DeviceAddress>,
}

impl Pages {
    pub fn add(&mut self, page: Extent) {
        self.insert(page, page.start);
    }

    /// None unless `page` is one, at its origin.
    pub fn add_alias(&mut self, page: Extent, alias: DeviceAddress) -> Option<()> {
        self.mappings.get_mut(&page.start).filter(|it| it.origin == page.start && it.bytes == page.bytes)?.aliases += 1;
        self.aliases += 1;
        self.insert(Extent { start: alias, ..page }, page.start);
        Some(())
    }

    fn insert(&mut self, Extent { start, bytes }: Extent, origin: DeviceAddress) {
        self.mappings.insert(start, Mapping { bytes, origin, aliases: 0, used_at: Cell::new(start) });
    }

    /// The pages that make up `range`, each with whether it is an alias. None unless they are whole, and have no aliases.
    pub fn unmappable(&self, range: Extent) -> Option<Vec<(Extent, bool)>> {
        let within = self.mappings.range(range.addresses()).filter(|(_, it)| it.aliases == 0);
        let pages: Vec<_> =
            within.map(|(&start, it)| (Extent { start, bytes: it.bytes }, it.origin != start)).collect();
        let bytes: usize = pages.iter().map(|(page, _)| page.bytes).sum();
        (bytes == range.bytes && pages.last()?.0.end() == range.end()).then_some(pages)
    }

    pub fn remove(&mut self, start: DeviceAddress) {
        let origin = self.mappings.remove(&start).and_then(|it| self.mappings.get_mut(&it.origin));
        if let Some(page) = origin {
            (page.aliases, self.aliases) = (page.aliases - 1, self.aliases - 1);
        }
    }

    /// Notes that work touches `range`. Returns the addresses whose contents are lost by that.
    pub fn touch(&self, range: Extent) -> impl Iterator<Item = Extent> {
        let below_end = self.mappings.range(..range.end()).rev();
        let touched =
            below_end.take_while(move |(start, it)| self.aliases > 0 && start.byte_add(it.bytes) > range.start);
        touched.filter_map(|(&start, &Mapping { bytes, origin, .. })| {
            let last = self.mappings[&origin].used_at.replace(start);
            let is_same_page = self.mappings.get(&last).is_some_and(|it| it.origin == origin);
            (last != start && is_same_page).then_some(Extent { start: last, bytes })
        })
    }
}
