//! What the host says of a launch.

use std::fmt;
use std::ops::Range;

use super::position::Shape;
use super::report::{KernelThread, ThreadAction};

/// The most shared memory that a block can have in all, on the most generous card.
pub const MAX_SHARED_BYTES: usize = 227 << 10;

/// What memory holds before it is written. As any float it is a NaN, and as an index it is out of bounds.
pub const POISON: u8 = 0xff;

/// What to run, and how closely to look.
#[derive(Default)]
pub struct Launch<'a> {
    /// The kernel's name, for reports.
    pub kernel: &'a str,
    /// The blocks along x, y and z. There are under 2³² in all.
    pub grid: [u32; 3],
    /// A block's threads along x, y and z. There are 1 to 1,024 in all.
    pub block: [u32; 3],
    /// How many blocks along x make a cluster. 0 counts as 1.
    pub cluster_blocks: u32,
    /// Whether all of its blocks are resident at once, and share a barrier. They must fit.
    pub is_cooperative: bool,
    /// Each block's dynamic shared memory, up to [`MAX_SHARED_BYTES`].
    pub dynamic_shared_bytes: usize,
    /// The stack that the kernel asks for on a GPU, or zero.
    pub stack_bytes: usize,
    /// How many multiprocessors its blocks can be resident on.
    pub multiprocessors: u32,
    /// The compute capability whose form of tiles and pipelines it runs.
    pub capability: (u32, u32),
    /// Picks the order of the blocks and the threads.
    pub seed: u64,
    /// How many steps may pass with no progress.
    pub step_limit: u64,
    /// After how many of those the clock speeds up.
    pub unhurried_steps: u64,
    /// The memory that threads reach through this crate's types, or `None` to check no access.
    pub checked: Option<&'a [Argument]>,
    /// The addresses among those that nothing has written, in order. They hold [`POISON`].
    pub unwritten: &'a [Range<usize>],
    /// The byte that each block's shared memory starts with.
    pub shared_poison: u8,
    /// Whether the kernel may use an `#[address_space(shared)]` static.
    pub may_use_statics: bool,
    /// Gives the bytes that a shuffle reads from a lane outside its mask. Without it, they are poison.
    pub absent_lane: Option<&'a dyn Fn(ThreadAction) -> u8>,
    /// Called whenever a thread ends or yields, so that the host can tell which thread made a write that it finds.
    pub after_thread_ran: Option<&'a dyn Fn(KernelThread)>,
}

/// Memory that a kernel is given as cells or atomics: a buffer, or one page of a cache.
#[derive(Clone, Debug)]
pub struct Argument {
    /// The parameter's name.
    pub name: &'static str,
    /// Its addresses.
    pub addresses: Range<usize>,
    /// The address of element 0, which for a page is the cache's.
    pub base: usize,
    /// The size of an element.
    pub element_bytes: usize,
    /// Whether the launch may write it.
    pub is_writable: bool,
}

impl Launch<'_> {
    pub(super) fn shape(&self) -> Shape {
        Shape { grid: self.grid, block: self.block }
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("kernel", &self.kernel).finish_non_exhaustive()
    }
}
