//! Giving memory back.

#![forbid(unsafe_code)]

use tidegate::__private::{Insides, QueuedWork, Streams};

use super::allocator::Allocator;
use super::books::Books;
use super::pool::Memory;
use super::types::{PoolId, StreamName};
use crate::failure::Result;

impl Allocator {
    /// Gives back the free memory of the pools that nothing uses and, unless one pool is named, that of the cache. It waits
    /// only for the work that such memory is behind, and for the caller's `current` stream.
    pub fn empty_cache(&self, id: PoolId, current: StreamName) -> Result<()> {
        // PyTorch's own waits for the whole device here, so programs get away with not having recorded this stream.
        let mut books = self.books();
        let current = (current.device == books.device).then(|| self.lasting(&mut books, current)).flatten();
        drop(books);
        current.into_iter().collect::<Streams>().work().wait()?;

        let returned = self.release_pools(id)?;
        if id == PoolId::SHARED {
            self.release_cache()
        } else {
            Ok(Insides(self.device).trim_up_to(returned).map(drop)?)
        }
    }

    pub fn release_cache(&self) -> Result<()> {
        Insides(self.device).pending_work().wait()?;
        Ok(self.device.trim().map(drop)?)
    }

    /// Returns the bytes that have gone back to the cache.
    pub fn release_pools(&self, selection: PoolId) -> Result<usize> {
        let is_dead =
            |books: &Books, id| selection.selects(id) && books.pools.get(&id).is_some_and(|pool| pool.users == 0);
        let mut books = self.books();
        books.routes.notice_ends(self.device);
        let waiting = books.waiting.values().filter(|(block, _)| is_dead(&books, block.pool));
        let waiting: Vec<_> = waiting.map(|(_, work)| work.clone()).collect();
        drop(books);
        waiting.iter().try_for_each(|work| work.wait())?;
        self.complete_all();

        self.shed(selection).iter().try_for_each(|work| work.wait())?;
        // A supplier's free may do anything, so they are not dropped under the lock.
        let left = self.books().take_left();
        Ok(left
            .iter()
            .filter(|piece| matches!(piece.memory, Memory::Cached(_)))
            .map(|piece| piece.memory.extent().bytes)
            .sum())
    }

    /// Starts the free pieces of dead pools on their way, and returns the work of all that are leaving.
    fn shed(&self, selection: PoolId) -> Vec<QueuedWork> {
        let Books { pools, streams, leaving, stats, .. } = &mut *self.books();
        for (_, pool) in pools.iter_mut().filter(|(id, pool)| selection.selects(**id) && pool.users == 0) {
            let (pieces, mut users, mut is_whole_device) = (pool.shed(), Streams::default(), false);
            for piece in &pieces {
                let stream = streams.get(&piece.kind.stream).filter(|_| !pool.was_captured);
                users.insert(stream.copied().unwrap_or(&self.any_stream));
                is_whole_device |= stream.is_none();
            }
            stats.counters.device_waits += i64::from(is_whole_device);
            leaving.push((users.work(), pieces));
        }
        pools.retain(|_, pool| !pool.is_spent());
        leaving.iter().map(|(work, _)| work.clone()).collect()
    }
}
