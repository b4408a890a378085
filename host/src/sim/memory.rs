//! The simulated device's virtual, plain, pinned and pooled memory.

use super::Simulated;
use super::machine::{Operation, Pool, State};
use super::space::{host_address, pinned_mapping};
use crate::driver::{
    DriverCall, Extent, GRANULE, HostCaching, HostMapping, MemoryCalls, RawEvent, RawPool, RawStream, host,
};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, HostAddress};
use crate::primitives::MutexGuard;
use crate::size::{GIB, KIB, MIB};

/// CUDA rounds a pool's cap up to a multiple of this.
const POOL_CHUNK: usize = 32 * MIB;

/// The largest pinned allocation. Its pages are backed lazily, so the host would not refuse more.
const HOST_MEMORY: usize = 256 * GIB;

/// What a device sets aside for each kind of object, beyond its stated size. Any more come out of its memory.
const SET_ASIDE: usize = 16 * MIB;

/// Something that costs a driver device memory, and about how much.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(usize)]
pub enum Object {
    Event = KIB,
    Graph = 64 * KIB,
    Stream = 256 * KIB,
    Module = 2 * MIB,
}

impl Simulated {
    fn room(&self, state: &State) -> usize {
        let objects = state.cards[self.index()].object_bytes.values().map(|bytes| bytes.saturating_sub(SET_ASIDE));
        self.info.total_bytes - state.space.used(self.index()) - objects.sum::<usize>()
    }

    pub(super) fn has_room(&self, state: &State, bytes: usize) -> bool {
        bytes <= self.room(state)
    }

    pub(super) fn charge(&self, state: &mut State, object: Object, kind: DriverCall) -> Result<()> {
        let spare = SET_ASIDE.saturating_sub(*self.bytes_of(state, object));
        if !self.has_room(state, (object as usize).saturating_sub(spare)) {
            return Err(self.refusal(kind, Error::OUT_OF_MEMORY, "out of memory"));
        }
        *self.bytes_of(state, object) += object as usize;
        Ok(())
    }

    pub(super) fn refund(&self, state: &mut State, object: Object) {
        *self.bytes_of(state, object) -= object as usize;
    }

    fn bytes_of<'a>(&self, state: &'a mut State, object: Object) -> &'a mut usize {
        state.cards[self.index()].object_bytes.entry(object).or_default()
    }

    pub(super) fn require(&self, valid: bool, kind: DriverCall) -> Result<()> {
        if valid { Ok(()) } else { Err(self.invalid(kind)) }
    }

    /// Begins a free, which as on CUDA first waits for all the work queued on the device. No program can
    /// know when that happens, so to the checker it orders nothing.
    fn enter_to_free(&self, kind: DriverCall, start: DeviceAddress) -> Result<MutexGuard<'_, State>> {
        let mut state = self.enter(kind)?;
        self.checker().free(None, state.space.allocation_at(start).ok_or_else(|| self.invalid(kind))?);
        let idle = self.machine.record_on_device(&mut state, self.index());
        state.cards[self.index()].frees += 1;
        while !state.run_until(&idle) {
            state = self.pause(state);
        }
        state.cards[self.index()].frees -= 1;
        self.check_fault(&state).map(|()| state)
    }
}

impl MemoryCalls for Simulated {
    fn free_memory(&self) -> Result<usize> {
        self.enter(DriverCall::Other).map(|state| self.room(&state))
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        Ok(self.enter(DriverCall::ReserveAddresses)?.space.reserve(bytes))
    }

    unsafe fn release_addresses(&self, range: Extent) -> Result<()> {
        self.require(self.enter(DriverCall::Other)?.space.release(range.start), DriverCall::Other)
    }

    unsafe fn map(&self, pages: Extent) -> Result<Option<()>> {
        let mut state = self.enter_many(DriverCall::MapPage, (pages.bytes / GRANULE) as u64)?;
        if !self.has_room(&state, pages.bytes) {
            return Ok(None);
        }
        self.require(state.space.map(pages, Some(self.index())), DriverCall::MapPage).map(Some)
    }

    unsafe fn unmap(&self, pages: Extent) -> Result<()> {
        let mut state = self.enter_many(DriverCall::UnmapPage, (pages.bytes / GRANULE) as u64)?;
        self.checker().unmap(pages)?;
        self.require(state.space.unmap(pages, Some(self.index())), DriverCall::UnmapPage)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        let mut state = self.enter(DriverCall::Allocate)?;
        self.has_room(&state, bytes).then(|| state.space.allocate(bytes, Some(self.index()))).transpose()
    }

    unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        self.require(self.enter_to_free(DriverCall::Free, address)?.space.free(address), DriverCall::Free)
    }

    fn share_of_host(&self) -> usize {
        let options = &self.machine.options;
        options.host_memory.unwrap_or_else(host::memory_bytes) / options.devices as usize
    }

    fn allocate_host(&self, bytes: usize, _: HostCaching) -> Result<Option<HostMapping>> {
        let mut state = self.enter(DriverCall::Pin)?;
        let device = (bytes <= HOST_MEMORY).then(|| state.space.allocate(bytes, None)).transpose()?;
        Ok(device.map(|device| HostMapping { host: host_address(device), device }))
    }

    unsafe fn free_host(&self, address: HostAddress) -> Result<()> {
        let start = pinned_mapping(address).device;
        self.require(self.enter_to_free(DriverCall::Unpin, start)?.space.free(start), DriverCall::Unpin)
    }

    unsafe fn register_host(&self, address: HostAddress, bytes: usize) -> Result<Option<HostMapping>> {
        let mapping = pinned_mapping(address);
        let mapped = self.enter(DriverCall::Pin)?.space.register(Extent { start: mapping.device, bytes }, None);
        self.require(mapped, DriverCall::Pin).map(|()| Some(mapping))
    }

    unsafe fn unregister_host(&self, address: HostAddress) -> Result<()> {
        let start = pinned_mapping(address).device;
        self.require(self.enter_to_free(DriverCall::Unpin, start)?.space.unregister(start), DriverCall::Unpin)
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
        let start = state.space.allocate(bytes, Some(self.index()))?;
        pool.allocations.insert(start, bytes);
        self.checker().allocate_in_order(id, Extent { start, bytes });
        Ok(Some(start))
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
