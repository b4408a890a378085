//! The addresses that a group has reserved, and which of them no piece has.

use crate::allocator::observer::SizeClass;
use crate::allocator::placement::FreeRuns;
use crate::driver::{Driver, Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::size::MIB;

/// A group's first range is this large, and each later one as large as all before it.
const FIRST_RANGE: usize = 256 * MIB;

#[derive(Default)]
pub struct Addresses {
    ranges: Vec<Extent>,
    /// By size class, so that a small piece does not split a large hole.
    free: [FreeRuns<()>; 2],
}

impl Addresses {
    /// The start of the best fit. That is at a granule's start or next to a piece, so it needs no more new pages than
    /// `bytes` rounds up to.
    pub fn take(&mut self, driver: &dyn Driver, bytes: usize) -> Result<Extent> {
        let class = SizeClass::of(bytes) as usize;
        let best = self.free[class].rising_from(bytes).next();
        let run = best.map_or_else(|| self.reserve(driver, bytes), |(run, ())| Ok(run))?;
        let taken = Extent { bytes, ..run };
        self.free[class].insert(run, ());
        self.free[class].remove(taken);
        Ok(taken)
    }

    pub fn give_back(&mut self, piece: Extent) {
        self.free[SizeClass::of(piece.bytes) as usize].insert(piece, ());
    }

    /// The reserved range that has `address`.
    pub fn range_of(&self, address: DeviceAddress) -> Option<Extent> {
        self.ranges.iter().copied().find(|range| range.addresses().contains(&address))
    }

    /// A new range, less its last granule. With that unused, no piece and no copy can span two ranges.
    fn reserve(&mut self, driver: &dyn Driver, needed: usize) -> Result<Extent> {
        let ample = self.ranges.iter().map(|range| range.bytes).sum::<usize>().max(FIRST_RANGE);
        for usable in [ample.max(needed), needed].map(|bytes| bytes.next_multiple_of(GRANULE)) {
            if let Some(start) = driver.reserve_addresses(usable + GRANULE)? {
                self.ranges.push(Extent { start, bytes: usable + GRANULE });
                return Ok(Extent { start, bytes: usable });
            }
        }
        Err(Error::no_addresses(needed))
    }

    /// Gives the driver back every range. It can be tried again if it fails.
    ///
    /// # Safety
    /// None of the addresses may be mapped.
    pub unsafe fn release(&mut self, driver: &dyn Driver) -> Result<()> {
        self.free = Default::default();
        while let Some(&range) = self.ranges.last() {
            // SAFETY: the range is ours, and the caller vouches that it has no pages.
            unsafe { driver.release_addresses(range) }?;
            self.ranges.pop();
        }
        Ok(())
    }
}
