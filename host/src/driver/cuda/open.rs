//! Opening a card, and finding out what it can do.

use std::any::Any;
use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::Arc;

use tidegate_device::__private::PanicRecord;

use super::device::{Cuda, attribute};
use super::platform::{Context, Platform, require};
use super::scope::{LentContext, call};
use super::streams::WORDS_BYTES;
use super::{exit, ffi, memory, panics};
use crate::driver::{CallCounter, DeviceInfo, Driver, DriverCall, HostCaching, HostMapping, MemoryCalls, SharedDriver};
use crate::error::{Error, Result};
use crate::id::DeviceId;

/// The oldest compute capability that the shipped PTX runs on.
const OLDEST: (u32, u32) = (7, 5);

pub fn open(ordinal: u32) -> Result<SharedDriver> {
    let (id, platform) = (DeviceId::cuda(ordinal), Platform::get()?);
    if ordinal as usize >= platform.contexts.len() {
        return Err(Error::unavailable(id, format!("the driver finds {} card(s)", platform.contexts.len())));
    }
    let mut cuda = Cuda::new(platform, id)?;
    if cuda.info.compute_capability < Some(OLDEST) {
        let reason = format!("{} is older than compute capability {}.{}", cuda.info.name, OLDEST.0, OLDEST.1);
        return Err(Error::unavailable(id, reason));
    }
    exit::watch();
    cuda.probe()?;
    cuda.info.rdma = cuda.info.rdma && !cuda.refuses_rdma()?;
    cuda.words = cuda.allocate_zeroed_host(WORDS_BYTES)?;
    if let Some(record) = cuda.allocate_zeroed_host(size_of::<PanicRecord>())? {
        panics::register(id, record);
    }
    Ok(Arc::new(cuda))
}

impl Cuda {
    fn new(platform: &'static Platform, id: DeviceId) -> Result<Self> {
        let (mut device, mut name, mut total_bytes, mut uuid) = (0, [0u8; 256], 0, [0; 16]);
        // SAFETY: the pointers are to locals, and the name has the room that is stated.
        unsafe {
            require(id, ffi::cuDeviceGet(&mut device, id.ordinal().cast_signed()))?;
            require(id, ffi::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            require(id, ffi::cuDeviceGetUuid_v2(&mut uuid, device))?;
            require(id, ffi::cuDeviceTotalMem_v2(&mut total_bytes, device))?;
        }
        let context = *platform.contexts[id.ordinal() as usize].get_or_try_init(|| {
            let mut context = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            require(id, unsafe { ffi::cuDevicePrimaryCtxRetain(&mut context, device) }).map(|()| Context(context))
        })?;
        let number = |which| attribute(device, which).cast_unsigned();
        let multiprocessors = number(ffi::DEVICE_MULTIPROCESSOR_COUNT);
        let virtual_memory = number(ffi::DEVICE_VIRTUAL_MEMORY_SUPPORTED) != 0 && memory::maps_in_granules(device);
        let info = DeviceInfo {
            id,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            total_bytes,
            compute_capability: Some((
                number(ffi::DEVICE_COMPUTE_CAPABILITY_MAJOR),
                number(ffi::DEVICE_COMPUTE_CAPABILITY_MINOR),
            )),
            newest_ptx: newest_ptx(platform.version),
            multiprocessors,
            resident_threads: multiprocessors * number(ffi::DEVICE_MAX_THREADS_PER_MULTIPROCESSOR),
            virtual_memory,
            shareable_memory: virtual_memory && number(ffi::DEVICE_FILE_DESCRIPTOR_SUPPORTED) != 0,
            rdma: virtual_memory && number(ffi::DEVICE_RDMA_WITH_VIRTUAL_MEMORY_SUPPORTED) != 0,
            uuid: u128::from_be_bytes(uuid),
            driver_pools: number(ffi::DEVICE_MEMORY_POOLS_SUPPORTED) != 0,
            watchdog: number(ffi::DEVICE_KERNEL_EXEC_TIMEOUT) != 0,
        };
        let (calls, probe, may_print, shares_pages) = Default::default();
        Ok(Self { platform, device, context, info, calls, probe, words: None, may_print, shares_pages })
    }

    /// Pinned memory that the driver keeps for good.
    fn allocate_zeroed_host(&self, bytes: usize) -> Result<Option<HostMapping>> {
        let memory = self.allocate_host(bytes, HostCaching::Ordinary)?;
        // SAFETY: the memory is new, and of that size.
        Ok(memory.inspect(|memory| unsafe { memory.host.as_ptr::<u8>().write_bytes(0, bytes) }))
    }
}

/// The version of PTX that came with a version of CUDA, which is given as 12080 for 12.8. CUDA 12.6 brought none.
fn newest_ptx(cuda: c_int) -> (u32, u32) {
    let (major, minor) = (cuda.cast_unsigned() / 1000, cuda.cast_unsigned() % 1000 / 10);
    (major.saturating_sub(4), if major == 12 && minor >= 6 { minor - 1 } else { minor })
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn calls(&self) -> &CallCounter {
        &self.calls
    }

    fn check_health(&self) -> Result<()> {
        let probe = self.probe()?;
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the probe is never destroyed.
        unsafe { call!(scope, cuStreamQuery(probe.0 as _) unless NOT_READY) }.map(drop)
    }

    fn own_pinned_bytes(&self) -> usize {
        WORDS_BYTES + size_of::<PanicRecord>()
    }

    fn lend_context(&self) -> Option<Box<dyn Any>> {
        LentContext::of(self.context.0).map(|loan| Box::new(loan) as _)
    }
}
