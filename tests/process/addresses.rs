//! What the process itself has only so much of.

use std::fs;

use tidegate::Device;

use crate::support::{GIB, KIB, MIB, on_device_in_child};

/// A figure from the kernel's account of this process, in bytes.
fn status(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    KIB * status.split(name).nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<usize>().ok()).unwrap()
}

/// Lets the process have only `bytes` more than it has, and returns what it has.
fn leave_addresses(bytes: usize) -> usize {
    let before = status("VmSize:");
    let most = (before + bytes) as libc::rlim_t;
    // SAFETY: the pointer is to a local, and the process is the test's own.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: most, rlim_max: most }) }, 0);
    before
}

#[test]
fn with_few_addresses_what_fits_works_and_the_rest_names_the_cause() {
    on_device_in_child(|device| {
        let stream = device.stream()?;
        leave_addresses(4 * GIB);

        let (_large, small) = (stream.alloc::<u8>(GIB)?, stream.upload(&[7u8])?);
        assert_eq!(stream.download(&small)?, [7]);
        // A card's driver may have set addresses aside before the limit came.
        if let Err(error) = stream.alloc::<u8>(8 * GIB) {
            assert!(error.to_string().contains("ulimit -v"), "{error}");
        } else {
            assert!(!device.id().is_simulated());
        }
        Ok(())
    });
}

#[test]
fn with_few_addresses_stitches_leave_the_process_the_rest() {
    on_device_in_child(|device| {
        let (stream, before) = (device.stream()?, leave_addresses(4 * GIB));
        device.set_memory_limit(Some(240 * MIB))?;
        let [first, _wall, second] = [(); 3].map(|()| stream.alloc::<u8>(80 * MIB));
        drop((first?, second?));
        (41..80).try_for_each(|pages| stream.alloc::<u8>(2 * pages * MIB).map(drop))?;
        assert!(status("VmSize:") < before + 3 * GIB / 2);
        Ok(())
    });
}

#[test]
fn replacing_a_current_stream_guard_over_and_over_leaks_nothing() {
    on_device_in_child(|_| {
        let stream = Device::simulated()?.stream()?;
        let (mut guard, before) = (stream.make_current(), status("VmRSS:"));
        for _ in 0..300_000 {
            drop(std::mem::replace(&mut guard, stream.make_current()));
        }
        assert!(status("VmRSS:") < before + MIB);
        Ok(())
    });
}
