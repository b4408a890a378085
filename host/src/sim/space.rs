//! The simulated devices' addresses: which are mapped, and the host memory behind them.
//!
//! Device memory is anonymous host memory at the very same address, so a kernel can follow
//! the pointers that it finds there. The host backs a page only once it is touched. Pinned memory
//! has a device address that differs from its host address, as it may on a real machine.

use std::collections::{BTreeMap, HashMap};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use rangemap::{RangeMap, RangeSet};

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
    mapped: RangeSet<DeviceAddress>,
    /// The part of that which is freed by its first address.
    allocations: HashMap<DeviceAddress, Allocation>,
    /// The bytes mapped on each device.
    used: HashMap<usize, usize>,
    /// Which device has each part of device memory.
    owners: RangeMap<DeviceAddress, usize>,
    /// What each device has been let into, of other devices' memory.
    opened: HashMap<usize, RangeSet<DeviceAddress>>,
    /// What other processes may have mapped too, and what this one may do to it.
    shared: RangeMap<DeviceAddress, Access>,
}

struct Allocation {
    bytes: usize,
    /// The device whose memory it uses up; none if it is pinned.
    device: Option<usize>,
}

impl AddressSpace {
    pub fn used(&self, device: usize) -> usize {
        self.used.get(&device).copied().unwrap_or(0)
    }

    pub fn is_mapped(&self, range: Extent) -> bool {
        range.bytes == 0 || self.mapped.get(&range.start).is_some_and(|run| run.end >= range.end())
    }

    /// Why `device` cannot make an access to `range`, which is not empty, if it cannot. None is the driver itself.
    pub fn objection(&self, device: Option<usize>, range: Extent, access: Access) -> Option<&'static str> {
        let is_closed_to = |device| {
            self.owners.get(&range.start).is_some_and(|&owner| owner != device)
                && self.opened.get(&device).is_none_or(|opened| opened.gaps(&range.addresses()).next().is_some())
        };
        if !self.is_mapped(range) {
            Some("is not mapped")
        } else if self.shared.get(&range.start).is_some_and(|&allowed| allowed < access) {
            Some("is mapped read-only")
        } else {
            device.is_some_and(is_closed_to).then_some("is another device's, and has not been opened to this one")
        }
    }

    pub fn open(&mut self, device: usize, range: Extent) {
        self.opened.entry(device).or_default().insert(range.addresses());
    }

    /// Notes that `range`, which is mapped, is of `device` and of a file.
    pub fn share(&mut self, range: Extent, device: usize, access: Access) {
        self.owners.insert(range.addresses(), device);
        self.shared.insert(range.addresses(), access);
    }

    pub fn is_shared(&self, address: DeviceAddress) -> bool {
        self.shared.contains_key(&address)
    }

    /// The allocation that begins at `start`.
    pub fn allocation_at(&self, start: DeviceAddress) -> Option<Extent> {
        self.allocations.get(&start).map(|allocation| Extent { start, bytes: allocation.bytes })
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

    /// Returns whether `start` began a reservation.
    pub fn release(&mut self, start: DeviceAddress) -> bool {
        self.backing.remove(&start).is_some()
    }

    /// Returns false, and does nothing, if part of `range` is mapped already.
    pub fn map(&mut self, range: Extent, device: Option<usize>) -> bool {
        if self.mapped.overlaps(&range.addresses()) {
            return false;
        }
        self.mapped.insert(range.addresses());
        if let Some(device) = device {
            self.owners.insert(range.addresses(), device);
            *self.used.entry(device).or_default() += range.bytes;
        }
        true
    }

    /// Returns false, and does nothing, unless all of `range` is mapped.
    pub fn unmap(&mut self, range: Extent, device: Option<usize>) -> bool {
        if !self.is_mapped(range) {
            return false;
        }
        self.mapped.remove(range.addresses());
        self.owners.remove(range.addresses());
        self.shared.remove(range.addresses());
        self.opened.values_mut().for_each(|opened| opened.remove(range.addresses()));
        if let Some(device) = device {
            *self.used.entry(device).or_default() -= range.bytes;
            let (_, memory) = self.backing.range(..=range.start).next_back().expect("device memory is reserved");
            let offset = range.start.get() as usize - memory.as_ptr().addr();
            // SAFETY: kernels run under the machine's lock, which the caller holds, so nothing refers
            // to these pages; and the contents of unmapped memory are meant to be lost.
            _ = unsafe { memory.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, range.bytes) };
        }
        true
    }

    /// As `map`, for memory that `unregister` finds by its start.
    pub fn register(&mut self, range: Extent, device: Option<usize>) -> bool {
        self.map(range, device)
            && self.allocations.insert(range.start, Allocation { bytes: range.bytes, device }).is_none()
    }

    pub fn unregister(&mut self, start: DeviceAddress) -> bool {
        self.allocations.remove(&start).is_some_and(|it| self.unmap(Extent { start, bytes: it.bytes }, it.device))
    }

    /// Reserves and maps at once: on `device`, or pinned if there is none.
    pub fn allocate(&mut self, bytes: usize, device: Option<usize>) -> Result<DeviceAddress> {
        let reserved = self.reserve(bytes).ok_or_else(|| Error::no_addresses(bytes))?;
        let start = if device.is_some() { reserved } else { pinned_mapping(host_address(reserved)).device };
        self.register(Extent { start, bytes }, device);
        Ok(start)
    }

    /// Undoes `allocate`, and returns whether `start` came from it.
    pub fn free(&mut self, start: DeviceAddress) -> bool {
        self.unregister(start) && self.release(DeviceAddress::new(start.get() & !PINNED))
    }
}
