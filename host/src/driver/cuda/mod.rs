//! The CUDA driver, on a device's primary context, from any thread.

mod exit;
mod ffi;
mod graphs;
mod memory;
mod overlap;
mod panics;
mod scope;
mod sharing;
mod streams;
mod work;

use std::any::Any;
use std::ffi::{CStr, c_int, c_uint};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cust::sys::{CUcontext, CUdevice};
use once_cell::sync::OnceCell;
use tidegate_device::__private::PanicRecord;

use self::ffi::Status;
use self::scope::{LentContext, Scope, call};
use self::sharing::Openings;
use super::{
    CallCounter, DeviceInfo, Driver, DriverCall, HostMapping, Priority, Process, RawStream, SharedDriver, StreamCalls,
};
use crate::error::{Error, Result};
use crate::id::DeviceId;
use crate::primitives::Mutex;

/// The oldest compute capability that the shipped PTX runs on.
const OLDEST: (u32, u32) = (7, 5);

/// A device's primary context. It is retained on first use and never released.
#[derive(Clone, Copy)]
struct Context(CUcontext);

// SAFETY: any thread may use a context.
unsafe impl Send for Context {}
// SAFETY: and any number at once.
unsafe impl Sync for Context {}

/// CUDA, once initialised.
struct Platform {
    process: Process,
    /// The newest CUDA that the driver supports: 12020 is 12.2.
    version: c_int,
    contexts: Vec<OnceCell<Context>>,
    openings: Mutex<Openings>,
}

impl Platform {
    fn get() -> Result<&'static Self> {
        static PLATFORM: OnceCell<Platform> = OnceCell::new();
        let platform = PLATFORM.get_or_try_init(Self::initialise)?;
        platform.process.check().map(|()| platform)
    }

    /// For a device that has memory, and so is open.
    fn context_of(&self, device: DeviceId) -> Context {
        *self.contexts[device.ordinal() as usize].get().expect("a device that has memory is open")
    }

    fn initialise() -> Result<Self> {
        // SAFETY: there is no precondition.
        let reason = match unsafe { ffi::cuInit(0) } {
            Status::SUCCESS => {
                let (mut version, mut count) = (0, 0);
                // SAFETY: the pointers are to locals.
                unsafe {
                    require("CUDA", ffi::cuDriverGetVersion(&mut version))?;
                    require("CUDA", ffi::cuDeviceGetCount(&mut count))?;
                }
                let contexts = (0..count).map(|_| OnceCell::new()).collect();
                return Ok(Self { process: Process::current(), version, contexts, openings: Mutex::default() });
            }
            Status::STUB_LIBRARY => "libcuda.so.1 is the toolkit's stub, so no NVIDIA driver is installed".into(),
            Status::NO_DEVICE => "the driver finds no card; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
            other => format!("the driver did not start: {}", other.explain()),
        };
        Err(Error::unavailable("CUDA", reason + ". The device `sim` needs no GPU"))
    }
}

/// Fails unless a call that `what` cannot do without has succeeded.
fn require(what: impl ToString, status: Status) -> Result<()> {
    if status == Status::SUCCESS { Ok(()) } else { Err(Error::unavailable(what, status.explain())) }
}

/// The version of PTX that came with a version of CUDA, which is given as 12080 for 12.8. CUDA 12.6 brought none.
fn newest_ptx(cuda: c_int) -> (u32, u32) {
    let (major, minor) = (cuda.cast_unsigned() / 1000, cuda.cast_unsigned() % 1000 / 10);
    (major.saturating_sub(4), if major == 12 && minor >= 6 { minor - 1 } else { minor })
}

pub fn count() -> Result<u32> {
    Ok(Platform::get()?.contexts.len() as u32)
}

pub fn open(ordinal: u32) -> Result<SharedDriver> {
    let (id, platform) = (DeviceId::cuda(ordinal), Platform::get()?);
    if ordinal as usize >= platform.contexts.len() {
        return Err(Error::unavailable(id, format!("the driver finds {} card(s)", platform.contexts.len())));
    }
    let mut cuda = Cuda::open(platform, id)?;
    if cuda.info.compute_capability < Some(OLDEST) {
        let reason = format!("{} is older than compute capability {}.{}", cuda.info.name, OLDEST.0, OLDEST.1);
        return Err(Error::unavailable(id, reason));
    }
    exit::watch();
    cuda.probe()?;
    cuda.info.rdma = cuda.info.rdma && !cuda.refuses_rdma()?;
    cuda.words = cuda.allocate_words()?;
    cuda.allocate_panic_record()?;
    Ok(Arc::new(cuda))
}

struct Cuda {
    platform: &'static Platform,
    device: CUdevice,
    context: Context,
    info: DeviceInfo,
    calls: CallCounter,
    /// A stream that has no work of the user's, so that querying it reports only a fault.
    probe: OnceCell<RawStream>,
    /// The host memory that streams announce their progress in.
    words: Option<HostMapping>,
    /// Whether a module that prints has been loaded.
    may_print: AtomicBool,
    /// Whether the pages that are mapped from now on can be exported.
    shares_pages: AtomicBool,
}

impl Cuda {
    fn open(platform: &'static Platform, id: DeviceId) -> Result<Self> {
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

    fn probe(&self) -> Result<RawStream> {
        self.probe.get_or_try_init(|| self.create_stream(Priority::Normal)).copied()
    }

    #[inline(always)]
    fn enter(&self, kind: DriverCall) -> Result<Scope> {
        self.enter_many(kind, 1)
    }

    /// As `enter`, for something that counts as `count` calls.
    #[inline(always)]
    fn enter_many(&self, kind: DriverCall, count: u64) -> Result<Scope> {
        Scope::enter(self.info.id, self.admit(kind, count)?, self.context.0, kind)
    }

    /// As `enter`, to ask what a stream is. Only the handles that stand for a default stream depend on the context.
    #[inline(always)]
    fn enter_to_ask_about(&self, stream: RawStream) -> Result<Scope> {
        match stream {
            RawStream::DEFAULT | RawStream::LEGACY | RawStream::PER_THREAD => self.enter(DriverCall::QueryStream),
            _ => Ok(Scope::bare(self.info.id, self.admit(DriverCall::QueryStream, 1)?)),
        }
    }

    #[inline(always)]
    fn admit(&self, kind: DriverCall, count: u64) -> Result<exit::Inside> {
        self.platform.process.check()?;
        exit::enter().inspect(|inside| self.calls.count(kind, count, inside.seat()))
    }
}

/// An attribute, or zero if the driver does not know it.
fn attribute(device: CUdevice, attribute: c_uint) -> i32 {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    _ = unsafe { ffi::cuDeviceGetAttribute(&mut value, attribute, device) };
    value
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
        streams::WORDS_BYTES + size_of::<PanicRecord>()
    }

    fn lend_context(&self) -> Option<Box<dyn Any>> {
        LentContext::of(self.context.0).map(|loan| Box::new(loan) as _)
    }
}
