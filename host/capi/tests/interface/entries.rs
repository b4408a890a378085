//! The entries, called from Rust so that streams can be made and stalled. `TIDEGATE_DEVICE` picks
//! the simulated device or the first GPU.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tidegate::{Device, Result, Stream};
use tidegate_capi::*;

const MIB: usize = 1 << 20;
const LONG: Duration = Duration::from_secs(60);

/// Runs `test` on the device that the entries use, empty and with no limit. It is the process's one, so
/// tests run one at a time, each on a thread of its own so that a hang fails.
fn on_device(test: fn(Device) -> Result<()>) {
    static DEVICE: Mutex<()> = Mutex::new(());
    let _alone = DEVICE.lock().unwrap_or_else(PoisonError::into_inner);
    let (alive, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _alive = alive;
        assert_eq!(tidegate_set_memory_limit(0, TIDEGATE_NO_LIMIT), Status::Ok);
        tidegate_empty_cache();
        test(if tidegate_is_simulated() { Device::from_env()? } else { Device::cuda(0)? })
    });
    assert_ne!(ended.recv_timeout(2 * LONG), Err(RecvTimeoutError::Timeout), "the test hung");
    thread.join().unwrap().unwrap();
}

fn try_alloc(bytes: usize, stream: &Stream) -> Result<*mut c_void, Status> {
    let mut block = null_mut();
    // SAFETY: `block` is writable, and the stream is borrowed.
    let status = unsafe { tidegate_alloc_checked(&mut block, bytes, 0, stream.expose_raw().as_ptr()) };
    if status == Status::Ok { Ok(block) } else { Err(status) }
}

#[track_caller]
fn alloc(bytes: usize, stream: &Stream) -> *mut c_void {
    try_alloc(bytes, stream).expect("there is room")
}

#[track_caller]
fn free(block: *mut c_void, bytes: usize) {
    assert_eq!(tidegate_free_checked(block, bytes), Status::Ok);
}

fn record(pointer: *mut c_void, stream: &Stream) -> Status {
    // SAFETY: the stream is borrowed.
    unsafe { tidegate_record_stream_checked(pointer, stream.expose_raw().as_ptr()) }
}

fn last_error() -> String {
    // SAFETY: it is a C string, and is copied before this thread fails again.
    unsafe { CStr::from_ptr(tidegate_last_error()) }.to_string_lossy().into_owned()
}

/// Frees `block`, and tells whether the next block of its size on `stream` overlaps it.
fn is_reused(block: *mut c_void, bytes: usize, stream: &Stream) -> bool {
    free(block, bytes);
    let next = alloc(bytes, stream);
    free(next, bytes);
    next.addr().abs_diff(block.addr()) < bytes
}

#[test]
fn zero_bytes_are_null_and_null_is_ignored() {
    on_device(|device| {
        let stream = device.stream()?;
        assert_eq!(try_alloc(0, &stream), Ok(null_mut()));
        assert_eq!(record(null_mut(), &stream), Status::Ok);
        assert_eq!(tidegate_free_checked(null_mut(), 0), Status::Ok);
        Ok(())
    });
}

#[test]
fn a_block_recorded_through_an_interior_pointer_is_withheld_and_an_unrecorded_one_is_not() {
    on_device(|device| {
        let (home, reader) = (device.stream()?, device.stream()?);
        let _stall = reader.stall(LONG)?;
        assert!(is_reused(alloc(8 * MIB, &home), 8 * MIB, &home));

        let block = alloc(8 * MIB, &home);
        assert_eq!(record(block.wrapping_byte_add(8 * MIB - 1), &reader), Status::Ok);
        assert!(!is_reused(block, 8 * MIB, &home));
        Ok(())
    });
}

#[test]
fn a_block_freed_behind_unseen_work_is_withheld_from_other_streams() {
    on_device(|device| {
        let (home, other) = (device.stream()?, device.stream()?);
        let block = alloc(8 * MIB, &home);
        let _stall = home.stall(LONG)?;
        assert!(!is_reused(block, 8 * MIB, &other));
        Ok(())
    });
}

#[test]
fn a_block_outlives_its_stream() {
    on_device(|device| {
        let stream = device.stream()?;
        let (block, handle) = (alloc(8 * MIB, &stream), stream.expose_raw().as_ptr());
        drop(stream);
        tidegate_free(block, 8 * MIB, 0, handle);
        tidegate_empty_cache();
        assert_eq!(device.memory_stats().held_bytes, 0);
        Ok(())
    });
}

#[test]
fn an_unknown_pointer_is_reported_and_frees_nothing() {
    on_device(|device| {
        let stream = device.stream()?;
        let block = alloc(1000, &stream);
        assert_eq!(tidegate_free_checked(block.wrapping_byte_add(256), 744), Status::UnknownPointer);
        assert_eq!(record(block.wrapping_byte_add(1000), &stream), Status::UnknownPointer);
        assert!(last_error().contains(&format!("{:#x}", block.addr() + 1000)), "{}", last_error());
        assert_eq!(device.memory_stats().live_bytes, 1000);
        free(block, 0);
        Ok(())
    });
}

#[test]
fn a_block_is_freed_whatever_size_is_given() {
    on_device(|device| {
        for size in [0, 1, 768, 4000, usize::MAX] {
            let block = alloc(768, &device.default_stream());
            free(block, size);
            assert_eq!(tidegate_free_checked(block, size), Status::UnknownPointer);
        }
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}

#[test]
fn running_out_of_memory_gives_the_figures_and_then_each_stream_can_have_what_another_freed() {
    on_device(|device| {
        let stream = device.stream()?;
        assert_eq!(tidegate_set_memory_limit(0, 64 * MIB), Status::Ok);
        for bytes in [usize::MAX, isize::MAX as usize, 65 * MIB] {
            assert_eq!(try_alloc(bytes, &stream), Err(Status::OutOfMemory));
        }
        assert!(last_error().contains("asked for 65") && last_error().contains("limit 64"), "{}", last_error());
        free(alloc(48 * MIB, &stream), 48 * MIB);
        for _ in 0..8 {
            free(alloc(48 * MIB, &device.stream()?), 48 * MIB);
        }
        assert!(device.memory_stats().held_bytes <= 64 * MIB);
        Ok(())
    });
}

#[test]
fn a_device_that_does_not_exist_and_a_null_result_are_refused() {
    on_device(|_| {
        for device in [-1, 100, i32::MAX] {
            assert_ne!(tidegate_reset_peaks(device), Status::Ok);
            assert!(last_error().contains(&device.to_string()), "{}", last_error());
        }
        // SAFETY: each pointer may be null.
        unsafe {
            assert_eq!(tidegate_alloc_checked(null_mut(), 1, 0, null_mut()), Status::InvalidArgument);
            assert_eq!(tidegate_get_stats(0, null_mut(), size_of::<Stats>()), Status::InvalidArgument);
            assert_eq!(tidegate_trim(0, null_mut()), Status::Ok);
        }
        Ok(())
    });
}

#[test]
fn statistics_fit_a_caller_with_an_older_or_a_newer_header() {
    on_device(|device| {
        let _live = device.stream()?.alloc::<u8>(1000)?;
        let read = |fields: usize| {
            let mut words = [7usize; 32];
            // SAFETY: no more than the array's size is named.
            let status = unsafe { tidegate_get_stats(0, words.as_mut_ptr().cast(), size_of_val(&words[..fields])) };
            assert_eq!(status, Status::Ok);
            words
        };
        assert_eq!(read(1)[..2], [1000, 7]);
        assert_eq!(read(31)[30..], [0, 7]);
        Ok(())
    });
}

#[test]
fn threads_get_disjoint_blocks_that_another_thread_can_free() {
    on_device(|device| {
        let churn = |seed| {
            let (stream, mut random) = (device.stream().unwrap(), fastrand::Rng::with_seed(seed));
            let mut blocks = Vec::new();
            for round in 0..1000 {
                let bytes = random.usize(1..64 << 10);
                blocks.push((alloc(bytes, &stream).addr(), bytes));
                if round % 4 != 0 {
                    let (address, bytes) = blocks.swap_remove(random.usize(..blocks.len()));
                    free(address as *mut c_void, bytes);
                }
            }
            blocks
        };
        let mut blocks: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || churn(seed))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });

        blocks.sort_unstable();
        assert!(blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        blocks.into_iter().for_each(|(address, bytes)| free(address as *mut c_void, bytes));
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}
