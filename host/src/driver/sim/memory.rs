//! The simulated device's virtual, plain, pinned and pooled memory.

use std::thread;
use std::time::Duration;

use super::Simulated;
use super::machine::{Operation, Pool, State};
use super::space::{host_address, pinned_mapping};
use crate::driver::{DriverCall, Extent, HostCaching, HostMapping, MemoryCalls, RawEvent, RawPool, RawStream};
use crate::error::Result;
use crate::id::{DeviceAddress, HostAddress};
use crate::primitives::MutexGuard;
use crate::size::{GIB, MIB};

/// CUDA rounds a pool's cap up to a multiple of this.
const POOL_CHUNK: usize = 32 * MIB;

/// The largest pinned allocation. Its pages are backed lazily, so the host would not refuse more.
const HOST_MEMORY: usize = 256 * GIB;

impl Simulated {
    fn has_room(&self, state: &State, bytes: usize) -> bool {
        bytes <= self.info.total_bytes - state.space.used(self.index())
    }

    fn require(&self, valid: bool, kind: DriverCall) -> Result<()> {
        if valid { Ok(()) } else { Err(self.invalid(kind)) }
    }

    /// Begins a free, which as on CUDA first waits for all the work queued on the device. No program can
    /// know when that happens, so to the checker it orders nothing.
    fn enter_to_free(&self, kind: DriverCall, start: DeviceAddress) -> Result<MutexGuard<'_, State>> {
        let mut state = self.enter(kind)?;
        self.checker().free(None, state.space.mapping_at(start).ok_or_else(|| self.invalid(kind))?);
        let idle = self.machine.record_on_device(&mut state, self.index());
        while !state.run_until(&idle) {
            drop(state);
            thread::sleep(Duration::from_micros(200));
            state = self.machine.state.lock();
        }
        self.check_fault(&state).map(|()| state)
    }
}

impl MemoryCalls for Simulated {
    fn free_memory(&self) -> Result<usize> {
        Ok(self.info.total_bytes - self.enter(DriverCall::Other)?.space.used(self.index()))
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        Ok(self.enter(DriverCall::ReserveAddresses)?.space.reserve(bytes))
    }

    unsafe fn release_addresses(&self, range: Extent) -> Result<()> {
        self.require(self.enter(DriverCall::Other)?.space.release(range.start), DriverCall::Other)
    }

    unsafe fn map(&self, page: Extent) -> Result<Option<()>> {
        let mut state = self.enter(DriverCall::MapPage)?;
        if !self.has_room(&state, page.bytes) {
            return Ok(None);
        }
        self.require(state.space.map(page, Some(self.index())), DriverCall::MapPage).map(Some)
    }

    unsafe fn unmap(&self, page: Extent) -> Result<()> {
        let mut state = self.enter(DriverCall::UnmapPage)?;
        self.checker().unmap(page)?;
        self.require(state.space.unmap(page.start), DriverCall::UnmapPage)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        let mut state = self.enter(DriverCall::Allocate)?;
        Ok(self.has_room(&state, bytes).then(|| state.space.allocate(bytes, Some(self.index()))).flatten())
    }

    unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        self.require(self.enter_to_free(DriverCall::Free, address)?.space.free(address), DriverCall::Free)
    }

    fn allocate_host(&self, bytes: usize, _: HostCaching) -> Result<Option<HostMapping>> {
        let mut state = self.enter(DriverCall::Pin)?;
        let device = (bytes <= HOST_MEMORY).then(|| state.space.allocate(bytes, None)).flatten();
        Ok(device.map(|device| HostMapping { host: host_address(device), device }))
    }

    unsafe fn free_host(&self, address: HostAddress) -> Result<()> {
        let start = pinned_mapping(address).device;
        self.require(self.enter_to_free(DriverCall::Unpin, start)?.space.free(start), DriverCall::Unpin)
    }

    unsafe fn register_host(&self, address: HostAddress, bytes: usize) -> Result<Option<HostMapping>> {
        let mapping = pinned_mapping(address);
        let mapped = self.enter(DriverCall::Pin)?.space.map(Extent { start: mapping.device, bytes }, None);
        self.require(mapped, DriverCall::Pin).map(|()| Some(mapping))
    }

    unsafe fn unregister_host(&self, address: HostAddress) -> Result<()> {
        let start = pinned_mapping(address).device;
        self.require(self.enter_to_free(DriverCall::Unpin, start)?.space.unmap(start), DriverCall::Unpin)
    }

    fn create_pool(&self, cap: Option<usize>) -> Result<RawPool> {
        let mut state = self.enter(DriverCall::Other)?;
        let pool = RawPool(state.next_handle());
        let cap = cap.and_then(|cap| cap.checked_next_multiple_of(POOL_CHUNK));
        state.pools.insert(pool, Pool { cap, ..Pool::default() });
        Ok(pool)
    }

    unsafe fn destroy_pool(&self, pool: RawPool) -> Result<()> {
        let mut state = self.enter(DriverCall::Other)?;
        let card = &mut state.cards[self.index()];
        if card.current_pool == pool {
            card.current_pool = card.default_pool;
        }
        self.require(state.pools.remove(&pool).is_some(), DriverCall::Other)
    }

    fn current_pool(&self) -> Result<RawPool> {
        Ok(self.enter(DriverCall::Other)?.cards[self.index()].current_pool)
    }

    unsafe fn set_current_pool(&self, pool: Option<RawPool>) -> Result<()> {
        let mut state = self.enter(DriverCall::Other)?;
        let pool = pool.unwrap_or(state.cards[self.index()].default_pool);
        self.require(state.pools.contains_key(&pool), DriverCall::Other)?;
        state.cards[self.index()].current_pool = pool;
        Ok(())
    }

    unsafe fn acknowledge_frees(&self, _: RawEvent) -> Result<()> {
        self.enter(DriverCall::Other).map(drop)
    }

    /// A simulated pool keeps nothing.
    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()> {
        self.require(self.enter(DriverCall::Other)?.pools.contains_key(&pool), DriverCall::Other)
    }

    unsafe fn allocate_from_pool(
        &self,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> Result<Option<DeviceAddress>> {
        let state = &mut *self.enter(DriverCall::PoolAllocate)?;
        let id = self.stream_id(state, stream, DriverCall::PoolAllocate)?;
        let has_room = self.has_room(state, bytes);
        let pool = state.pools.get_mut(&pool).ok_or_else(|| self.invalid(DriverCall::PoolAllocate))?;
        if !has_room || pool.cap.is_some_and(|cap| pool.allocations.values().sum::<usize>() + bytes > cap) {
            return Ok(None);
        }
        Ok(state.space.allocate(bytes, Some(self.index())).inspect(|&start| {
            pool.allocations.insert(start, bytes);
            self.checker().allocate_in_order(id, Extent { start, bytes });
        }))
    }

    unsafe fn free_to_pool(&self, address: DeviceAddress, stream: RawStream) -> Result<()> {
        let mut state = self.enter(DriverCall::PoolFree)?;
        let id = self.stream_id(&state, stream, DriverCall::PoolFree)?;
        let bytes = state.pools.values_mut().find_map(|pool| pool.allocations.remove(&address));
        let bytes = bytes.ok_or_else(|| self.invalid(DriverCall::PoolFree))?;
        self.checker().free(Some(id), Extent { start: address, bytes });
        self.machine.enqueue(&mut state, id, Operation::PoolFree(address));
        Ok(())
    }
}
