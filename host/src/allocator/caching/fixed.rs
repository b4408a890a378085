//! Serving a request that names its addresses, as PyTorch's does for memory that a captured graph will use.
//!
//! The cache may have changed its pages since those addresses were last in use. So it splits the pages in the way, and maps
//! those that have gone.

use super::arena::{OwnedArena, Taken};
use super::arenas::Caching;
use crate::allocator::observer::SizeClass;
use crate::allocator::placement::Heap;
use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::timeline::{Breadth, Points, Queue};

/// How a request for some addresses ended.
pub enum Fixed {
    Taken(Taken),
    /// They are not the cache's, or a piece has some of them, or work that the stream does not follow.
    Unavailable,
    /// Their pages do not fit.
    NoRoom,
}

impl Caching {
    /// Takes exactly `memory` for `queue`. It does not wait for the GPU.
    pub fn try_take_at(&self, queue: &Queue, memory: Extent) -> Result<Fixed> {
        let mut outcome = self.find_or_grow_at(queue, memory)?;
        if let Fixed::Unavailable = outcome {
            self.collect(Breadth::ALL, |_| true);
            outcome = self.find_or_grow_at(queue, memory)?;
        }
        let Fixed::Taken(taken) = outcome else { return Ok(outcome) };
        taken.unless_failing(memory.bytes, self.report_freed_stitches()).map(Fixed::Taken)
    }

    fn find_or_grow_at(&self, queue: &Queue, memory: Extent) -> Result<Fixed> {
        let usable = |pending: &Points| queue.follows_all(pending);
        let _remapping = self.remapping.lock();
        for arena in self.arenas() {
            let place = Extent { bytes: arena.size_for(memory.bytes), ..memory };
            if arena.state.lock().cache.heap().window_at(place, usable).is_some() {
                return self.take_place(arena, queue, memory.bytes, place, usable);
            } else if let Some(taken) = self.take_stitch_at(arena, queue, memory, usable)? {
                return Ok(Fixed::Taken(taken));
            }
        }
        Ok(Fixed::Unavailable)
    }

    /// Gives `place` pages that end where it does, and takes it for a request of `bytes`. The caller holds `remapping`.
    fn take_place(
        &self,
        arena: &OwnedArena,
        queue: &Queue,
        bytes: usize,
        place: Extent,
        usable: impl Fn(&Points) -> bool + Copy,
    ) -> Result<Fixed> {
        let has_edges = self.split_page(arena, place.start)? && self.split_page(arena, place.end())?;
        let window = arena.state.lock().cache.heap().window_at(place, usable);
        let Some(mut gaps) = window.filter(|_| has_edges).map(|window| window.gaps) else {
            return Ok(Fixed::Unavailable);
        };
        if arena.pages.lock().class == SizeClass::Small {
            // Such an arena takes every page to be one granule.
            gaps = gaps.into_iter().flat_map(granules_of).collect();
        }
        if !gaps.is_empty() && !self.fill_gaps(arena, bytes, &gaps, Some(place.granules_touched()))? {
            return Ok(Fixed::NoRoom);
        }
        // Another thread may have taken some of it meanwhile.
        let take = |heap: &mut Heap, _: &mut _| {
            heap.window_at(place, usable)
                .filter(|window| window.gaps.is_empty())
                .map(|window| heap.take_window(&window))
        };
        Ok(arena.take_by_choice(&mut arena.state.lock(), queue, bytes, take).map_or(Fixed::Unavailable, Fixed::Taken))
    }

    /// The reserved range that has `address`.
    pub fn range_of(&self, address: DeviceAddress) -> Option<Extent> {
        self.arenas().find_map(|arena| arena.pages.lock().range_of(address))
    }

    /// Takes over a range that was reserved elsewhere. As in its own, it never uses the last granule.
    ///
    /// # Safety
    /// `range` must be reserved for the cache alone, in two or more whole granules, with nothing mapped.
    pub unsafe fn adopt_range(&self, range: Extent) -> Result<()> {
        if !self.context.info().virtual_memory {
            return Err(Error::unavailable("a choice of addresses", "the device has no virtual memory management"));
        }
        let (arena, _remapping) = (self.arena_for(range.bytes), self.remapping.lock());
        arena.pages.lock().adopt(range);
        arena.state.lock().cache.heap().add_range_for_large_pages(Extent { bytes: range.bytes - GRANULE, ..range });
        Ok(())
    }
}

fn granules_of(gap: Extent) -> impl Iterator<Item = Extent> {
    let Extent { start, bytes } = gap.granules_touched();
    (0..bytes).step_by(GRANULE).map(move |offset| Extent { start: start.byte_add(offset), bytes: GRANULE })
}
