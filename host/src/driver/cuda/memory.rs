//! CUDA's virtual, plain, pinned and pooled memory.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering;

use cust::sys::{
    CUdevice, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation,
    CUmemLocationType, CUmemPoolProps,
};

use super::device::Cuda;
use super::ffi::{self, Status};
use super::platform;
use super::scope::{Scope, call};
use crate::driver::{
    Access, DriverCall, Extent, GRANULE, HostCaching, HostMapping, MemoryCalls, RawEvent, RawPool, RawStream, host,
};
use crate::error::Result;
use crate::id::{DeviceAddress, HostAddress};

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// `access`, for `device`.
pub(super) fn permit(device: CUdevice, access: Access) -> CUmemAccessDesc {
    let flags = match access {
        Access::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        Access::Write => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    CUmemAccessDesc { location: location(device), flags }
}

pub(super) fn page_kind(device: CUdevice, is_for_rdma: bool, can_be_exported: bool) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: match can_be_exported {
            true => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            false => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        },
        location: location(device),
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            gpuDirectRDMACapable: is_for_rdma.into(),
            ..Default::default()
        },
    }
}

/// Whether the device's smallest page divides the granule that the allocator works in.
pub fn maps_in_granules(device: CUdevice) -> bool {
    let mut smallest = 0;
    // SAFETY: the pointers are to locals.
    _ = unsafe { ffi::cuMemGetAllocationGranularity(&mut smallest, &page_kind(device, false, false), 0) };
    GRANULE.is_multiple_of(smallest)
}

/// What the driver says to a request for memory of this kind. Whatever it gives goes straight back.
fn try_to_create(bytes: usize, kind: &CUmemAllocationProp) -> Status {
    let mut handle = 0;
    // SAFETY: the pointers are to locals, and the handle is released only if it was made.
    unsafe {
        let status = ffi::cuMemCreate(&mut handle, bytes, kind, 0);
        if status == Status::SUCCESS { ffi::cuMemRelease(handle) } else { status }
    }
}

impl Cuda {
    /// Under WSL2 a card says that it has RDMA, and then refuses each page that asks for it.
    pub(super) fn refuses_rdma(&self) -> Result<bool> {
        let _scope = self.enter(DriverCall::Other)?;
        let create = |is_for_rdma| try_to_create(GRANULE, &page_kind(self.device, is_for_rdma, false));
        Ok(match create(true) {
            Status::SUCCESS => false,
            Status::OUT_OF_MEMORY => create(false) == Status::SUCCESS,
            _ => true,
        })
    }

    /// Maps `handle` at `page`, and releases it. A mapping keeps its page alive, so unmapping is all that freeing it will take.
    ///
    /// # Safety
    /// The handle must be the caller's, and the addresses reserved and not mapped.
    pub(super) unsafe fn map_handle(
        &self,
        scope: &Scope,
        handle: CUmemGenericAllocationHandle,
        page: Extent,
    ) -> Result<()> {
        let (start, access) = (page.start.get(), permit(self.device, Access::Write));
        // SAFETY: the contract is the same, and nothing uses the addresses before this returns.
        unsafe {
            let mapped = call!(scope, cuMemMap(start, page.bytes, 0, handle, 0));
            _ = ffi::cuMemRelease(handle);
            mapped?;
            call!(scope, cuMemSetAccess(start, page.bytes, &access, 1))
                .inspect_err(|_| _ = ffi::cuMemUnmap(start, page.bytes))?;
        }
        self.platform.mappings.lock().note_mapped(page, Access::Write);
        Ok(())
    }
}

/// None in place of the error for a device that has no memory left.
pub(super) fn unless_full<T>(outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.is_driver_out_of_memory() { Ok(None) } else { Err(error) })
}

/// A handle of the page that is mapped at `address`, for the caller to release.
pub(super) fn retain_page(scope: &Scope, address: DeviceAddress) -> Result<CUmemGenericAllocationHandle> {
    let (mut handle, address) = (0, ptr::without_provenance_mut(address.get() as usize));
    // SAFETY: the pointer is to a local, and the driver checks the address.
    unsafe { call!(scope, cuMemRetainAllocationHandle(&mut handle, address)) }.map(|()| handle)
}

/// Finds where kernels see pinned memory.
unsafe fn mapping_of(scope: &Scope, host: *mut c_void) -> Result<Option<HostMapping>> {
    let mut address = 0;
    // SAFETY: the caller gives pinned memory.
    unsafe { call!(scope, cuMemHostGetDevicePointer_v2(&mut address, host, 0)) }?;
    Ok(Some(HostMapping { host: HostAddress::of(host), device: DeviceAddress::new(address) }))
}

impl MemoryCalls for Cuda {
    fn free_memory(&self) -> Result<usize> {
        let (scope, mut free, mut total) = (self.enter(DriverCall::Other)?, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(scope, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    fn would_refuse(&self, bytes: usize) -> Result<bool> {
        let _scope = self.enter(DriverCall::Other)?;
        Ok(try_to_create(bytes, &page_kind(self.device, false, false)) == Status::OUT_OF_MEMORY)
    }

    fn owns_memory(&self, address: DeviceAddress) -> Result<bool> {
        let (scope, mut context) = (self.enter(DriverCall::Other)?, self.context.0);
        // SAFETY: the pointer is to a local of the attribute's size.
        unsafe { call!(scope, cuPointerGetAttribute((&raw mut context).cast(), ffi::POINTER_CONTEXT, address.get())) }?;
        Ok(self.context.0 == context)
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        let (scope, mut address) = (self.enter(DriverCall::ReserveAddresses)?, 0);
        // SAFETY: the pointer is to a local.
        let reserved =
            unsafe { call!(scope, cuMemAddressReserve(&mut address, bytes, GRANULE, 0, 0) unless OUT_OF_MEMORY) }?;
        Ok(reserved.map(|()| DeviceAddress::new(address)))
    }

    unsafe fn release_addresses(&self, range: Extent) -> Result<()> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the caller gives a reserved range with nothing mapped.
        unsafe { call!(scope, cuMemAddressFree(range.start.get(), range.bytes)) }
    }

    unsafe fn map(&self, page: Extent) -> Result<Option<()>> {
        let (scope, mut handle) = (self.enter(DriverCall::MapPage)?, 0);
        let kind = page_kind(self.device, self.info.rdma, self.shares_pages.load(Ordering::SeqCst));
        // SAFETY: the pointers are to locals, the handle is new, and the caller vouches for the addresses.
        unsafe {
            let created = call!(scope, cuMemCreate(&mut handle, page.bytes, &kind, 0) unless OUT_OF_MEMORY)?;
            created.map_or(Ok(None), |()| unless_full(self.map_handle(&scope, handle, page)))
        }
    }

    unsafe fn map_alias(&self, page: Extent, alias: DeviceAddress) -> Result<Option<()>> {
        let scope = self.enter(DriverCall::MapPage)?;
        // SAFETY: the caller vouches for the addresses.
        unless_full(unsafe {
            self.map_handle(&scope, retain_page(&scope, page.start)?, Extent { start: alias, ..page })
        })
    }

    unsafe fn unmap(&self, pages: Extent) -> Result<()> {
        self.platform.process.check()?;
        let count = self.platform.mappings.lock().touched_by(pages).count();
        let scope = self.enter_many(DriverCall::UnmapPage, count as u64)?;
        // SAFETY: the caller gives mapped pages that no work uses.
        unsafe { call!(scope, cuMemUnmap(pages.start.get(), pages.bytes)) }?;
        self.platform.mappings.lock().forget(pages);
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<DeviceAddress>> {
        let (scope, mut address) = (self.enter(DriverCall::Allocate)?, 0);
        // SAFETY: the pointer is to a local.
        let allocated = unsafe { call!(scope, cuMemAlloc_v2(&mut address, bytes) unless OUT_OF_MEMORY) }?;
        Ok(allocated.map(|()| DeviceAddress::new(address)))
    }

    unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        let scope = self.enter(DriverCall::Free)?;
        // SAFETY: the caller gives an allocation that no work uses.
        unsafe { call!(scope, cuMemFree_v2(address.get())) }
    }

    fn share_of_host(&self) -> usize {
        host::memory_bytes() / platform::count().unwrap_or(1) as usize
    }

    fn allocate_host(&self, bytes: usize, caching: HostCaching) -> Result<Option<HostMapping>> {
        let (scope, mut host) = (self.enter(DriverCall::Pin)?, ptr::null_mut());
        let combined = if caching == HostCaching::WriteCombined { ffi::HOST_WRITE_COMBINED } else { 0 };
        let flags = ffi::HOST_PORTABLE_AND_MAPPED | combined;
        // SAFETY: the pointer is to a local, and what it gets is pinned memory that nothing else knows.
        unsafe {
            match call!(scope, cuMemHostAlloc(&mut host, bytes, flags) unless OUT_OF_MEMORY)? {
                Some(()) => mapping_of(&scope, host).inspect_err(|_| _ = ffi::cuMemFreeHost(host)),
                None => Ok(None),
            }
        }
    }

    unsafe fn free_host(&self, address: HostAddress) -> Result<()> {
        let scope = self.enter(DriverCall::Unpin)?;
        // SAFETY: the caller gives an allocation that nothing uses.
        unsafe { call!(scope, cuMemFreeHost(address.as_ptr())) }
    }

    unsafe fn register_host(&self, address: HostAddress, bytes: usize) -> Result<Option<HostMapping>> {
        let (scope, host) = (self.enter(DriverCall::Pin)?, address.as_ptr());
        // SAFETY: the caller keeps the memory allocated.
        unsafe {
            match call!(scope, cuMemHostRegister_v2(host, bytes, ffi::HOST_PORTABLE_AND_MAPPED) unless OUT_OF_MEMORY)? {
                Some(()) => mapping_of(&scope, host).inspect_err(|_| _ = ffi::cuMemHostUnregister(host)),
                None => Ok(None),
            }
        }
    }

    unsafe fn unregister_host(&self, address: HostAddress) -> Result<()> {
        let scope = self.enter(DriverCall::Unpin)?;
        // SAFETY: the caller gives registered memory that no work uses.
        unsafe { call!(scope, cuMemHostUnregister(address.as_ptr())) }
    }

    fn create_pool(&self, cap: Option<usize>) -> Result<RawPool> {
        let (scope, mut pool) = (self.enter(DriverCall::Other)?, ptr::null_mut());
        let mut properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: location(self.device),
            win32SecurityAttributes: ptr::null_mut(),
            reserved: [0; 64],
        };
        // CUDA 12.2 put `maxSize` at the front of the reserved bytes. Before it, they must be zero.
        if self.platform.version >= 12020 {
            properties.reserved[..size_of::<usize>()].copy_from_slice(&cap.unwrap_or(0).to_ne_bytes());
        }
        // SAFETY: the pointers are to locals.
        unsafe { call!(scope, cuMemPoolCreate(&mut pool, &properties)) }.map(|()| RawPool(pool as usize))
    }

    unsafe fn destroy_pool(&self, pool: RawPool) -> Result<()> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the caller gives a live pool.
        unsafe { call!(scope, cuMemPoolDestroy(pool.0 as _)) }
    }

    fn current_pool(&self) -> Result<RawPool> {
        let (scope, mut pool) = (self.enter(DriverCall::Other)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(scope, cuDeviceGetMemPool(&mut pool, self.device)) }.map(|()| RawPool(pool as usize))
    }

    unsafe fn set_current_pool(&self, pool: Option<RawPool>) -> Result<()> {
        let (scope, mut default) = (self.enter(DriverCall::Other)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(scope, cuDeviceGetDefaultMemPool(&mut default, self.device)) }?;
        // SAFETY: the caller gives a live pool, and the default one always is.
        unsafe { call!(scope, cuDeviceSetMemPool(self.device, pool.map_or(default, |pool| pool.0 as _))) }
    }

    unsafe fn acknowledge_frees(&self, behind: RawEvent) -> Result<()> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the caller gives a live event.
        unsafe { call!(scope, cuEventSynchronize(behind.0 as _)) }
    }

    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the caller gives a live pool.
        unsafe { call!(scope, cuMemPoolTrimTo(pool.0 as _, 0)) }
    }

    unsafe fn allocate_from_pool(
        &self,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> Result<Option<DeviceAddress>> {
        let (scope, mut address) = (self.enter(DriverCall::PoolAllocate)?, 0);
        // SAFETY: the caller gives live handles.
        let allocated = unsafe {
            call!(scope, cuMemAllocFromPoolAsync(&mut address, bytes, pool.0 as _, stream.0 as _) unless OUT_OF_MEMORY)
        }?;
        Ok(allocated.map(|()| DeviceAddress::new(address)))
    }

    unsafe fn free_to_pool(&self, address: DeviceAddress, stream: RawStream) -> Result<()> {
        let scope = self.enter(DriverCall::PoolFree)?;
        // SAFETY: the caller gives a live stream that follows every use of the allocation.
        unsafe { call!(scope, cuMemFreeAsync(address.get(), stream.0 as _)) }
    }
}
