//! How much the cache may hold, and how large its new pages are.

use std::iter::successors;

use crate::driver::{Extent, GRANULE};
use crate::size::MIB;

/// While the cache is within this fraction of the peak of live bytes, and these bytes more, it grows for a request that no
/// hole has room for. That is about what best fit loses, and costs less than stitching.
const FREE_TO_GROW: (usize, usize) = (24, 8 * MIB);

/// Beyond this, one arena's growth comes out of another's idle pages. The gap between the two keeps them from taking turns.
const MOST_SPARE: (usize, usize) = (11, 16 * MIB);

/// New pages are halved until they are this fraction of what is held.
const PAGES_PER_CACHE: usize = 512;

/// A request that the cache would have to grow for.
#[derive(Clone, Copy)]
pub struct Miss {
    /// What would be held then.
    pub held: usize,
    /// The most bytes that have been live, counting the request's.
    pub peak_live: usize,
}

impl Miss {
    pub fn is_free_to_grow(self) -> bool {
        self.beyond(FREE_TO_GROW) == 0
    }

    /// By how much the cache would be too large for its peak.
    pub fn excess(self) -> usize {
        self.beyond(MOST_SPARE)
    }

    fn beyond(self, (share, bytes): (usize, usize)) -> usize {
        self.held.saturating_sub(self.peak_live.saturating_add(self.peak_live / share + bytes))
    }
}

/// The pages for `gap`, which is part of a new piece, in a cache that holds `held`.
///
/// A granule that the piece would share is a page by itself. The rest are a half, a quarter, an eighth and so on. They are few,
/// yet most smaller sizes are a sum of them, so they can serve later requests without being split.
pub fn pages_for(gap: Extent, held: usize) -> impl Iterator<Item = Extent> {
    let (whole, inner) = (gap.granules_touched(), gap.granules_within());
    let page_at = move |start| {
        let left = inner.filter(|inner| inner.addresses().contains(&start)).map(|inner| inner.end().bytes_from(start));
        let halved =
            |left: usize| if left > held / PAGES_PER_CACHE { (left / 2).next_multiple_of(GRANULE) } else { left };
        (start < whole.end()).then(|| Extent { start, bytes: left.map_or(GRANULE, halved) })
    };
    successors(page_at(whole.start), move |page| page_at(page.end()))
}

/// Whether a piece of `bytes` wastes little in a stitch, which is a whole number of granules.
pub fn fills_its_granules(bytes: usize) -> bool {
    bytes.next_multiple_of(GRANULE) - bytes <= bytes / 16
}
