//! CUDA's memory for other processes, and its access between devices.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering;

use cust::sys::{CUmemGenericAllocationHandle, CUmemoryPool};

use super::device::Cuda;
use super::ffi;
use super::memory::{page_kind, permit, retain_page, unless_full};
use super::scope::{Scope, call};
use crate::driver::{Access, DriverCall, Extent, GRANULE, RawShareable, SharingCalls};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, DeviceId};

/// # Safety
/// The handle must be live.
unsafe fn descriptor_of(scope: &Scope, handle: CUmemGenericAllocationHandle) -> Result<OwnedFd> {
    let mut descriptor = -1;
    // SAFETY: the pointer is to a local, and the descriptor is new.
    unsafe {
        call!(scope, cuMemExportToShareableHandle(&mut descriptor, handle, ffi::HANDLE_TYPE_FILE_DESCRIPTOR, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

/// A new handle, for the caller to release.
fn handle_of(scope: &Scope, exported: BorrowedFd<'_>) -> Result<CUmemGenericAllocationHandle> {
    let (mut handle, descriptor) = (0, ptr::without_provenance_mut(exported.as_raw_fd() as usize));
    // SAFETY: the pointer is to a local, and the driver checks the descriptor.
    unsafe { call!(scope, cuMemImportFromShareableHandle(&mut handle, descriptor, ffi::HANDLE_TYPE_FILE_DESCRIPTOR)) }?;
    Ok(handle)
}

impl Cuda {
    /// Maps `handle` at new addresses, or releases it.
    ///
    /// # Safety
    /// The handle must be the caller's, and of this device.
    unsafe fn map_whole(
        &self,
        scope: &Scope,
        handle: CUmemGenericAllocationHandle,
        bytes: usize,
        access: Access,
    ) -> Result<RawShareable> {
        let mut start = 0;
        // SAFETY: the pointers are to locals, and each call is undone if a later one fails.
        unsafe {
            let reserved = call!(scope, cuMemAddressReserve(&mut start, bytes, GRANULE, 0, 0) unless OUT_OF_MEMORY);
            let mapped =
                reserved.and_then(|reserved| reserved.ok_or_else(|| Error::no_addresses(bytes))).and_then(|()| {
                    let opened = call!(scope, cuMemMap(start, bytes, 0, handle, 0)).and_then(|()| {
                        call!(scope, cuMemSetAccess(start, bytes, &permit(self.device, access), 1))
                            .inspect_err(|_| _ = ffi::cuMemUnmap(start, bytes))
                    });
                    opened.inspect_err(|_| _ = ffi::cuMemAddressFree(start, bytes))
                });
            mapped.inspect_err(|_| _ = ffi::cuMemRelease(handle))?;
        }
        let extent = Extent { start: DeviceAddress::new(start), bytes };
        self.platform.mappings.lock().note_mapped(extent, access);
        Ok(RawShareable { handle, extent })
    }

    /// Plain allocations are opened all at once, and so are those of each pool.
    ///
    /// # Safety
    /// `address` must be in live memory of `peer`.
    unsafe fn open_allocation(&self, scope: &Scope, peer: DeviceId, address: DeviceAddress) -> Result<bool> {
        let mut pool: CUmemoryPool = ptr::null_mut();
        // SAFETY: the pointers are to locals, and primary contexts are never released.
        unsafe {
            call!(scope, cuPointerGetAttribute((&raw mut pool).cast(), ffi::POINTER_MEMORY_POOL, address.get()))?;
            if !pool.is_null() {
                return call!(scope, cuMemPoolSetAccess(pool, &permit(self.device, Access::Write), 1)).map(|()| true);
            }
            match ffi::cuCtxEnablePeerAccess(self.platform.context_of(peer).0, 0) {
                ffi::Status::PEER_ACCESS_ALREADY_ENABLED => Ok(true),
                ffi::Status::TOO_MANY_PEERS => Ok(false),
                status => scope.check("cuCtxEnablePeerAccess", status).map(|()| true),
            }
        }
    }
}

impl SharingCalls for Cuda {
    fn create_shareable(&self, bytes: usize) -> Result<Option<RawShareable>> {
        let (scope, kind, mut handle) =
            (self.enter(DriverCall::Allocate)?, page_kind(self.device, self.info.rdma, true), 0);
        // SAFETY: the pointers are to locals, and the handle is new.
        unsafe {
            let created = call!(scope, cuMemCreate(&mut handle, bytes, &kind, 0) unless OUT_OF_MEMORY)?;
            created.map_or(Ok(None), |()| unless_full(self.map_whole(&scope, handle, bytes, Access::Write)))
        }
    }

    unsafe fn export(&self, memory: RawShareable) -> Result<OwnedFd> {
        // SAFETY: the caller gives live memory.
        unsafe { descriptor_of(&self.enter(DriverCall::Other)?, memory.handle) }
    }

    fn import(&self, exported: BorrowedFd<'_>, bytes: usize, access: Access) -> Result<RawShareable> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the handle is new.
        unsafe { self.map_whole(&scope, handle_of(&scope, exported)?, bytes, access) }
    }

    fn share_new_pages(&self) {
        self.shares_pages.store(self.info.shareable_memory, Ordering::SeqCst);
    }

    fn page_around(&self, address: DeviceAddress) -> Option<Extent> {
        self.platform.process.check().ok()?;
        self.platform.mappings.lock().touched_by(Extent { start: address, bytes: 1 }).next().map(|(page, _)| page)
    }

    fn export_page(&self, page: DeviceAddress) -> Result<OwnedFd> {
        let scope = self.enter(DriverCall::Other)?;
        let handle = retain_page(&scope, page)?;
        // SAFETY: the handle is retained while it is used.
        unsafe {
            let exported = descriptor_of(&scope, handle);
            _ = ffi::cuMemRelease(handle);
            exported
        }
    }

    unsafe fn import_page(&self, exported: BorrowedFd<'_>, page: Extent) -> Result<()> {
        let scope = self.enter(DriverCall::MapPage)?;
        // SAFETY: the handle is new, and the caller vouches for the addresses.
        unsafe { self.map_handle(&scope, handle_of(&scope, exported)?, page) }
    }

    unsafe fn release_shareable(&self, RawShareable { handle, extent }: RawShareable) -> Result<()> {
        let scope = self.enter(DriverCall::Free)?;
        // SAFETY: the caller gives live memory that no work uses.
        unsafe {
            call!(scope, cuMemUnmap(extent.start.get(), extent.bytes))?;
            self.platform.mappings.lock().forget(extent);
            // To fail now would have the caller unmap it again.
            _ = (ffi::cuMemRelease(handle), ffi::cuMemAddressFree(extent.start.get(), extent.bytes));
        }
        Ok(())
    }

    unsafe fn open_peer_memory(&self, peer: DeviceId, memory: Extent) -> Result<bool> {
        self.platform.process.check()?;
        let mut mappings = self.platform.mappings.lock();
        if mappings.by_peer.entry(self.info.id).or_default().gaps(&memory.addresses()).next().is_none() {
            return Ok(true);
        }
        let pages: Vec<_> = mappings.touched_by(memory).collect();
        let opened = mappings.by_peer.entry(self.info.id).or_default();
        let (scope, mut owner, mut can) = (self.enter(DriverCall::Other)?, 0, 0);
        // SAFETY: the pointers are to locals, and the caller keeps the memory mapped.
        unsafe {
            call!(scope, cuDeviceGet(&mut owner, peer.ordinal().cast_signed()))?;
            call!(scope, cuDeviceCanAccessPeer(&mut can, self.device, owner))?;
            if can == 0 {
                return Ok(false);
            } else if pages.is_empty() {
                return self.open_allocation(&scope, peer, memory.start);
            }
            for (page, access) in pages {
                if !opened.contains(&page.start) {
                    call!(scope, cuMemSetAccess(page.start.get(), page.bytes, &permit(self.device, access), 1))?;
                    opened.insert(page.addresses());
                }
            }
        }
        Ok(true)
    }
}
