//! The functions with the signatures of PyTorch's `CUDAPluggableAllocator` hooks.
//!
//! PyTorch checks no result, not even for null, so a failure is thrown as a `std::runtime_error`, which
//! Python sees as a `RuntimeError`. In a process without libstdc++ nothing could catch that, so they return instead.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Write};
use std::ptr;

use tidegate::__private::Reuse;

use crate::checked::{StreamHandle, tidegate_record_stream_checked};
use crate::failure::{Result, Status, guard, status_of, tidegate_last_error};
use crate::{blocks, devices};

/// PyTorch's hook for allocating: the address of `size` bytes that are ready on `stream`, or null for zero bytes. A
/// failure throws, or else gives null.
///
/// The block follows PyTorch's rule. Once freed it serves only `stream`, until all the work that the device had queued
/// before the free has finished. tidegate learns of that from an event behind the whole device, when memory is short or
/// would be wasted, whether or not the stream is vouched for.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn tidegate_alloc(size: usize, device: c_int, stream: StreamHandle) -> *mut c_void {
    // SAFETY: the caller gives a live stream.
    or_throw(|| unsafe { blocks::allocate(size, device, stream, Reuse::AsInPyTorch) }).unwrap_or(ptr::null_mut())
}

/// PyTorch's hook for freeing, as `tidegate_free_checked`. It ignores the device and the stream, which may have been
/// destroyed. Destructors call it, so it never throws: it reports an unknown pointer on the standard error.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_free(block: *mut c_void, size: usize, _device: c_int, _stream: StreamHandle) {
    if status_of(|| blocks::free(block, size)) != Status::Ok {
        // SAFETY: it is a C string, and this thread does not fail again while it is borrowed.
        let text = unsafe { CStr::from_ptr(tidegate_last_error()) };
        _ = writeln!(io::stderr(), "{}", text.to_string_lossy());
    }
}

/// PyTorch's hook for `Tensor.record_stream`, as `tidegate_record_stream_checked`. A failure throws, but an unknown
/// pointer only sets the last error, since a tensor may be over another library's memory.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn tidegate_record_stream(pointer: *mut c_void, stream: StreamHandle) {
    // SAFETY: the contract is the same.
    if !matches!(unsafe { tidegate_record_stream_checked(pointer, stream) }, Status::Ok | Status::UnknownPointer) {
        throw_last_error();
    }
}

/// PyTorch's hook for `torch.cuda.empty_cache`: waits for the work queued on each device in use, and trims it. A failure
/// throws.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn tidegate_empty_cache() {
    or_throw(|| {
        Ok(devices::opened().try_for_each(|device| device.synchronize().and_then(|()| device.trim().map(drop)))?)
    });
}

/// PyTorch's hook for `torch.cuda.set_per_process_memory_fraction`: limits a device to a part of its memory, from 0 to 1.
/// 1 lifts the limit. A failure throws.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn tidegate_set_memory_fraction(fraction: f64, device: c_int) {
    or_throw(|| devices::limit_to_fraction(device, fraction));
}

#[inline]
fn or_throw<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    guard(body).inspect_err(|_| throw_last_error()).ok()
}

/// Throws without linking a C++ runtime, through libstdc++'s `std::__throw_runtime_error(const char*)`, which its stable
/// ABI has had since 3.4. Rust cannot catch a foreign exception, so this must not be called inside `catch_unwind`.
#[cold]
fn throw_last_error() {
    type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;
    // It is asked for by name, since a global look-up would miss a library that Python loaded locally.
    // SAFETY: the name is a C string, and with `RTLD_NOLOAD` no initialiser runs.
    let library = unsafe { libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return;
    }
    // SAFETY: the handle is open and is never closed. The symbol is null, or has the signature that its name spells.
    // The text is a C string, which the exception copies.
    unsafe {
        let symbol = libc::dlsym(library, c"_ZSt21__throw_runtime_errorPKc".as_ptr());
        if let Some(throw) = std::mem::transmute::<*mut c_void, Option<Throw>>(symbol) {
            throw(tidegate_last_error());
        }
    }
}
