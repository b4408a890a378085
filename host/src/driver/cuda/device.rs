//! One open card. Every call on it begins with [`Cuda::enter`].

use std::ffi::c_uint;
use std::sync::atomic::AtomicBool;

use cust::sys::CUdevice;
use once_cell::sync::OnceCell;

use super::platform::{Context, Platform};
use super::scope::Scope;
use super::{exit, ffi};
use crate::driver::{CallCounter, DeviceInfo, DriverCall, HostMapping, Priority, RawStream, StreamCalls};
use crate::error::Result;

pub struct Cuda {
    pub platform: &'static Platform,
    pub device: CUdevice,
    pub context: Context,
    pub info: DeviceInfo,
    pub calls: CallCounter,
    /// A stream that has no work of the user's, so that querying it reports only a fault.
    pub probe: OnceCell<RawStream>,
    /// The host memory that streams announce their progress in.
    pub words: Option<HostMapping>,
    /// Whether a module that prints has been loaded.
    pub may_print: AtomicBool,
    /// Whether the pages that are mapped from now on can be exported.
    pub shares_pages: AtomicBool,
}

impl Cuda {
    pub fn probe(&self) -> Result<RawStream> {
        self.probe.get_or_try_init(|| self.create_stream(Priority::Normal)).copied()
    }

    #[inline(always)]
    pub fn enter(&self, kind: DriverCall) -> Result<Scope> {
        self.enter_many(kind, 1)
    }

    /// As `enter`, for something that counts as `count` calls.
    #[inline(always)]
    pub fn enter_many(&self, kind: DriverCall, count: u64) -> Result<Scope> {
        Scope::enter(self.info.id, self.count_call(kind, count)?, self.context.0, kind)
    }

    /// As `enter`, to ask what a stream is. Only the handles that stand for a default stream depend on the context.
    #[inline(always)]
    pub fn enter_to_ask_about(&self, stream: RawStream) -> Result<Scope> {
        match stream {
            RawStream::DEFAULT | RawStream::LEGACY | RawStream::PER_THREAD => self.enter(DriverCall::QueryStream),
            _ => Ok(Scope::bare(self.info.id, self.count_call(DriverCall::QueryStream, 1)?)),
        }
    }

    #[inline(always)]
    pub fn count_call(&self, kind: DriverCall, count: u64) -> Result<exit::CallGuard> {
        self.platform.process.check()?;
        exit::enter().inspect(|call| self.calls.count(kind, count, call.row()))
    }
}

/// An attribute, or zero if the driver does not know it.
pub fn attribute(device: CUdevice, attribute: c_uint) -> i32 {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    _ = unsafe { ffi::cuDeviceGetAttribute(&mut value, attribute, device) };
    value
}
