//! What surrounds every call into CUDA: the right context, and errors that name the call.

use std::ffi::c_uint;
use std::ptr;

use cust::sys::CUcontext;

use super::ffi::{self, Status};
use super::{exit, panics};
use crate::driver::DriverCall;
use crate::error::{Error, Result};
use crate::id::DeviceId;

/// While it lives, this thread may call the driver.
pub struct Scope {
    device: DeviceId,
    /// What was current, to be put back. It is null if nothing was.
    displaced: Option<CUcontext>,
    /// The thread's capture mode, to be put back.
    capture_mode: Option<c_uint>,
    _guard: exit::CallGuard,
}

impl Scope {
    /// For a call that needs no context.
    #[inline(always)]
    pub fn bare(device: DeviceId, guard: exit::CallGuard) -> Self {
        Self { device, displaced: None, capture_mode: None, _guard: guard }
    }

    /// Keeps `context` current, which must be `device`'s primary context, retained.
    #[inline(always)]
    pub fn enter(device: DeviceId, guard: exit::CallGuard, context: CUcontext, kind: DriverCall) -> Result<Self> {
        let (mut scope, mut current) = (Self::bare(device, guard), ptr::null_mut());
        // SAFETY: the pointer is to a local.
        scope.check("cuCtxGetCurrent", unsafe { ffi::cuCtxGetCurrent(&mut current) })?;
        if current != context {
            // SAFETY: the context is retained for the life of the process.
            scope.check("cuCtxSetCurrent", unsafe { ffi::cuCtxSetCurrent(context) })?;
            scope.displaced = (!current.is_null() || !is_default(device)).then_some(current);
        }
        // Queries and allocations would invalidate a graph that any thread is capturing, although
        // they touch nothing of it. The mode does not affect calls that queue work.
        use DriverCall::{Announce, Copy, Launch, LaunchGraph, QueryStream, RecordEvent, WaitEvent};
        if !matches!(kind, Launch | LaunchGraph | Copy | RecordEvent | WaitEvent | Announce | QueryStream) {
            let mut mode = ffi::STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is to a local.
            let status = unsafe { ffi::cuThreadExchangeStreamCaptureMode(&mut mode) };
            scope.capture_mode = (status == Status::SUCCESS).then_some(mode);
        }
        Ok(scope)
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.error(call, status)) }
    }

    /// As `check`, but the status `no` is an answer rather than an error, and gives `None`.
    pub fn check_unless(&self, no: Status, call: &'static str, status: Status) -> Result<Option<()>> {
        if status == no { Ok(None) } else { self.check(call, status).map(Some) }
    }

    #[cold]
    fn error(&self, call: &'static str, status: Status) -> Error {
        match status {
            Status::DEINITIALIZED => Error::Exiting,
            _ if status.is_sticky() => {
                let report = panics::report(self.device);
                let cause = report.iter().fold(status.explain(), |code, report| format!("{code}\n{report}"));
                Error::Fault { device: self.device, cause, report }
            }
            _ => Error::Driver { device: self.device, call, code: status.0, message: status.describe() },
        }
    }
}

impl Drop for Scope {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mut mode) = self.capture_mode {
            // SAFETY: the pointer is to a local.
            _ = unsafe { ffi::cuThreadExchangeStreamCaptureMode(&mut mode) };
        }
        if let Some(context) = self.displaced {
            // SAFETY: it is null, or was current on this thread a moment ago.
            _ = unsafe { ffi::cuCtxSetCurrent(context) };
        }
    }
}

/// To CUDA's runtime, a thread with no context is on device 0. So that device's context can stay, which saves each
/// later call two more, and no library sees a change.
fn is_default(device: DeviceId) -> bool {
    device.ordinal() == 0
}

/// Makes a context current on a thread that has none, for another library's calls.
pub struct LentContext(CUcontext);

impl LentContext {
    /// `context` must be a primary context, retained.
    pub fn of(context: CUcontext) -> Option<Self> {
        let _guard = exit::enter().ok()?;
        // SAFETY: the context is retained for the life of the process.
        (current()?.is_null() && unsafe { ffi::cuCtxSetCurrent(context) } == Status::SUCCESS).then(|| Self(context))
    }
}

impl Drop for LentContext {
    fn drop(&mut self) {
        // The library may have chosen a device for the thread meanwhile.
        if let Ok(_guard) = exit::enter()
            && current() == Some(self.0)
        {
            // SAFETY: there is no precondition.
            _ = unsafe { ffi::cuCtxSetCurrent(ptr::null_mut()) };
        }
    }
}

fn current() -> Option<CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    (unsafe { ffi::cuCtxGetCurrent(&mut current) } == Status::SUCCESS).then_some(current)
}

/// Calls a driver function in a scope. With `unless STATUS`, that status gives `Ok(None)`.
macro_rules! call {
    ($scope:expr, $function:ident $arguments:tt) => {
        $scope.check(stringify!($function), ffi::$function $arguments)
    };
    ($scope:expr, $function:ident $arguments:tt unless $no:ident) => {
        $scope.check_unless(ffi::Status::$no, stringify!($function), ffi::$function $arguments)
    };
}
pub(super) use call;
