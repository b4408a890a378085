//! The driver's handles, and the plain values that its memory and stream calls take.

use std::ops::Range;

use super::GRANULE;
use crate::id::{DeviceAddress, HostAddress};

/// The driver's own number for a stream, which it never reuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamSerial(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPool(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawModule(pub(crate) usize);

/// One allocation that processes can share, and where this one has mapped it.
#[derive(Clone, Copy, Debug)]
pub struct RawShareable {
    pub(crate) handle: u64,
    pub extent: Extent,
}

/// The driver's number for one capture of a graph, which it never reuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(pub(crate) u64);

/// A graph's nodes and edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawNode(pub(crate) usize);

/// A graph in the form that can be launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawExecutable(pub(crate) usize);

/// A kernel's code for any launch, and its code for one along x alone, which may be the same.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the simulator runs Rust instead"))]
pub(crate) struct RawFunctions {
    pub any: usize,
    pub along_x: usize,
}

/// A loaded kernel. It lives as long as its module.
#[derive(Clone, Debug)]
pub struct Function {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the simulator runs Rust instead"))]
    pub(crate) raw: RawFunctions,
    pub name: String,
    /// The size of each parameter, where the driver can tell.
    pub parameter_sizes: Option<Vec<usize>>,
    pub max_block_threads: u32,
    pub max_shared_memory: usize,
    /// Whether the card, the driver and the code allow a launch to begin before the kernel ahead of it has ended.
    pub can_overlap: bool,
    /// Whether it was built for a card that has them.
    pub has_clusters: bool,
}

impl Function {
    /// One that has no code for a GPU.
    pub fn simulated(name: &str) -> Self {
        Self {
            raw: RawFunctions::default(),
            name: name.into(),
            parameter_sizes: None,
            max_block_threads: 1,
            max_shared_memory: 0,
            can_overlap: false,
            has_clusters: false,
        }
    }
}

/// Which stream's blocks the GPU starts first when several have work ready.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let urgent = device.stream_with_priority(tidegate::Priority::Highest)?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// CUDA's default, which is also its lowest.
    #[default]
    Normal,
    /// Midway between the other two.
    High,
    /// The highest that the device has.
    Highest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Only orders work, which is cheaper.
    Plain,
    Timed,
}

/// How the CPU caches pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostCaching {
    Ordinary,
    WriteCombined,
}

/// The two addresses of memory that both the CPU and kernels can reach.
#[derive(Clone, Copy, Debug)]
pub struct HostMapping {
    pub host: HostAddress,
    pub device: DeviceAddress,
}

impl HostMapping {
    /// Where the CPU sees `address`, which must lie within the mapping.
    pub fn host_of(self, address: DeviceAddress) -> HostAddress {
        self.host.byte_add(address.bytes_from(self.device))
    }
}

/// Whether work only reads some memory, or may also write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

fn granule_below(address: DeviceAddress) -> DeviceAddress {
    DeviceAddress::new(address.get() / GRANULE as u64 * GRANULE as u64)
}

/// A run of device addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first address.
    pub start: DeviceAddress,
    /// How many there are.
    pub bytes: usize,
}

impl Extent {
    /// From `start`, up to `end`.
    pub fn between(start: DeviceAddress, end: DeviceAddress) -> Self {
        Self { start, bytes: end.bytes_from(start) }
    }

    /// The address after its last.
    pub fn end(self) -> DeviceAddress {
        self.start.byte_add(self.bytes)
    }

    /// The same, as a range.
    pub fn addresses(self) -> Range<DeviceAddress> {
        self.start..self.end()
    }

    /// With `bytes` more at each end.
    pub fn widened(self, bytes: usize) -> Self {
        Self::between(DeviceAddress::new(self.start.get().saturating_sub(bytes as u64)), self.end().byte_add(bytes))
    }

    /// Widened to whole multiples of `unit`.
    #[inline]
    pub fn aligned_out(self, unit: usize) -> Self {
        let (start, end, unit) = (self.start.get(), self.end().get(), unit as u64);
        Self::between(DeviceAddress::new(start / unit * unit), DeviceAddress::new(end.next_multiple_of(unit)))
    }

    /// The granules that it touches.
    pub fn granules_touched(self) -> Self {
        self.aligned_out(GRANULE)
    }

    /// The granules that lie wholly within it, if any do.
    pub fn granules_within(self) -> Option<Self> {
        let (start, end) = (granule_below(self.start.byte_add(GRANULE - 1)), granule_below(self.end()));
        (start < end).then(|| Self::between(start, end))
    }

    /// Its highest `bytes`, or all of it.
    pub fn top(self, bytes: usize) -> Self {
        Self::between(self.start.byte_add(self.bytes.saturating_sub(bytes)), self.end())
    }

    /// What is left below `other`, and what is left above it.
    pub fn outside(self, other: Self) -> [Option<Self>; 2] {
        let (below, above) = (self.start..self.end().min(other.start), self.start.max(other.end())..self.end());
        [below, above].map(|part| (!part.is_empty()).then(|| Self::between(part.start, part.end)))
    }

    /// The addresses that both have, if there are any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end().min(other.end()));
        (start < end).then(|| Self::between(start, end))
    }
}
