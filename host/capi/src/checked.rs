//! The functions for any caller. They never throw: one that fails returns a status, and sets the thread's last error.

use std::ffi::{c_int, c_void};
use std::ptr;

use tidegate::__private::Reuse;
use tidegate::{DeviceSpec, MemoryStats, RawStream};

use crate::failure::{Failure, Status, status_of};
use crate::{blocks, devices};

/// A `cudaStream_t` or a `CUstream`.
pub type StreamHandle = *mut c_void;

/// The limit that stands for none.
pub const TIDEGATE_NO_LIMIT: usize = usize::MAX;

/// What tidegate holds of one device's memory. Fields are only ever added at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct Stats {
    /// What the blocks that have not been freed asked for.
    pub live_bytes: usize,
    /// What tidegate has from the driver: the live, the pending and the cached.
    pub held_bytes: usize,
    /// Free memory that work not yet known to have finished may still use.
    pub pending_bytes: usize,
    /// The most that was live at once.
    pub peak_live_bytes: usize,
    /// The most that was held at once.
    pub peak_held_bytes: usize,
    /// The most that may be held, or `TIDEGATE_NO_LIMIT`.
    pub limit_bytes: usize,
    /// What the blocks of sleeping groups asked for. It is neither live nor held.
    pub sleeping_bytes: usize,
}

impl From<MemoryStats> for Stats {
    fn from(stats: MemoryStats) -> Self {
        let MemoryStats { live_bytes, held_bytes, pending_bytes, peak_live_bytes, peak_held_bytes, .. } = stats;
        let (limit_bytes, sleeping_bytes) = (stats.limit_bytes.unwrap_or(TIDEGATE_NO_LIMIT), stats.sleeping_bytes);
        Self { live_bytes, held_bytes, pending_bytes, peak_live_bytes, peak_held_bytes, limit_bytes, sleeping_bytes }
    }
}

/// Stores in `block` the address of `size` bytes, aligned to 512, with stale contents, that work queued on `stream` may
/// use at once. Stores null for zero bytes, and on failure. When memory is short, it blocks until the work that freed
/// blocks are behind has finished.
///
/// # Safety
/// `block` must be null or valid for writing. `stream` must be a live stream, or null for the default one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_alloc_checked(
    block: *mut *mut c_void,
    size: usize,
    device: c_int,
    stream: StreamHandle,
) -> Status {
    status_of(|| {
        if block.is_null() {
            return Err(Failure::invalid("the place for the block's address is null"));
        }
        // SAFETY: the caller gives a writable place and a live stream.
        unsafe {
            block.write(ptr::null_mut());
            block.write(blocks::allocate(size, device, stream, Reuse::InStreamOrder)?);
        }
        Ok(())
    })
}

/// Frees a block without waiting. Its memory is used again only after the work that is queued by now on the stream that
/// allocated it, and on its recorded streams. Null is ignored. The right `size` only makes the call faster.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_free_checked(block: *mut c_void, size: usize) -> Status {
    status_of(|| blocks::free(block, size))
}

/// Notes that `stream` also uses the block that `pointer` points into. A null pointer is ignored.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_record_stream_checked(pointer: *mut c_void, stream: StreamHandle) -> Status {
    // SAFETY: the caller gives a live stream.
    status_of(|| unsafe { blocks::record_stream(pointer, stream) })
}

/// Promises that `stream` stays alive, so that it gets events of its own. The default stream needs no promise.
///
/// Any other stream may be destroyed at any time, so tidegate learns that its work has finished from an event behind the
/// work of the whole device. That waits for every stream, a collective's too, invalidates any graph capture, and before
/// CUDA 12.5 blocks the host.
///
/// # Safety
/// `stream` must be a live stream, and stay so until `tidegate_withdraw_stream` or the process's end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_vouch_for_stream(device: c_int, stream: StreamHandle) -> Status {
    // SAFETY: the contract is the same.
    status_of(|| Ok(unsafe { devices::get(device)?.vouch_for_stream(RawStream::from_ptr(stream)) }?))
}

/// Ends the promise of `tidegate_vouch_for_stream`.
///
/// # Safety
/// `stream` must be a live stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_withdraw_stream(device: c_int, stream: StreamHandle) -> Status {
    // SAFETY: the contract is the same.
    status_of(|| Ok(unsafe { devices::get(device)?.withdraw_stream(RawStream::from_ptr(stream)) }?))
}

/// Gives the driver back the memory that is cached and idle, without waiting for any that is not, and
/// stores the bytes in `released` unless that is null.
///
/// # Safety
/// `released` must be null, or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_trim(device: c_int, released: *mut usize) -> Status {
    status_of(|| {
        let bytes = devices::get(device)?.trim()?;
        if !released.is_null() {
            // SAFETY: the caller gives a writable place.
            unsafe { released.write(bytes) };
        }
        Ok(())
    })
}

/// Limits the memory that tidegate holds on one device.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_set_memory_limit(device: c_int, bytes: usize) -> Status {
    status_of(|| Ok(devices::get(device)?.set_memory_limit(limit_of(bytes))?))
}

/// Limits the memory that tidegate holds on each device, in use or not, without creating a context on any.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_set_memory_limit_all(bytes: usize) -> Status {
    status_of(|| devices::limit_all(limit_of(bytes)))
}

/// Takes no memory that would leave less than `bytes` of the device free for other libraries.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_set_headroom(device: c_int, bytes: usize) -> Status {
    status_of(|| Ok(devices::get(device)?.set_headroom(bytes)?))
}

/// Fills `stats`. Pass `sizeof *stats` as `size`: a caller built with an older header gets the fields that it
/// knows, and one built with a newer header gets zero in those that this library lacks.
///
/// # Safety
/// `stats` must be null, or valid for writing `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_get_stats(device: c_int, stats: *mut Stats, size: usize) -> Status {
    status_of(|| {
        if stats.is_null() {
            return Err(Failure::invalid("the place for the statistics is null"));
        }
        // Counting takes the allocator's locks.
        devices::refuse_child()?;
        let known = Stats::from(devices::get(device)?.memory_stats());
        // SAFETY: the caller gives `size` writable bytes, and no more than its own size is read of `known`.
        unsafe {
            stats.cast::<u8>().write_bytes(0, size);
            stats.cast::<u8>().copy_from_nonoverlapping((&raw const known).cast(), size.min(size_of::<Stats>()));
        }
        Ok(())
    })
}

/// Starts the device's peaks again from its present figures.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_reset_peaks(device: c_int) -> Status {
    status_of(|| devices::get(device).map(|device| device.reset_peaks()))
}

/// Whether blocks come from the simulated device, whose number is 0, and so must not be given to a GPU. They do in a
/// build without the `cuda` feature, and with `TIDEGATE_DEVICE=sim`.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_is_simulated() -> bool {
    matches!(DeviceSpec::from_env(), Ok(DeviceSpec::Simulated))
}

fn limit_of(bytes: usize) -> Option<usize> {
    (bytes != TIDEGATE_NO_LIMIT).then_some(bytes)
}
