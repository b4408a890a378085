//! What a device is and has.

use crate::id::DeviceId;

/// The fixed facts about a device.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// println!("{} has {} bytes", device.info().name, device.info().total_bytes);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Which device this is.
    pub id: DeviceId,
    /// Its product name.
    pub name: String,
    /// The size of its memory.
    pub total_bytes: usize,
    /// Its CUDA compute capability, major then minor. The simulated device has none.
    pub compute_capability: Option<(u32, u32)>,
    /// The latest version of PTX that its driver compiles.
    pub(crate) newest_ptx: (u32, u32),
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// How many threads it can run at once.
    pub resident_threads: u32,
    /// Whether it can map pages into reserved addresses. Without that, the caching allocator takes
    /// plain segments and cannot move memory out of holes.
    pub virtual_memory: bool,
    /// Whether it has stream-ordered driver pools. Without them, pool requests are served plainly.
    pub driver_pools: bool,
    /// Whether the driver kills a kernel that runs for more than a few seconds, as it may on a card with a display.
    /// That is a fault.
    pub watchdog: bool,
    /// Whether it has [`Source::Shareable`](crate::Source::Shareable).
    pub shareable_memory: bool,
    /// Whether a network card can reach the caching allocator's memory, and shareable memory, with GPUDirect RDMA.
    pub rdma: bool,
    /// Tells the device from every other, in any process. Simulated devices of one ordinal have the same.
    pub uuid: u128,
}
