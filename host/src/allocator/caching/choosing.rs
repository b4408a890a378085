//! Serving a request whose place was chosen before, as in `choices`, when the fast path cannot.

use super::arena::{OwnedArena, Taken};
use super::arenas::Caching;
use crate::allocator::placement::FreeList;
use crate::driver::{Extent, GRANULE};
use crate::error::Result;
use crate::timeline::{Breadth, Point, Queue};

impl Caching {
    /// A piece or a chosen stitch that is known to serve `queue` at once.
    pub(super) fn take_known(&self, arena: &OwnedArena, queue: &Queue, bytes: usize) -> Result<Option<Taken>> {
        let taken = arena.take(arena.state.lock(), queue, bytes);
        if taken.is_some() { Ok(taken) } else { self.take_chosen_stitch(arena, queue, bytes) }
    }

    /// For a request that `take_known` could not serve. If it finds nothing, no choice is left in the way of a search.
    ///
    /// A contested place is best exchanged for new pages. Any free place may be the other stream's choice for later, and two
    /// streams that share a place must ask the driver about each other every time round.
    pub(super) fn choose_anew(&self, arena: &OwnedArena, queue: &Queue, bytes: usize) -> Result<Option<Taken>> {
        let (size, free_list) = (arena.size_for(bytes), FreeList::of_stream(queue.timeline()));
        let state = arena.state.lock();
        let is_contested = state.cache.is_contested(size, free_list);
        if !is_contested && state.cache.chosen_stitch(size, free_list).is_none() {
            return Ok(None);
        }
        drop(state);

        if is_contested {
            if let Some(taken) = self.take_new_pages(arena, queue, bytes)? {
                return Ok(Some(taken));
            }
            let blocks = self.context.driver().blocks_to_record_on_device();
            let matters = |point: Point| !(queue.follows(point) || blocks && point.is_whole_device());
            arena.collect(Breadth::to_save(bytes), matters);
            if let Some(taken) = self.take_known(arena, queue, bytes)? {
                return Ok(Some(taken));
            }
        }
        let mut state = arena.state.lock();
        state.cache.forget_choice(size, free_list);
        Ok(is_contested.then(|| arena.take(state, queue, bytes)).flatten())
    }

    /// Maps pages for the request alone, if the cache can spare them.
    fn take_new_pages(&self, arena: &OwnedArena, queue: &Queue, bytes: usize) -> Result<Option<Taken>> {
        let (_remapping, growth) = (self.remapping.lock(), bytes.next_multiple_of(GRANULE));
        let Some(vacancy) = arena.state.lock().cache.heap().find_vacancy(growth) else { return Ok(None) };
        let place = Extent { bytes: arena.size_for(bytes), ..vacancy };
        let can_spare = self.miss(bytes, growth).excess() == 0 && self.has_room(growth)?;
        let is_mapped = can_spare && self.fill_gaps(arena, bytes, &[place], None)?;
        self.take_hole(arena, queue, bytes, is_mapped.then_some(place), |pending| queue.follows_all(pending))
    }
}
