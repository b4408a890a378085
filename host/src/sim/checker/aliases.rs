//! Which addresses are second addresses of pages, so that work at one conflicts with work at another.

use rangemap::RangeMap;

use crate::driver::Extent;
use crate::id::DeviceAddress;

/// What to add to each alias, wrapping, for the address that its page was created at.
#[derive(Default)]
pub struct Aliases(RangeMap<DeviceAddress, u64>);

impl Aliases {
    pub fn add(&mut self, page: Extent, alias: DeviceAddress) {
        self.0.insert(Extent { start: alias, ..page }.addresses(), page.start.get().wrapping_sub(alias.get()));
    }

    pub fn forget(&mut self, range: Extent) {
        self.0.remove(range.addresses());
    }

    /// Where each part of `extent` starts, and the same bytes where their pages were created. It is all aliases, or none.
    pub fn resolve(&self, extent: Extent) -> impl Iterator<Item = (DeviceAddress, Extent)> {
        let parts = self.0.overlapping(extent.addresses()).filter_map(move |(run, &shift)| {
            let part = Extent::between(run.start, run.end).overlap(extent)?;
            Some((part.start, Extent { start: DeviceAddress::new(part.start.get().wrapping_add(shift)), ..part }))
        });
        parts.chain((!self.0.contains_key(&extent.start)).then_some((extent.start, extent)))
    }
}
