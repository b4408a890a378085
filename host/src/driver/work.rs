//! Launches and copies, as a driver is given them.

use std::ffi::c_void;

use super::handles::Function;
use super::simulated::{Locate, SimLaunch};
use crate::id::{DeviceAddress, DeviceId};

/// Where some memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The device that has it, or that pinned it.
    pub device: DeviceId,
    pub on_host: bool,
}

impl Place {
    #[inline]
    pub fn on(device: DeviceId) -> Self {
        Self { device, on_host: false }
    }
}

/// One end of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub place: Place,
    pub address: DeviceAddress,
}

/// A launch's extent along x, y and z. A number converts to one, and so does an array or a tuple of two or three.
///
/// ```
/// assert_eq!(tidegate::Dim3::from([8, 4]), tidegate::Dim3::from([8, 4, 1]));
/// assert_eq!(tidegate::Dim3::from((8, 4)), tidegate::Dim3::from((8, 4, 1)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3([u32; 3]);

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[u32; 2]> for Dim3 {
    fn from([x, y]: [u32; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from(extents: [u32; 3]) -> Self {
        Self(extents)
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self([x, y, z])
    }
}

/// The shape of a launch: its grid, its blocks and their shared memory.
///
/// ```
/// use tidegate::LaunchConfig;
///
/// let tiles = LaunchConfig::new([64, 64], [16, 16]).with_shared_memory(96 << 10);
/// assert_eq!(tiles.grid(), [64, 64, 1]);
/// assert_eq!(LaunchConfig::for_elements(1000).grid(), [4, 1, 1]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    grid: Dim3,
    block: Dim3,
    shared_memory: usize,
    cluster_blocks: u32,
    is_cooperative: bool,
}

impl LaunchConfig {
    /// `grid` blocks of `block` threads. Launching a grid with no blocks does nothing.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self { grid: grid.into(), block: block.into(), shared_memory: 0, cluster_blocks: 1, is_cooperative: false }
    }

    /// One thread for each of `len` elements, rounded up to whole blocks of 256.
    pub fn for_elements(len: usize) -> Self {
        Self::new(u32::try_from(len.div_ceil(256)).unwrap_or(u32::MAX), 256)
    }

    /// Gives each block `bytes` of dynamic shared memory, up to all that the device allows.
    #[must_use]
    pub fn with_shared_memory(self, bytes: usize) -> Self {
        Self { shared_memory: bytes, ..self }
    }

    /// Runs each 1, 2, 4 or 8 `blocks` along x together, as a *cluster*, on multiprocessors that are neighbours. What they all load then comes
    /// from the L2 cache sooner, and their rings can multicast. The grid must be whole clusters. Code that was built for a card
    /// before 9.0 runs as it would without.
    #[must_use]
    pub fn with_clusters(self, blocks: u32) -> Self {
        Self { cluster_blocks: blocks, ..self }
    }

    /// Makes every block resident at once, so that the kernel can call `thread::sync_grid`. A grid of more than
    /// [`Kernel::max_resident_blocks`](crate::Kernel::max_resident_blocks) is refused, at the launch or its capture.
    ///
    /// Such a launch never overlaps the kernel ahead of it. It cannot have clusters, since CUDA does not say how many of
    /// those are sure to be resident.
    #[must_use]
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// The blocks along x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.grid.0
    }

    /// A block's threads along x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.block.0
    }

    /// A block's dynamic shared memory in bytes.
    pub fn shared_memory(&self) -> usize {
        self.shared_memory
    }

    /// The blocks in a cluster.
    pub fn cluster_blocks(&self) -> u32 {
        self.cluster_blocks
    }

    /// Whether every block is to be resident at once.
    pub fn is_cooperative(&self) -> bool {
        self.is_cooperative
    }
}

/// What a stream or a graph's node can be given to do.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Launch(&'a Launch<'a>),
    Copy { from: Location, to: Location, bytes: usize },
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub function: &'a Function,
    pub config: LaunchConfig,
    /// Whether it may begin before the kernel ahead of it has ended. The function must be one that can.
    /// A cooperative launch never does.
    pub overlaps: bool,
    /// A pointer to the value of each parameter.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the simulator runs a `SimLaunch` instead"))]
    pub parameters: &'a [*const c_void],
    /// Describes the same launch to the simulator, if it can run there. It is a function so that CUDA pays nothing.
    pub simulated: &'a dyn Fn(Locate) -> Option<SimLaunch>,
}
