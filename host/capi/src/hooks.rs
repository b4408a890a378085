//! The entries with the signatures of PyTorch's `CUDAPluggableAllocator` hooks.
//!
//! PyTorch checks no result, not even for null, so a failure is thrown as a `std::runtime_error`, which
//! Python sees as a `RuntimeError`. In a process without libstdc++ they return instead, and
//! [`tidegate_last_error`](crate::tidegate_last_error) has the text.

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::ptr;

use tidegate::__private::Reuse;

use crate::failure::{Result, Status, guard, last_error, status_of};
use crate::throw::throw_last_error;
use crate::{blocks, devices};

/// The address of `size` bytes that are ready on `stream`, or null for zero bytes.
///
/// Once freed, they follow PyTorch's rule: they serve only `stream`, until all the work that the device had queued
/// before the free has finished.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn tidegate_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    // SAFETY: the caller gives a live stream.
    or_throw(|| unsafe { blocks::allocate(size, device, stream, Reuse::AsInPyTorch) }).unwrap_or(ptr::null_mut())
}

/// Frees a block, behind the work that its streams have now. The block knows its device and stream, so
/// those arguments are ignored, and the stream may have been destroyed.
///
/// Destructors call this, so it never throws: it reports an unknown pointer on the standard error.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_free(block: *mut c_void, size: usize, _device: c_int, _stream: *mut c_void) {
    if status_of(|| blocks::free(block, size)) != Status::Ok {
        // SAFETY: it is a C string, and this thread does not fail again while it is borrowed.
        let text = unsafe { CStr::from_ptr(last_error()) };
        _ = writeln!(io::stderr(), "{}", text.to_string_lossy());
    }
}

/// The hook of `Tensor.record_stream`; see
/// [`tidegate_record_stream_checked`](crate::tidegate_record_stream_checked).
///
/// PyTorch also calls it for tensors over other libraries' memory, which its own allocator ignores.
/// So an unknown pointer only sets the last error.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn tidegate_record_stream(pointer: *mut c_void, stream: *mut c_void) {
    // SAFETY: the caller gives a live stream.
    let status = status_of(|| unsafe { blocks::record_stream(pointer, stream) });
    if !matches!(status, Status::Ok | Status::UnknownPointer) {
        throw_last_error();
    }
}

/// The hook of `torch.cuda.empty_cache`: trims each device in use. Like PyTorch's own, it first waits
/// for the work that free blocks are behind.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn tidegate_empty_cache() {
    or_throw(|| {
        for device in devices::opened() {
            device.synchronize()?;
            device.trim()?;
        }
        Ok(())
    });
}

/// The hook of `torch.cuda.set_per_process_memory_fraction`: limits a device to a part of its memory.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn tidegate_set_memory_fraction(fraction: f64, device: c_int) {
    or_throw(|| devices::limit_to_fraction(device, fraction));
}

#[inline]
fn or_throw<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    guard(body).inspect_err(|_| throw_last_error()).ok()
}
