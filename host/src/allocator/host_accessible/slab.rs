//! The two back ends of host-accessible memory, and the large pieces that each gets from the driver.

use std::fmt;
use std::sync::Arc;

use crate::allocator::deferred_free::free_plain;
use crate::allocator::ledger::Held;
use crate::allocator::out_of_memory::MemorySpace;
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

/// A back end that works: GDRCopy if it has a connection to that, and otherwise mapped pinned memory.
pub struct Backend(Option<Arc<GdrCopy>>);

/// How the host reaches a slab, or a piece of one.
#[derive(Clone)]
pub struct HostView {
    pub mapping: HostMapping,
    /// What it must go through, if this is device memory.
    pub window: Option<Arc<GdrWindow>>,
}

pub struct Slab {
    pub view: HostView,
    pub bytes: usize,
    held: Held,
    /// The plain allocation that it lies in, if it is device memory.
    allocation: Option<DeviceAddress>,
}

impl Backend {
    pub fn open(name: HostAccessibleBackend, device: &impl MemorySpace) -> Result<Self> {
        if name == HostAccessibleBackend::MappedPinned {
            return Ok(Self(None));
        }
        // The library can be there and still not serve this card, which only trying shows.
        let backend = Self(Some(GdrCopy::open()?));
        let trial = backend.slab(device, 1)?.ok_or_else(|| Error::unavailable(name, "the device has no room"))?;
        trial.release(device.context(), Points::default());
        Ok(backend)
    }

    pub fn name(&self) -> HostAccessibleBackend {
        if self.0.is_some() { HostAccessibleBackend::GdrCopy } else { HostAccessibleBackend::MappedPinned }
    }

    /// A slab of at least `bytes`, if `space` has room.
    pub fn slab(&self, space: &impl MemorySpace, bytes: usize) -> Result<Option<Slab>> {
        let driver = space.context().driver();
        let Some(gdr) = &self.0 else {
            let bytes = bytes.next_multiple_of(GRANULE);
            let slab =
                |(mapping, held)| Slab { view: HostView { mapping, window: None }, bytes, held, allocation: None };
            return Ok(space.hold(bytes, || driver.allocate_host(bytes, HostCaching::Ordinary))?.map(slab));
        };
        // The driver does not promise a page boundary, so leave room to find one.
        let total = (bytes + gdrcopy::PAGE).next_multiple_of(GRANULE);
        let Some((allocation, held)) = space.hold(total, || driver.allocate(total))? else { return Ok(None) };
        let start = DeviceAddress::new(allocation.get().next_multiple_of(gdrcopy::PAGE as u64));
        let bytes = total - gdrcopy::PAGE;
        // SAFETY: the pages are in the allocation, which is freed only after the window has been dropped.
        match unsafe { gdr.map(Extent { start, bytes }) } {
            Ok(window) => {
                let view = HostView { mapping: window.mapping, window: Some(Arc::new(window)) };
                Ok(Some(Slab { view, bytes, held, allocation: Some(allocation) }))
            }
            Err(error) => {
                // SAFETY: nothing has seen the allocation.
                unsafe { free_plain(space.context(), allocation, held, Points::default()) };
                Err(error)
            }
        }
    }
}

impl Slab {
    pub fn extent(&self) -> Extent {
        Extent { start: self.view.mapping.device, bytes: self.bytes }
    }

    /// Frees the slab, which has no pieces, once `after` has finished.
    pub fn release(self, context: &Context, after: Points) {
        let Self { view: HostView { mapping, mut window }, held, allocation, .. } = self;
        held.free_after(context, after, move |driver| {
            drop(window.take());
            // SAFETY: the slab has no pieces, and the reclaimer has waited for their work.
            unsafe { allocation.map_or_else(|| driver.free_host(mapping.host), |allocation| driver.free(allocation)) }
        });
    }
}
