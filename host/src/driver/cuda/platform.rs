//! What all of the process's devices share: the initialised driver, and their primary contexts.

use std::ffi::c_int;

use cust::sys::CUcontext;
use once_cell::sync::OnceCell;

use super::ffi::{self, Status};
use super::mappings::Mappings;
use crate::driver::Process;
use crate::error::{Error, Result};
use crate::id::DeviceId;
use crate::primitives::Mutex;

/// A device's primary context. It is retained on first use and never released.
#[derive(Clone, Copy)]
pub struct Context(pub CUcontext);

// SAFETY: any thread may use a context.
unsafe impl Send for Context {}
// SAFETY: and any number at once.
unsafe impl Sync for Context {}

/// CUDA, once initialised.
pub struct Platform {
    pub process: Process,
    /// The newest CUDA that the driver supports: 12020 is 12.2.
    pub version: c_int,
    pub contexts: Vec<OnceCell<Context>>,
    pub mappings: Mutex<Mappings>,
}

impl Platform {
    pub fn get() -> Result<&'static Self> {
        static PLATFORM: OnceCell<Platform> = OnceCell::new();
        let platform = PLATFORM.get_or_try_init(Self::initialise)?;
        platform.process.check().map(|()| platform)
    }

    /// For a device that has memory, and so is open.
    pub fn context_of(&self, device: DeviceId) -> Context {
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
                return Ok(Self { process: Process::current(), version, contexts, mappings: Mutex::default() });
            }
            Status::STUB_LIBRARY => "libcuda.so.1 is the toolkit's stub, so no NVIDIA driver is installed".into(),
            Status::NO_DEVICE => "the driver finds no card; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
            other => format!("the driver did not start: {}", other.explain()),
        };
        Err(Error::unavailable("CUDA", reason + ". The device `sim` needs no GPU"))
    }
}

/// Fails unless a call that `what` cannot do without has succeeded.
pub fn require(what: impl ToString, status: Status) -> Result<()> {
    if status == Status::SUCCESS { Ok(()) } else { Err(Error::unavailable(what, status.explain())) }
}

pub fn count() -> Result<u32> {
    Ok(Platform::get()?.contexts.len() as u32)
}
