//! What a simulation is made of.

use crate::size::GIB;

/// The settings of a [`Simulation`](crate::Simulation).
///
/// ```
/// use tidegate::{Simulation, SimulationOptions};
///
/// let simulation = Simulation::new(SimulationOptions::new().devices(2).memory(1 << 30).seed(7))?;
/// assert_eq!(simulation.devices()[1].info().total_bytes, 1 << 30);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SimulationOptions {
    pub(crate) devices: u32,
    pub(crate) memory: usize,
    pub(crate) host_memory: Option<usize>,
    pub(crate) multiprocessors: u32,
    pub(crate) seed: u64,
    pub(crate) virtual_memory: bool,
    pub(crate) peer_access: bool,
    pub(crate) race_checker: bool,
    pub(crate) kernel_checker: bool,
    pub(crate) strict: bool,
    pub(crate) step_limit: u64,
    /// Set only by `Simulation::explore`.
    pub(crate) is_explored: bool,
}

impl Default for SimulationOptions {
    fn default() -> Self {
        Self {
            devices: 1,
            memory: 192 * GIB,
            host_memory: None,
            multiprocessors: 1,
            seed: 0,
            virtual_memory: true,
            peer_access: true,
            race_checker: true,
            kernel_checker: true,
            strict: false,
            step_limit: 100_000_000,
            is_explored: false,
        }
    }
}

impl SimulationOptions {
    /// One device of 192 GiB, and seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many devices there are.
    pub fn devices(self, devices: u32) -> Self {
        Self { devices, ..self }
    }

    /// The size of each device's memory. The host backs only the pages that work touches. As on a GPU, many streams, events,
    /// graphs or modules take some of it.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// How much memory the host is taken to have, in place of what it has. That sets the
    /// [bound on staging](crate::PinnedStats::staging_bound_bytes).
    pub fn host_memory(self, bytes: usize) -> Self {
        Self { host_memory: Some(bytes), ..self }
    }

    /// How many multiprocessors each device has, which is one by default, and at least. Each holds up to 32 of a launch's blocks at
    /// once, with up to 2,048 threads and 228 KiB of dynamic shared memory in all. A block takes 1 KiB more of that than it asks
    /// for. More multiprocessors let a kernel's blocks wait for later ones, and take more of the host's memory.
    ///
    /// Each thread that waits has a stack, and Linux allows a process about 32,000. Simulations that run side by side wait for one
    /// another rather than have over 16,384. One launch that needs more than Linux allows fails until `vm.max_map_count` is raised.
    pub fn multiprocessors(self, multiprocessors: u32) -> Self {
        Self { multiprocessors: multiprocessors.max(1), ..self }
    }

    /// Picks the order in which different streams' work runs, and a launch's blocks and threads. To try many orders, and more
    /// extreme ones, use [`Simulation::explore`](crate::Simulation::explore).
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether the devices have virtual memory management, as they do by default.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory, ..self }
    }

    /// Whether the devices can reach each other's memory, as they can by default. If not, copies go through the host.
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access, ..self }
    }

    /// Whether races are reported as [`Error::Race`](crate::Error::Race), as they are by default.
    /// Without the checker, racing work runs, and may give wrong results as it would on a GPU.
    pub fn race_checker(self, race_checker: bool) -> Self {
        Self { race_checker, ..self }
    }

    /// Whether each access that a `#[kernel]` makes is checked, as it is by default: for races between its threads,
    /// reads of unwritten shared memory, and writes outside its arguments. Without that it runs several times faster,
    /// and still reports panics, barriers and masks.
    pub fn kernel_checker(self, kernel_checker: bool) -> Self {
        Self { kernel_checker, ..self }
    }

    /// Adds the checks that a working program can fail, which are off by default. It turns the race checker on.
    ///
    /// - A kernel or a download that uses device memory which nothing has written is reported. Copies on the device only carry
    ///   such memory along. Pinned memory, and what `borrow_raw` lends for writing, count as written.
    /// - So is a result that depends on what a shuffle read from a lane outside its mask.
    /// - A [simulated body](crate::Kernel::with_simulated_body) must stay within its arguments, and its kernel's
    ///   parameters, launch bounds and shared memory are taken from the PTX.
    ///
    /// To find reads that it cannot see, the device runs such a launch twice with different poison, or four times if it has read
    /// an absent lane. So a kernel may print, or count in a static, more than once.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// How many steps a block may take while no thread ends and no memory changes, before that is reported. A step is
    /// a use of a cell, an atomic, a barrier, a warp or a clock. The default is 100 million.
    pub fn step_limit(self, step_limit: u64) -> Self {
        Self { step_limit, ..self }
    }
}
