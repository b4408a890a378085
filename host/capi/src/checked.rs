//! The entries that never throw. One that fails returns a status, and leaves its text for
//! [`tidegate_last_error`].

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use tidegate::__private::Reuse;
use tidegate::{MemoryStats, RawStream};

use crate::failure::{Failure, Status, last_error, status_of};
use crate::{blocks, devices};

/// The limit that stands for none.
pub const TIDEGATE_NO_LIMIT: usize = usize::MAX;

/// A device's [`MemoryStats`], as the header's `tidegate_stats`. Fields are only ever added at the end.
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
    /// The most that may be held, or [`TIDEGATE_NO_LIMIT`].
    pub limit_bytes: usize,
}

impl From<MemoryStats> for Stats {
    fn from(stats: MemoryStats) -> Self {
        let MemoryStats { live_bytes, held_bytes, pending_bytes, peak_live_bytes, peak_held_bytes, .. } = stats;
        let limit_bytes = stats.limit_bytes.unwrap_or(TIDEGATE_NO_LIMIT);
        Self { live_bytes, held_bytes, pending_bytes, peak_live_bytes, peak_held_bytes, limit_bytes }
    }
}

/// Stores in `block` the address of `size` bytes that are ready on `stream`; null for zero bytes, and
/// on failure.
///
/// # Safety
/// `block` must be null or valid for writing. `stream` must be a live stream, or null for the default one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_alloc_checked(
    block: *mut *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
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

/// Frees a block, behind the work that its streams have now. The right `size` only makes it faster.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_free_checked(block: *mut c_void, size: usize) -> Status {
    status_of(|| blocks::free(block, size))
}

/// Withholds the block that `pointer` points into, once it is freed, until the work that `stream` has
/// by then has finished.
///
/// # Safety
/// `stream` must be a live stream, or null for the default stream of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_record_stream_checked(pointer: *mut c_void, stream: *mut c_void) -> Status {
    // SAFETY: the caller gives a live stream.
    status_of(|| unsafe { blocks::record_stream(pointer, stream) })
}

/// Promises that `stream` stays alive, so that it gets events of its own.
///
/// # Safety
/// `stream` must be a live stream, and stay so until [`tidegate_withdraw_stream`] or the process's end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_vouch_for_stream(device: c_int, stream: *mut c_void) -> Status {
    // SAFETY: the contract is the same.
    status_of(|| Ok(unsafe { devices::get(device)?.vouch_for_stream(RawStream::from_ptr(stream)) }?))
}

/// Ends the promise of [`tidegate_vouch_for_stream`].
///
/// # Safety
/// `stream` must be a live stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_withdraw_stream(device: c_int, stream: *mut c_void) -> Status {
    // SAFETY: the contract is the same.
    status_of(|| Ok(unsafe { devices::get(device)?.withdraw_stream(RawStream::from_ptr(stream)) }?))
}

/// Gives the driver back the memory that is cached and idle, without waiting for any that is not, and
/// stores the bytes in `released`.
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

/// Limits the memory that tidegate holds on each device, without opening any.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_set_memory_limit_all(bytes: usize) -> Status {
    status_of(|| devices::limit_all(limit_of(bytes)))
}

/// Leaves this much of one device free for other libraries.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_set_headroom(device: c_int, bytes: usize) -> Status {
    status_of(|| Ok(devices::get(device)?.set_headroom(bytes)?))
}

/// Fills the `size` bytes at `stats`. A caller built with an older header gets the fields that it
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

/// Whether blocks come from the simulated device, and so must not be given to a GPU.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_is_simulated() -> bool {
    devices::is_simulated()
}

/// The text of this thread's last failure, which its next one overwrites. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_last_error() -> *const c_char {
    last_error()
}

fn limit_of(bytes: usize) -> Option<usize> {
    (bytes != TIDEGATE_NO_LIMIT).then_some(bytes)
}
