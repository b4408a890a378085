//! The code that loads and calls GDRCopy, against a stand-in library on the simulated device.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
pub mod support;

use std::ffi::c_int;
use std::io;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;
use support::{LONG, MIB, with_deadline};
use tidegate::HostAccessibleBackend::{GdrCopy, MappedPinned};
use tidegate::{Device, Error, HostAccessibleAllocator, Result};

/// Once it is loaded, the loader gives it to whoever asks for its name.
static STAND_IN: LazyLock<Library> = LazyLock::new(|| {
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/libgdrapi.so.2");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libgdrapi.so.2"]);
    rustc.args(["tests/gdrcopy/stand_in.rs", "-o", path]);
    assert!(rustc.status().unwrap().success());
    // SAFETY: it runs nothing when it is loaded.
    unsafe { Library::new(path) }.unwrap()
});

/// Which GDRCopy the stand-in plays.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Kind {
    /// 2.5, which cannot say how it works.
    Old,
    KernelModule,
    DmaBuf,
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum Step {
    None,
    Open,
    Pin,
    Map,
}

fn fail_step(kind: Kind, step: Step, status: c_int) {
    // SAFETY: that is its type.
    let fail = unsafe { STAND_IN.get::<extern "C" fn(Kind, Step, c_int)>("stand_in_fail") }.unwrap();
    fail(kind, step, status);
}

/// The open connections, the pins, and the copies so far.
fn counts() -> [usize; 3] {
    // SAFETY: that is its type.
    let read = unsafe { STAND_IN.get::<extern "C" fn(&mut [usize; 3])>("stand_in_counts") }.unwrap();
    let mut counts = [0; 3];
    read(&mut counts);
    counts
}

/// Runs `test`, and then requires that everything has been given back.
fn with_stand_in(test: fn(&Device) -> Result<()>) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _one_at_a_time = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    fail_step(Kind::Old, Step::None, 0);
    with_deadline(move || {
        let device = Device::simulated()?;
        test(&device)?;
        device.synchronize()?;
        device.trim()?;
        assert_eq!((&counts()[..2], device.memory_stats().held_bytes), (&[0, 0][..], 0));
        Ok(())
    });
}

#[test]
fn both_sides_see_device_memory_through_the_librarys_copies() {
    with_stand_in(|device| {
        let (allocator, stream) = (HostAccessibleAllocator::new(device)?, device.stream()?);
        assert!(allocator.backend() == GdrCopy && allocator.passed_over().is_empty());
        let (_first, mut shared) = (allocator.alloc::<u8>(1000)?, allocator.alloc::<u32>(100)?);
        let (copies, mut seen) = (counts()[2], [0; 2]);

        shared.try_write_at(0, &Vec::from_iter(0..100))?;
        assert_eq!(stream.verify_sequence(&shared, 0, 1)?.wait()?, None);
        stream.write_sequence(&mut shared, 7, 2)?;
        shared.read_at(98, &mut seen)?;
        assert_eq!((seen, counts()[2] - copies), ([203, 205], 2));

        let host = allocator.host_ptr(shared.address().byte_add(4)).unwrap();
        assert_ne!(host.addr().get() as u64, shared.address().get() + 4);
        // SAFETY: the element is the buffer's, and its work has finished.
        assert_eq!(unsafe { host.cast::<u32>().read() }, 9);
        Ok(())
    });
}

#[test]
fn its_memory_counts_towards_the_limit_and_is_given_back_under_pressure() {
    with_stand_in(|device| {
        let (allocator, stream) = (HostAccessibleAllocator::with_backend(device, GdrCopy)?, device.stream()?);
        device.set_memory_limit(Some(16 * MIB))?;
        drop(stream.alloc::<u8>(16 * MIB)?);
        let mut shared = allocator.alloc::<u8>(11 * MIB)?;
        assert_eq!(device.memory_stats().live_bytes, 11 * MIB);
        assert!(matches!(stream.alloc::<u8>(8 * MIB), Err(Error::OutOfMemory { .. })));
        assert!(matches!(allocator.alloc_timeout::<u8>(8 * MIB, LONG), Err(Error::OutOfMemory { .. })));

        stream.sleep(support::MOMENT)?;
        stream.fill(&mut shared, 1)?;
        drop(shared);
        stream.alloc::<u8>(16 * MIB).map(drop)
    });
}

#[test]
fn whichever_step_fails_the_other_back_end_serves_and_the_reason_is_kept() {
    with_stand_in(|device| {
        for (step, call) in [(Step::Open, "gdr_open"), (Step::Pin, "gdr_pin_buffer"), (Step::Map, "gdr_map")] {
            fail_step(Kind::Old, step, 22);
            assert!(GdrCopy.check(device).unwrap_err().to_string().contains(call));
            assert!(HostAccessibleAllocator::with_backend(device, GdrCopy).is_err());
            let allocator = HostAccessibleAllocator::new(device)?;
            assert_eq!(allocator.backend(), MappedPinned);
            assert!(matches!(allocator.passed_over(), [(GdrCopy, reason)] if reason.to_string().contains(call)));
        }
        Ok(())
    });
}

/// Why GDRCopy does not serve, once `step` fails with `status`.
fn reason(device: &Device, kind: Kind, step: Step, status: c_int) -> String {
    fail_step(kind, step, status);
    GdrCopy.check(device).unwrap_err().to_string()
}

#[test]
fn a_status_is_the_drivers_only_when_pinning_a_dma_buf() {
    with_stand_in(|device| {
        for (kind, step, errno) in [
            (Kind::Old, Step::Pin, 2),
            (Kind::KernelModule, Step::Pin, 2),
            (Kind::DmaBuf, Step::Map, 2),
            (Kind::DmaBuf, Step::Pin, 12),
        ] {
            let reason = reason(device, kind, step, errno);
            assert!(reason.ends_with(&io::Error::from_raw_os_error(errno).to_string()), "{reason}");
        }
        for (status, end) in [
            (2, "the CUDA driver reports that it is out of memory (code 2)"),
            (801, "not supported (code 801)"),
            (999, "the CUDA driver reports an error (code 999)"),
            (95, "cannot be mapped as a dma-buf"),
        ] {
            let reason = reason(device, Kind::DmaBuf, Step::Pin, status);
            assert!(reason.ends_with(end), "{reason}");
        }
        Ok(())
    });
}

#[test]
fn the_kernel_module_is_named_as_only_one_of_two_ways_to_open_it() {
    with_stand_in(|device| {
        let reason = reason(device, Kind::DmaBuf, Step::Open, 0);
        assert!(reason.contains("either access to /dev/gdrdrv") && reason.contains("or GDRCopy 2.6"), "{reason}");

        fail_step(Kind::DmaBuf, Step::None, 0);
        assert_eq!(HostAccessibleAllocator::new(device)?.backend(), GdrCopy);
        Ok(())
    });
}
