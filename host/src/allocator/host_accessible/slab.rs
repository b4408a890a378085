//! The two back ends of host-accessible memory, and the large pieces that each gets from the driver.

use std::fmt;
use std::sync::Arc;

use crate::allocator::Allocators;
use crate::allocator::ledger::Held;
use crate::driver::gdrcopy::{self, GdrCopy, GdrWindow};
use crate::driver::{Extent, GRANULE, HostCaching, HostMapping};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::timeline::{Context, Points};

pub const SMALLEST_SLAB: usize = GRANULE - gdrcopy::PAGE;

/// A way to give kernels and the CPU the same memory.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// for backend in tidegate::HostAccessibleBackend::ALL {
///     match backend.check(&device) {
///         Ok(()) => println!("{backend} works"),
///         Err(reason) => println!("{reason}"),
///     }
/// }
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HostAccessibleBackend {
    /// Device memory, mapped into the CPU by GDRCopy. Kernels reach it at full speed, and it counts
    /// towards the device's memory limit. It needs `libgdrapi.so.2` and its kernel module or dma-buf, and has been
    /// tested against a stand-in library only, never on hardware.
    GdrCopy,
    /// Pinned host memory, mapped into the device. It works everywhere, but kernels reach it over PCIe.
    MappedPinned,
}

impl HostAccessibleBackend {
    /// Every back end, in the order that they are tried.
    pub const ALL: &[Self] = &[Self::GdrCopy, Self::MappedPinned];
}

impl fmt::Display for HostAccessibleBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GdrCopy => "GDRCopy",
            Self::MappedPinned => "mapped pinned memory",
        })
    }
}

/// A back end that works.
pub enum Supplier {
    GdrCopy(Arc<GdrCopy>),
    MappedPinned,
}

pub struct Slab {
    pub mapping: HostMapping,
    pub bytes: usize,
    held: Held,
    device_memory: Option<DeviceMemory>,
}

struct DeviceMemory {
    allocation: DeviceAddress,
    window: Arc<GdrWindow>,
}

impl Supplier {
    pub fn open(backend: HostAccessibleBackend, allocators: &Allocators) -> Result<Self> {
        if backend == HostAccessibleBackend::MappedPinned {
            return Ok(Self::MappedPinned);
        }
        // The library can be there and still not serve this card, which only trying shows.
        let supplier = Self::GdrCopy(GdrCopy::open()?);
        let trial =
            supplier.slab(allocators, 1)?.ok_or_else(|| Error::unavailable(backend, "the device has no room"))?;
        trial.release(&allocators.context, Points::default());
        Ok(supplier)
    }

    pub fn backend(&self) -> HostAccessibleBackend {
        match self {
            Self::GdrCopy(_) => HostAccessibleBackend::GdrCopy,
            Self::MappedPinned => HostAccessibleBackend::MappedPinned,
        }
    }

    /// A slab of at least `bytes`, if there is room.
    pub fn slab(&self, allocators: &Allocators, bytes: usize) -> Result<Option<Slab>> {
        let context = &allocators.context;
        let Self::GdrCopy(gdr) = self else {
            let bytes = bytes.next_multiple_of(GRANULE);
            let pinned =
                allocators.pinned.hold(bytes, || context.driver().allocate_host(bytes, HostCaching::Ordinary))?;
            return Ok(pinned.map(|(mapping, held)| Slab { mapping, bytes, held, device_memory: None }));
        };
        // The driver does not promise a page boundary, so leave room to find one.
        let total = (bytes + gdrcopy::PAGE).next_multiple_of(GRANULE);
        let Some((allocation, held)) = allocators.hold(total, || context.driver().allocate(total))? else {
            return Ok(None);
        };
        let start = DeviceAddress::new(allocation.get().next_multiple_of(gdrcopy::PAGE as u64));
        let bytes = total - gdrcopy::PAGE;
        // SAFETY: the pages are in the allocation, which is freed only after the window has been dropped.
        match unsafe { gdr.map(Extent { start, bytes }) } {
            Ok(window) => {
                let mapping = window.mapping;
                Ok(Some(Slab {
                    mapping,
                    bytes,
                    held,
                    device_memory: Some(DeviceMemory { allocation, window: Arc::new(window) }),
                }))
            }
            Err(error) => {
                // SAFETY: nothing has seen the allocation.
                unsafe { crate::allocator::plain::free_after(context, allocation, held, Points::default()) };
                Err(error)
            }
        }
    }
}

impl Slab {
    pub fn extent(&self) -> Extent {
        Extent { start: self.mapping.device, bytes: self.bytes }
    }

    /// What the host must go through to reach it, if it is device memory.
    pub fn window(&self) -> Option<Arc<GdrWindow>> {
        self.device_memory.as_ref().map(|memory| memory.window.clone())
    }

    /// Frees the slab, which has no pieces, once `after` has finished.
    pub fn release(self, context: &Context, after: Points) {
        let Self { mapping, held, mut device_memory, .. } = self;
        let (driver, held) = (context.driver().clone(), held.leaving());
        let allocation = device_memory.as_ref().map(|memory| memory.allocation);
        context.janitor().block_after(after, move || {
            let _until_freed = &held;
            drop(device_memory.take());
            // SAFETY: the slab has no pieces, and the janitor has waited for their work.
            unsafe { allocation.map_or_else(|| driver.free_host(mapping.host), |allocation| driver.free(allocation)) }
        });
    }
}
