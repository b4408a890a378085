//! Giving memory back. Any stream may still be using it, so that waits for the whole device, as it does in PyTorch.

#![forbid(unsafe_code)]

use tidegate::__private::{Insides, QueuedWork};
use tidegate::MemoryStats;

use super::allocator::Allocator;
use super::books::{Books, Waiting};
use super::pool::Memory;
use super::settings;
use super::types::PoolId;
use crate::failure::Result;

impl Allocator {
    /// Gives back the free memory of the pools that nothing uses and, unless one pool is named, that of the cache.
    pub fn empty_cache(&self, id: PoolId) -> Result<()> {
        let returned = self.release_pools(id)?;
        if id == PoolId::SHARED {
            self.books().collected_at = 0;
            self.release_cache(usize::MAX)
        } else {
            Ok(Insides(self.device).trim_up_to(returned).map(drop)?)
        }
    }

    /// Gives back `bytes` of the cache, or all that is free.
    pub fn release_cache(&self, bytes: usize) -> Result<()> {
        self.wait_for(&Insides(self.device).pending_work())?;
        Ok(Insides(self.device).trim_up_to(bytes).map(drop)?)
    }

    /// Brings a cache that has grown back under the threshold for collecting garbage, if there is one and a limit. What
    /// it then takes again is in use and no garbage, so it keeps that.
    pub fn collect_garbage(&self) -> Result<()> {
        let Some(threshold) = settings::collection_threshold() else { return Ok(()) };
        let MemoryStats { held_bytes, limit_bytes, .. } = self.device.memory_stats();
        let (most, mut books) =
            (limit_bytes.map_or(usize::MAX, |limit| (threshold * limit as f64) as usize), self.books());
        if held_bytes <= most.max(books.collected_at) {
            return Ok(());
        }
        books.collected_at = held_bytes;
        drop(books);
        self.release_cache(held_bytes - most)
    }

    /// Returns the bytes that have gone back to the cache.
    pub fn release_pools(&self, selection: PoolId) -> Result<usize> {
        let is_dead =
            |books: &Books, id| selection.selects(id) && books.pools.get(&id).is_some_and(|pool| pool.users == 0);
        let mut books = self.books();
        books.routes.notice_ends(self.device);
        let waiting = books.waiting.values().filter(|waiting| is_dead(&books, waiting.block.pool));
        let waiting: Vec<_> = waiting.map(|Waiting { work, .. }| work.clone()).collect();
        drop(books);
        waiting.iter().try_for_each(|work| work.wait())?;
        self.complete_all();

        self.shed(selection).iter().try_for_each(|work| self.wait_for(work))?;
        // A supplier's free may do anything, so they are not dropped under the lock.
        let left = self.books().take_left();
        Ok(left.iter().filter(|piece| matches!(piece, Memory::Cached(_))).map(|piece| piece.extent().bytes).sum())
    }

    /// Starts the free pieces of dead pools on their way, and returns the work of all that are leaving.
    fn shed(&self, selection: PoolId) -> Vec<QueuedWork> {
        let Books { pools, leaving, .. } = &mut *self.books();
        let dead = pools.iter_mut().filter(|(id, pool)| selection.selects(**id) && pool.users == 0);
        let pieces: Vec<_> = dead.flat_map(|(_, pool)| pool.shed()).collect();
        if !pieces.is_empty() {
            leaving.push((QueuedWork::of(&self.any_stream), pieces));
        }
        pools.retain(|_, pool| !pool.is_spent());
        leaving.iter().map(|(work, _)| work.clone()).collect()
    }

    fn wait_for(&self, work: &QueuedWork) -> Result<()> {
        self.books().stats.counters.device_waits += i64::from(!work.is_over());
        Ok(work.wait()?)
    }
}
