//! Giving memory back. Any stream may still be using it, so that waits for the whole device, as it does in PyTorch.

#![forbid(unsafe_code)]

use tidegate::__private::{Extent, QueuedWork, trim_up_to};
use tidegate::MemoryStats;

use super::allocator::Allocator;
use super::pool::Piece;
use super::settings;
use super::state::{PendingFree, State};
use super::types::PoolId;
use crate::failure::{Failure, Result};

impl Allocator {
    /// Gives back the free memory of the pools that nothing uses and, unless one pool is named, that of the cache.
    pub fn empty_cache(&self, id: PoolId) -> Result<()> {
        let returned = self.release_pools(id)?;
        if id == PoolId::SHARED {
            self.state().collected_at = 0;
            // Python never drops a group, so this is how an empty one's pinned memory goes.
            let groups = Vec::from_iter(self.state().groups.values().cloned());
            groups.iter().filter(|group| group.bytes() == 0).for_each(|group| _ = group.release_pinned());
            self.release_cache(usize::MAX)
        } else {
            Ok(trim_up_to(self.device, returned).map(drop)?)
        }
    }

    /// Gives back `bytes` of the cache, or all that is free.
    pub fn release_cache(&self, bytes: usize) -> Result<()> {
        self.wait_for(&QueuedWork::on_free_memory(self.device))?;
        Ok(trim_up_to(self.device, bytes).map(drop)?)
    }

    /// Calls `take` for the cache's `memory`, and if that is not to be had, again when no free memory has work.
    pub fn take_fixed<T>(&self, memory: Extent, take: impl Fn() -> tidegate::Result<Option<T>>) -> Result<T> {
        if let Some(taken) = take()? {
            return Ok(taken);
        }
        self.wait_for(&QueuedWork::on_free_memory(self.device))?;
        take()?.ok_or_else(|| Failure::not_free(memory, "the cache"))
    }

    /// Brings a cache that has grown back under the threshold for collecting garbage, if there is one and a limit. What
    /// it then takes again is in use and no garbage, so it keeps that.
    pub fn collect_garbage(&self) -> Result<()> {
        let Some(threshold) = settings::collection_threshold() else { return Ok(()) };
        let MemoryStats { held_bytes, limit_bytes, .. } = self.device.memory_stats();
        let (most, mut state) =
            (limit_bytes.map_or(usize::MAX, |limit| (threshold * limit as f64) as usize), self.state());
        if held_bytes <= most.max(state.collected_at) {
            return Ok(());
        }
        state.collected_at = held_bytes;
        drop(state);
        self.release_cache(held_bytes - most)
    }

    /// Gives back the free pieces of the pools that nothing uses, and returns the bytes that have gone to the cache.
    pub fn release_pools(&self, selection: PoolId) -> Result<usize> {
        let is_unused =
            |state: &State, id| selection.selects(id) && state.pools.get(&id).is_some_and(|pool| pool.users == 0);
        let mut state = self.state();
        state.routes.close_ended(self.device);
        let pending = state.pending.values().filter(|pending| is_unused(&state, pending.block.pool));
        let pending: Vec<_> = pending.map(|PendingFree { work, .. }| work.clone()).collect();
        drop(state);
        pending.iter().try_for_each(|work| work.wait())?;
        self.complete_all();

        self.begin_release(selection).iter().try_for_each(|work| self.wait_for(work))?;
        // A custom allocator's free may do anything, so they are not dropped under the lock.
        let released = self.state().take_released();
        Ok(released.iter().filter(|piece| matches!(piece, Piece::Cached(_))).map(|piece| piece.extent().bytes).sum())
    }

    /// Takes the free pieces out of the pools that nothing uses, and returns the work that all such pieces wait for.
    fn begin_release(&self, selection: PoolId) -> Vec<QueuedWork> {
        let State { pools, releasing, .. } = &mut *self.state();
        let unused = pools.iter_mut().filter(|(id, pool)| selection.selects(**id) && pool.users == 0);
        let pieces: Vec<_> = unused.flat_map(|(_, pool)| pool.take_free_pieces()).collect();
        if !pieces.is_empty() {
            releasing.push((QueuedWork::of(&self.whole_device), pieces));
        }
        pools.retain(|_, pool| !pool.is_empty_and_unused());
        releasing.iter().map(|(work, _)| work.clone()).collect()
    }

    fn wait_for(&self, work: &QueuedWork) -> Result<()> {
        self.state().stats.counters.device_waits += i64::from(!work.is_over());
        Ok(work.wait()?)
    }
}
