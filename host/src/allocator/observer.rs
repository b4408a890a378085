//! Telling another party which memory the caching allocator has.
//!
//! PyTorch's segments, its history and a peer GPU's access all follow from this one report.

use crate::driver::Extent;
use crate::error::Result;
use crate::size::MIB;

/// The largest piece that counts as small.
pub const SMALL: usize = MIB;

/// Small pieces are kept apart from large ones, where they cannot split large holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeClass {
    /// Up to 1 MiB.
    Small,
    /// The rest.
    Large,
}

impl SizeClass {
    /// The class of a piece of `bytes`.
    #[inline]
    pub fn of(bytes: usize) -> Self {
        if bytes > SMALL { Self::Large } else { Self::Small }
    }
}

/// It is called under the allocator's locks, so it must not allocate, trim or ask about work.
pub trait Observer: Send + Sync {
    /// The memory is mapped, and no buffer has it yet. If this fails, it goes back.
    fn gained(&self, memory: Extent, class: SizeClass) -> Result<()>;

    /// The memory is idle, and is about to go back.
    fn losing(&self, memory: Extent);

    /// Large pages that no buffer has are to be used at `to`, and no longer at `from`. They may still have work.
    fn moved(&self, from: Extent, to: Extent) -> Result<()>;
}
