//! CUDA's streams and events.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cust::sys::CUdevice;

use super::device::Cuda;
use super::ffi::{self, Status};
use super::scope::call;
use crate::driver::{DriverCall, EventKind, Priority, RawEvent, RawStream, StreamCalls, StreamSerial};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;

/// How many words streams can announce in. Each has a cache line to itself.
const WORDS: usize = 1024;
const WORD_SPACING: usize = 64;
pub const WORDS_BYTES: usize = WORDS * WORD_SPACING;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// # Safety
/// The stream must be alive.
unsafe fn is_green(stream: RawStream) -> bool {
    let mut green = ptr::null_mut();
    // SAFETY: the caller gives a live stream, and the pointer is to a local.
    ffi::STREAM_GET_GREEN_CTX.is_some_and(|get| unsafe { get(stream.0 as _, &mut green) } == Status::SUCCESS)
        && !green.is_null()
}

/// # Safety
/// The stream must be alive.
unsafe fn device_of(stream: RawStream) -> Option<CUdevice> {
    let mut device = 0;
    // SAFETY: the caller gives a live stream, and the pointer is to a local.
    (unsafe { (*ffi::STREAM_GET_DEVICE)?(stream.0 as _, &mut device) } == Status::SUCCESS).then_some(device)
}

impl StreamCalls for Cuda {
    fn create_stream(&self, priority: Priority) -> Result<RawStream> {
        let scope = self.enter(DriverCall::CreateStream)?;
        let (mut least, mut greatest, mut stream) = (0, 0, ptr::null_mut());
        // SAFETY: the pointers are to locals.
        unsafe { call!(scope, cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        // A lower number is a higher priority.
        let number = match priority {
            Priority::Normal => 0,
            Priority::High => greatest.div_euclid(2),
            Priority::Highest => greatest,
        };
        // SAFETY: the pointer is to a local.
        unsafe { call!(scope, cuStreamCreateWithPriority(&mut stream, ffi::STREAM_NON_BLOCKING, number)) }?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let scope = self.enter(DriverCall::DestroyStream)?;
        // SAFETY: the caller gives a live stream.
        unsafe { call!(scope, cuStreamDestroy_v2(stream.0 as _)) }
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        let (scope, mut context) = (self.enter(DriverCall::Other)?, ptr::null_mut());
        // SAFETY: the caller gives a live stream.
        unsafe { call!(scope, cuStreamGetCtx(stream.0 as _, &mut context)) }?;
        // SAFETY: as above.
        Ok(context == self.context.0 || unsafe { is_green(stream) && device_of(stream) == Some(self.device) })
    }

    fn is_in_green_context(&self) -> bool {
        // SAFETY: the default stream always lives.
        self.count_call(DriverCall::QueryStream, 1).is_ok_and(|_call| unsafe { is_green(RawStream::DEFAULT) })
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let (scope, mut status) = (self.enter_to_ask_about(stream)?, 0);
        // SAFETY: the caller gives a live stream.
        unsafe { call!(scope, cuStreamIsCapturing(stream.0 as _, &mut status)) }.map(|()| status != 0)
    }

    unsafe fn identify_stream(&self, stream: RawStream) -> Result<Option<StreamSerial>> {
        let get_id = ffi::STREAM_GET_ID
            .ok_or_else(|| Error::unavailable("telling foreign streams apart", "it needs a driver for CUDA 12.0"))?;
        let (scope, mut status, mut serial) = (self.enter_to_ask_about(stream)?, 0, 0);
        // SAFETY: the caller gives a live stream.
        unsafe { call!(scope, cuStreamIsCapturing(stream.0 as _, &mut status)) }?;
        // Asking a captured stream for its number would invalidate the capture.
        if status != 0 {
            return Ok(None);
        }
        // SAFETY: as above.
        scope.check("cuStreamGetId", unsafe { get_id(stream.0 as _, &mut serial) }).map(|()| Some(StreamSerial(serial)))
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent> {
        let (scope, mut event) = (self.enter(DriverCall::CreateEvent)?, ptr::null_mut());
        let flags = if kind == EventKind::Timed { 0 } else { ffi::EVENT_DISABLE_TIMING };
        // SAFETY: the pointer is to a local.
        unsafe { call!(scope, cuEventCreate(&mut event, flags)) }?;
        Ok(RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let scope = self.enter(DriverCall::DestroyEvent)?;
        // SAFETY: the caller gives a live event.
        unsafe { call!(scope, cuEventDestroy_v2(event.0 as _)) }
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let scope = self.enter(DriverCall::RecordEvent)?;
        // SAFETY: the caller gives live handles.
        unsafe { call!(scope, cuEventRecord(event.0 as _, stream.0 as _)) }
    }

    unsafe fn record_event_on_device(&self, event: RawEvent) -> Result<()> {
        let (probe, scope, mut status) = (self.probe()?, self.enter(DriverCall::RecordEvent)?, 0);
        let unless_capturing = |done: Option<()>| done.ok_or(Error::Capturing { stream: RawStream::DEFAULT });
        // SAFETY: the caller gives a live event of this context, the pointer is to a local, and the probe is never destroyed.
        unsafe {
            // The default stream tells of a capture on any stream that synchronises with it, and spoils none.
            unless_capturing(
                call!(scope, cuStreamIsCapturing(ptr::null_mut(), &mut status) unless STREAM_CAPTURE_IMPLICIT)?,
            )?;
            let Some(record) = *ffi::CTX_RECORD_EVENT else {
                // Before CUDA 12.5, the only way to get behind every stream is to wait for them all.
                unless_capturing(call!(scope, cuCtxSynchronize() unless STREAM_CAPTURE_UNSUPPORTED)?)?;
                return call!(scope, cuEventRecord(event.0 as _, probe.0 as _));
            };
            let status = record(self.context.0, event.0 as _);
            unless_capturing(scope.check_unless(Status::STREAM_CAPTURE_UNSUPPORTED, "cuCtxRecordEvent", status)?)
        }
    }

    fn blocks_to_record_on_device(&self) -> bool {
        ffi::CTX_RECORD_EVENT.is_none()
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let scope = self.enter(DriverCall::QueryEvent)?;
        // SAFETY: the caller gives a live event.
        let is_finished = unsafe { call!(scope, cuEventQuery(event.0 as _) unless NOT_READY) }?.is_some();
        // The driver writes what kernels have printed only when it is made to wait, here for nothing, and it writes to
        // C's buffer.
        if is_finished && self.may_print.load(Ordering::SeqCst) {
            // SAFETY: as above, and C's `stdout` is always a file.
            unsafe { call!(scope, cuEventSynchronize(event.0 as _)).map(|()| libc::fflush(stdout)) }?;
        }
        Ok(is_finished)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let scope = self.enter(DriverCall::WaitEvent)?;
        // SAFETY: the caller gives live handles.
        unsafe { call!(scope, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0)) }
    }

    unsafe fn announce(&self, stream: RawStream, word: usize, value: u64) -> Result<Option<&'static AtomicU64>> {
        let Some(words) = self.words.filter(|_| word < WORDS) else { return Ok(None) };
        let address = words.device.byte_add(word * WORD_SPACING);
        // SAFETY: the caller gives a live stream, and the word is aligned, pinned for good, and only ever
        // written whole.
        unsafe {
            Ok(self.announce_at(stream, address, value)?.then(|| AtomicU64::from_ptr(words.host_of(address).as_ptr())))
        }
    }

    unsafe fn announce_at(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<bool> {
        let Some(write) = *ffi::STREAM_WRITE_VALUE_64 else { return Ok(false) };
        let scope = self.enter(DriverCall::Announce)?;
        // SAFETY: the caller gives a live stream, and vouches for the word.
        let status = unsafe { write(stream.0 as _, word.get(), value, 0) };
        scope.check_unless(Status::NOT_SUPPORTED, "cuStreamWriteValue64", status).map(|written| written.is_some())
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let (scope, mut millis) = (self.enter(DriverCall::Other)?, 0.0);
        // SAFETY: the caller gives live events.
        unsafe { call!(scope, cuEventElapsedTime(&mut millis, start.0 as _, end.0 as _)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}
