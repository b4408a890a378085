//! The simulated device's virtual, plain, pinned and pooled memory.

use super::device::Simulated;
use crate::driver::{DriverCall, Extent, HostCaching, HostMapping, MemoryCalls, RawEvent, RawPool, RawStream, host};
use crate::error::Result;
use crate::id::{DeviceAddress, HostAddress};
use crate::sim::address_space::{AddressSpace, Mapping, host_address, pinned_mapping};
use crate::sim::executor::Operation;
use crate::sim::machine::Pool;
use crate::size::{GIB, MIB};

/// CUDA rounds a pool's cap up to a multiple of this.
const POOL_CHUNK: usize = 32 * MIB;

/// The largest pinned allocation. Its pages are backed lazily, so the host would not refuse more.
const HOST_MEMORY: usize = 256 * GIB;

impl Simulated {
    /// As on CUDA, a free first waits for all the work queued on the device. No program can know when that happens, so to the
    /// checker it orders nothing.
    fn free_when_idle(
        &self,
        kind: DriverCall,
        start: DeviceAddress,
        free: fn(&mut AddressSpace, DeviceAddress) -> Option<()>,
    ) -> Result<()> {
        let mut call = self.enter(kind)?;
        self.checker().free(None, call.space().allocation_at(start).ok_or_else(|| call.invalid())?);
        let idle = call.record_on_device();
        call.card().frees += 1;
        while !call.executor.run_until(&idle) {
            call = call.pause();
        }
        call.card().frees -= 1;
        call.check_fault()?;
        free(call.space(), start).ok_or_else(|| call.invalid())
    }
}

impl MemoryCalls for Simulated {
    fn free_memory(&self) -> Result<usize> {
        Ok(self.enter(DriverCall::Other)?.room())
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        Ok(self.enter(DriverCall::ReserveAddresses)?.space().reserve(bytes))
    }

    unsafe fn release_addresses(&self, range: Extent) -> Result<()> {
        self.call(DriverCall::Other, |call| call.space().release(range.start))
    }

    unsafe fn map(&self, page: Extent) -> Result<Option<()>> {
        let mut call = self.enter(DriverCall::MapPage)?;
        if page.bytes > call.room() {
            return Ok(None);
        }
        call.space().map(page, Mapping::on(self.index)).ok_or_else(|| call.invalid())?;
        call.space().pages.add(page);
        Ok(Some(()))
    }

    unsafe fn map_alias(&self, page: Extent, alias: DeviceAddress) -> Result<Option<()>> {
        self.call(DriverCall::MapPage, |call| {
            call.space()
                .map(Extent { start: alias, ..page }, Mapping { is_charged: false, ..Mapping::on(self.index) })?;
            call.space().pages.add_alias(page, alias).map(|()| self.checker().add_alias(page, alias)).map(Some)
        })
    }

    unsafe fn unmap(&self, range: Extent) -> Result<()> {
        self.machine.process.check()?;
        let pages = self.lock(DriverCall::UnmapPage).space().pages.unmappable(range);
        let mut call = self.enter_many(DriverCall::UnmapPage, pages.as_ref().map_or(1, Vec::len) as u64)?;
        let pages = pages.ok_or_else(|| call.invalid())?;
        pages.iter().filter(|(_, is_alias)| !is_alias).try_for_each(|&(page, _)| self.checker().unmap(page))?;
        for (page, _) in pages {
            call.space().unmap(page).ok_or_else(|| call.invalid())?;
            call.space().pages.remove(page.start);
        }
        self.checker().forget_aliases(range);
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        let mut call = self.enter(DriverCall::Allocate)?;
        (bytes <= call.room()).then(|| call.space().allocate(bytes, Mapping::on(self.index))).transpose()
    }

    unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        self.free_when_idle(DriverCall::Free, address, AddressSpace::free)
    }

    fn share_of_host(&self) -> usize {
        let options = &self.machine.options;
        options.host_memory.unwrap_or_else(host::memory_bytes) / options.devices as usize
    }

    fn allocate_host(&self, bytes: usize, _: HostCaching) -> Result<Option<HostMapping>> {
        let mut call = self.enter(DriverCall::Pin)?;
        let device = (bytes <= HOST_MEMORY).then(|| call.space().allocate(bytes, Mapping::PINNED)).transpose()?;
        Ok(device.map(|device| HostMapping { host: host_address(device), device }))
    }

    unsafe fn free_host(&self, address: HostAddress) -> Result<()> {
        self.free_when_idle(DriverCall::Unpin, pinned_mapping(address).device, AddressSpace::free)
    }

    unsafe fn register_host(&self, address: HostAddress, bytes: usize) -> Result<Option<HostMapping>> {
        let mapping = pinned_mapping(address);
        let extent = Extent { start: mapping.device, bytes };
        self.call(DriverCall::Pin, |call| call.space().register(extent, Mapping::PINNED))?;
        Ok(Some(mapping))
    }

    unsafe fn unregister_host(&self, address: HostAddress) -> Result<()> {
        self.free_when_idle(DriverCall::Unpin, pinned_mapping(address).device, AddressSpace::unregister)
    }

    fn create_pool(&self, cap: Option<usize>) -> Result<RawPool> {
        let mut call = self.enter(DriverCall::Other)?;
        let (pool, cap) = (RawPool(call.next_handle()), cap.and_then(|cap| cap.checked_next_multiple_of(POOL_CHUNK)));
        call.pools.insert(pool, Pool { cap, ..Pool::default() });
        Ok(pool)
    }

    unsafe fn destroy_pool(&self, pool: RawPool) -> Result<()> {
        let mut call = self.enter(DriverCall::Other)?;
        let card = call.card();
        if card.current_pool == pool {
            card.current_pool = card.default_pool;
        }
        call.pools.remove(&pool).map(drop).ok_or_else(|| call.invalid())
    }

    fn current_pool(&self) -> Result<RawPool> {
        Ok(self.enter(DriverCall::Other)?.card().current_pool)
    }

    unsafe fn set_current_pool(&self, pool: Option<RawPool>) -> Result<()> {
        let mut call = self.enter(DriverCall::Other)?;
        let pool = pool.unwrap_or(call.card().default_pool);
        call.pools.contains_key(&pool).then(|| call.card().current_pool = pool).ok_or_else(|| call.invalid())
    }

    unsafe fn acknowledge_frees(&self, _: RawEvent) -> Result<()> {
        self.enter(DriverCall::Other).map(drop)
    }

    /// A simulated pool keeps nothing.
    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()> {
        self.call(DriverCall::Other, |call| call.pools.get(&pool).map(drop))
    }

    unsafe fn allocate_from_pool(
        &self,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> Result<Option<DeviceAddress>> {
        let mut call = self.enter(DriverCall::PoolAllocate)?;
        let (id, room, state) = (call.stream(stream)?, call.room(), &mut *call);
        let Some(pool) = state.pools.get_mut(&pool) else { return Err(call.invalid()) };
        if bytes > room || pool.cap.is_some_and(|cap| pool.allocations.values().sum::<usize>() + bytes > cap) {
            return Ok(None);
        }
        let start = state.executor.space.allocate(bytes, Mapping::on(self.index))?;
        pool.allocations.insert(start, bytes);
        self.checker().allocate_in_order(id, Extent { start, bytes });
        Ok(Some(start))
    }

    unsafe fn free_to_pool(&self, address: DeviceAddress, stream: RawStream) -> Result<()> {
        let mut call = self.enter(DriverCall::PoolFree)?;
        let id = call.stream(stream)?;
        let bytes = call.pools.values_mut().find_map(|pool| pool.allocations.remove(&address));
        self.checker().free(Some(id), Extent { start: address, bytes: bytes.ok_or_else(|| call.invalid())? });
        call.enqueue(id, Operation::PoolFree(address));
        Ok(())
    }
}
