//! The sizes and kinds of pinned piece.

use crate::driver::HostCaching;
use crate::size::KIB;

pub const PAGE: usize = 4 * KIB;

/// However low the bound on staging, a chunk may be this large.
pub const SMALL_CHUNK: usize = 256 * KIB;

/// Pieces of one class can stand in for one another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub bytes: usize,
    pub caching: HostCaching,
    /// No cap or limit counts a reserve.
    pub reserve: Option<Reserve>,
}

/// The little pinned memory that lies outside the limit, so that a copy never fails for want of room. Each piece is
/// pinned when it is first needed, and together they come to 4 MiB.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reserve {
    /// For the first chunk on any stream, if it is this small.
    Page,
    /// For the first chunk on any stream.
    Chunk,
    /// For a thread's copy on the pool's stream.
    Blocking,
    /// For a future's.
    Awaited,
}

impl Reserve {
    pub const ALL: [Self; 4] = [Self::Page, Self::Chunk, Self::Blocking, Self::Awaited];

    pub fn bytes(self) -> usize {
        if self == Self::Page { PAGE } else { SMALL_CHUNK }
    }

    /// There are at least two, because one that has been released may be stuck in the driver's call to unpin it.
    pub fn count(self) -> usize {
        match self {
            Self::Page => 256,
            Self::Chunk => 8,
            Self::Blocking | Self::Awaited => 2,
        }
    }
}

/// Eight classes to each power of two, none finer than a page, and none past the cap.
pub fn rounded(bytes: usize, cap: usize) -> usize {
    let whole_pages = bytes.next_multiple_of(PAGE);
    let step = PAGE.max((1 << bytes.ilog2()) / 8);
    bytes.next_multiple_of(step).min(cap / PAGE * PAGE).max(whole_pages)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    #[test]
    fn a_class_wastes_at_most_a_page_or_an_eighth() {
        for bytes in (1..200 * MIB).step_by(4093) {
            let class = rounded(bytes, 128 * MIB);
            let allowed = if bytes > 128 * MIB { PAGE } else { PAGE.max(bytes / 8) };
            assert!((bytes..=bytes + allowed).contains(&class), "{bytes} became {class}");
        }
    }
}
