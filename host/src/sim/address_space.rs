//! The simulated devices' addresses: which are mapped, and the host memory behind them.
//!
//! Device memory is anonymous host memory at the very same address, so a kernel can follow
//! the pointers that it finds there. The host backs a page only once it is touched. Pinned memory
//! has a device address that differs from its host address, as it may on a real machine.

use std::collections::{BTreeMap, HashMap};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use rangemap::{RangeMap, RangeSet};

use super::pages::Pages;
use crate::driver::{Access, Extent, GRANULE, HostMapping};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, HostAddress};
use crate::size::KIB;

/// Set in the device address of pinned memory. No host address has it.
const PINNED: u64 = 1 << 60;

/// The host backs this much before and after any memory, for a kernel to stray into.
pub const MARGIN: usize = 64 * KIB;

pub fn is_pinned(address: DeviceAddress) -> bool {
    address.get() & PINNED != 0
}

/// Where a kernel, which runs on the host, finds what is at `address`.
pub fn host_address(address: DeviceAddress) -> HostAddress {
    HostAddress::of(std::ptr::with_exposed_provenance_mut::<u8>((address.get() & !PINNED) as usize))
}

pub fn pinned_mapping(host: HostAddress) -> HostMapping {
    HostMapping { host, device: DeviceAddress::new(host.as_ptr::<u8>().addr() as u64 | PINNED) }
}

#[derive(Default)]
pub struct AddressSpace {
    /// The host memory behind each reservation and allocation, by its first device address.
    backing: BTreeMap<DeviceAddress, MmapMut>,
    /// What work may touch.
    mapped: RangeMap<DeviceAddress, Mapping>,
    /// The size of each part of that which is freed by its first address.
    allocations: HashMap<DeviceAddress, usize>,
    pub pages: Pages,
    /// The bytes that are charged to each device.
    used: HashMap<usize, usize>,
    /// What each device has been let into, of other devices' memory.
    opened: HashMap<usize, RangeSet<DeviceAddress>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mapping {
    /// None if it is pinned.
    pub device: Option<usize>,
    /// Whether it uses up that device's memory.
    pub is_charged: bool,
    /// If other processes may have mapped it too, what this one may do to it.
    pub shared: Option<Access>,
}

impl Mapping {
    pub const PINNED: Self = Self { device: None, is_charged: false, shared: None };

    pub fn on(device: usize) -> Self {
        Self { device: Some(device), is_charged: true, shared: None }
    }
}

/// A method that changes something returns `None` if its range or address is not valid for that.
impl AddressSpace {
    pub fn used(&self, device: usize) -> usize {
        self.used.get(&device).copied().unwrap_or(0)
    }

    /// How `range` begins, if all of it is mapped.
    pub fn mapping(&self, range: Extent) -> Option<Mapping> {
        let (run, mapping) = self.mapped.get_key_value(&range.start)?;
        (run.end >= range.end() || self.mapped.gaps(&range.addresses()).next().is_none()).then_some(*mapping)
    }

    /// Fails, with the reason, if `device` cannot make an access to `range`, which is not empty. None is the driver itself.
    pub fn check_access(&self, device: Option<usize>, range: Extent, access: Access) -> Result<(), &'static str> {
        let mapping = self.mapping(range).ok_or("is not mapped")?;
        let is_open = |device| self.opened.get(&device).is_some_and(|it| it.gaps(&range.addresses()).next().is_none());
        if mapping.shared.is_some_and(|allowed| allowed < access) {
            Err("is mapped read-only")
        } else if device.zip(mapping.device).is_some_and(|(device, owner)| device != owner && !is_open(device)) {
            Err("is another device's, and has not been opened to this one")
        } else {
            Ok(())
        }
    }

    pub fn open(&mut self, device: usize, range: Extent) {
        self.opened.entry(device).or_default().insert(range.addresses());
    }

    /// The allocation that begins at `start`.
    pub fn allocation_at(&self, start: DeviceAddress) -> Option<Extent> {
        self.allocations.get(&start).map(|&bytes| Extent { start, bytes })
    }

    /// All that the host backs of the reservation that has `address`, which must be mapped on a device.
    pub fn backing_of(&self, address: DeviceAddress) -> Extent {
        let (_, memory) = self.backing.range(..=address).next_back().expect("device memory is reserved");
        Extent { start: DeviceAddress::new(memory.as_ptr().addr() as u64), bytes: memory.len() }
    }

    /// Addresses aligned to a granule, with nothing mapped.
    pub fn reserve(&mut self, bytes: usize) -> Option<DeviceAddress> {
        let mut memory =
            MmapOptions::new().len(bytes.checked_add(GRANULE + 2 * MARGIN)?).no_reserve_swap().map_anon().ok()?;
        // With huge pages, touching one byte would cost the host 2 MiB.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        let start = (memory.as_mut_ptr().expose_provenance() + MARGIN).next_multiple_of(GRANULE);
        let start = DeviceAddress::new(start as u64);
        self.backing.insert(start, memory);
        Some(start)
    }

    pub fn release(&mut self, start: DeviceAddress) -> Option<()> {
        self.backing.remove(&start).map(drop)
    }

    /// No part of `range` may be mapped already.
    pub fn map(&mut self, range: Extent, mapping: Mapping) -> Option<()> {
        if self.mapped.overlaps(&range.addresses()) {
            return None;
        }
        self.mapped.insert(range.addresses(), mapping);
        if let Mapping { device: Some(device), is_charged: true, .. } = mapping {
            *self.used.entry(device).or_default() += range.bytes;
        }
        Some(())
    }

    /// All of `range` must be mapped.
    pub fn unmap(&mut self, range: Extent) -> Option<()> {
        let mapping = self.mapping(range)?;
        self.mapped.remove(range.addresses());
        self.opened.values_mut().for_each(|opened| opened.remove(range.addresses()));
        if let Mapping { device: Some(device), is_charged: true, .. } = mapping {
            *self.used.entry(device).or_default() -= range.bytes;
        }
        if mapping.device.is_some() && mapping.shared.is_none() {
            self.discard(range);
        }
        Some(())
    }

    /// Must come before work that touches `range` runs.
    pub fn touch(&self, range: Extent) {
        self.pages.touch(range).for_each(|lost| self.discard(lost));
    }

    fn discard(&self, range: Extent) {
        let (_, memory) = self.backing.range(..=range.start).next_back().expect("device memory is reserved");
        let offset = range.start.get() as usize - memory.as_ptr().addr();
        // SAFETY: kernels run under the machine's lock, which the caller holds, so nothing refers to these pages; and their
        // contents are meant to be lost.
        _ = unsafe { memory.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, range.bytes) };
    }

    /// As `map`, for memory that `unregister` finds by its start.
    pub fn register(&mut self, range: Extent, mapping: Mapping) -> Option<()> {
        self.map(range, mapping).map(|()| _ = self.allocations.insert(range.start, range.bytes))
    }

    pub fn unregister(&mut self, start: DeviceAddress) -> Option<()> {
        self.allocations.remove(&start).and_then(|bytes| self.unmap(Extent { start, bytes }))
    }

    /// Reserves and registers at once.
    pub fn allocate(&mut self, bytes: usize, mapping: Mapping) -> Result<DeviceAddress> {
        let reserved = self.reserve(bytes).ok_or_else(|| Error::no_addresses(bytes))?;
        let start = if mapping.device.is_some() { reserved } else { pinned_mapping(host_address(reserved)).device };
        self.register(Extent { start, bytes }, mapping);
        Ok(start)
    }

    /// Undoes `allocate`.
    pub fn free(&mut self, start: DeviceAddress) -> Option<()> {
        self.unregister(start).and_then(|()| self.release(DeviceAddress::new(start.get() & !PINNED)))
    }
}
