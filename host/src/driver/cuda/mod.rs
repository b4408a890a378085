//! The CUDA driver, on a device's primary context, from any thread.

mod exit;
mod ffi;
mod memory;
mod panics;
mod scope;
mod streams;
mod work;

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cust::context::Context;
use cust::device::{Device, DeviceAttribute};
use cust::error::CudaResult;
use once_cell::sync::OnceCell;

use self::ffi::Status;
use self::scope::{Scope, call};
use super::{
    CallCounter, DeviceInfo, Driver, DriverCall, HostMapping, Priority, Process, RawStream, SharedDriver, StreamCalls,
};
use crate::error::{Error, Result};
use crate::id::DeviceId;

/// The oldest compute capability that the shipped PTX runs on.
const OLDEST: (u32, u32) = (7, 5);

/// CUDA, once initialised.
struct Platform {
    process: Process,
    /// Each device's primary context. It is retained on first use and never released.
    contexts: Vec<OnceCell<Context>>,
}

impl Platform {
    fn get() -> Result<&'static Self> {
        static PLATFORM: OnceCell<Platform> = OnceCell::new();
        let platform = PLATFORM.get_or_try_init(Self::initialise)?;
        platform.process.check().map(|()| platform)
    }

    fn initialise() -> Result<Self> {
        // SAFETY: there is no precondition.
        let reason = match unsafe { ffi::cuInit(0) } {
            Status::SUCCESS => {
                let count = Device::num_devices().map_err(|error| Error::unavailable("CUDA", error.to_string()))?;
                let contexts = (0..count).map(|_| OnceCell::new()).collect();
                return Ok(Self { process: Process::current(), contexts });
            }
            Status::STUB_LIBRARY => "libcuda.so.1 is the toolkit's stub, so no NVIDIA driver is installed".into(),
            Status::NO_DEVICE => "the driver finds no card; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
            other => format!("the driver did not start: {} (code {})", other.describe(), other.0),
        };
        Err(Error::unavailable("CUDA", reason + ". The device `sim` needs no GPU"))
    }

    fn context(&self, device: Device, ordinal: u32) -> CudaResult<&Context> {
        self.contexts[ordinal as usize].get_or_try_init(|| {
            // cust makes a new context current, which another library on this thread would notice.
            let mut current = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            _ = unsafe { ffi::cuCtxGetCurrent(&mut current) };
            let context = Context::new(device);
            // SAFETY: it is null, or was current on this thread a moment ago.
            _ = unsafe { ffi::cuCtxSetCurrent(current) };
            context
        })
    }
}

pub fn count() -> Result<u32> {
    Ok(Platform::get()?.contexts.len() as u32)
}

pub fn open(ordinal: u32) -> Result<SharedDriver> {
    let (id, platform) = (DeviceId::cuda(ordinal), Platform::get()?);
    if ordinal as usize >= platform.contexts.len() {
        return Err(Error::unavailable(id, format!("the driver finds {} card(s)", platform.contexts.len())));
    }
    let mut cuda = Cuda::open(platform, id).map_err(|error| Error::unavailable(id, error.to_string()))?;
    if cuda.info.compute_capability < Some(OLDEST) {
        let reason = format!("{} is older than compute capability {}.{}", cuda.info.name, OLDEST.0, OLDEST.1);
        return Err(Error::unavailable(id, reason));
    }
    exit::watch();
    cuda.probe()?;
    cuda.words = cuda.allocate_words()?;
    cuda.allocate_panic_record()?;
    Ok(Arc::new(cuda))
}

struct Cuda {
    platform: &'static Platform,
    device: Device,
    context: &'static Context,
    info: DeviceInfo,
    calls: CallCounter,
    /// A stream that has no work of the user's, so that querying it reports only a fault.
    probe: OnceCell<RawStream>,
    /// The host memory that streams announce their progress in.
    words: Option<HostMapping>,
    /// Whether a module that prints has been loaded.
    may_print: AtomicBool,
}

impl Cuda {
    fn open(platform: &'static Platform, id: DeviceId) -> CudaResult<Self> {
        let device = Device::get_device(id.ordinal())?;
        let number = |attribute| device.get_attribute(attribute).map(|value| value as u32);
        let multiprocessors = number(DeviceAttribute::MultiprocessorCount)?;
        let context = platform.context(device, id.ordinal())?;
        let info = DeviceInfo {
            id,
            name: device.name()?,
            total_bytes: device.total_memory()?,
            compute_capability: Some((
                number(DeviceAttribute::ComputeCapabilityMajor)?,
                number(DeviceAttribute::ComputeCapabilityMinor)?,
            )),
            multiprocessors,
            resident_threads: multiprocessors * number(DeviceAttribute::MaxThreadsPerMultiprocessor)?,
            virtual_memory: newer_attribute(device, ffi::DEVICE_VIRTUAL_MEMORY_SUPPORTED) != 0
                && memory::maps_in_granules(device),
            driver_pools: newer_attribute(device, ffi::DEVICE_MEMORY_POOLS_SUPPORTED) != 0,
        };
        let (calls, probe, may_print) = Default::default();
        Ok(Self { platform, device, context, info, calls, probe, words: None, may_print })
    }

    fn probe(&self) -> Result<RawStream> {
        self.probe.get_or_try_init(|| self.create_stream(Priority::Normal)).copied()
    }

    #[inline(always)]
    fn enter(&self, kind: DriverCall) -> Result<Scope> {
        self.platform.process.check()?;
        self.calls.count(kind);
        Scope::enter(self.info.id, self.context.as_raw(), kind)
    }
}

/// An attribute that cust does not list, or zero if the driver does not know it either.
fn newer_attribute(device: Device, attribute: c_uint) -> i32 {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    _ = unsafe { ffi::cuDeviceGetAttribute(&mut value, attribute, device.as_raw()) };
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
}
