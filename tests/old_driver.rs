//! A driver that is missing something: a card, or every function newer than CUDA 11.4.

#![cfg(feature = "cuda")]

pub mod support;

use std::ffi::{c_char, c_int, c_void};
use std::process::Command;

use support::{LONG, on_gpu};
use test_kernels::features::{KERNELS, grid};
use tidegate::{ContextProgress, Device, Error, LaunchConfig};

/// The linker gives tidegate this in place of the driver's own, so no newer function is ever found.
#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(_name: *const c_char, _function: *mut *mut c_void, _version: c_int, _flags: u64) -> u32 {
    const NOT_FOUND: u32 = 500;
    NOT_FOUND
}

#[test]
#[ignore = "needs a GPU"]
fn an_old_driver_loses_only_the_feature_that_needs_a_newer_one() {
    on_gpu(|device| {
        let (stream, (mut recorder, progress)) = (device.stream()?, ContextProgress::pair(&device, 1));
        let zeros = stream.alloc_zeroed::<u8>(3)?;
        recorder.record(0, &stream)?;
        progress.wait_timeout(0, LONG)?;
        assert_eq!(stream.download(&zeros)?, [0; 3]);

        // SAFETY: the stream is alive, and nothing is kept.
        let visit = unsafe { device.with_foreign_stream(stream.expose_raw(), |_| Ok(())) };
        assert!(matches!(visit, Err(Error::Unavailable { .. })), "{visit:?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_old_driver_has_cooperative_launches_on_a_stream_and_in_a_graph() {
    on_gpu(|device| {
        let (stream, rotate) = (device.stream()?, device.load_kernels(KERNELS)?.get(grid::rotate)?);
        let (config, mut x) = (LaunchConfig::new(4, 1).cooperative(), stream.upload(&[0, 1, 2, 3])?);
        stream.launch(&rotate, config, (&mut x, 1, 1))?;
        let (graph, ()) = stream.capture(|stream| stream.launch(&rotate, config, (&mut x, 1, 1)))?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&x)?, [2, 3, 0, 1]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_machine_with_no_card_gives_an_error_that_says_so() {
    const HIDDEN: (&str, &str) = ("CUDA_VISIBLE_DEVICES", "-1");
    if std::env::var(HIDDEN.0).is_ok_and(|visible| visible == HIDDEN.1) {
        let error = Device::cuda(0).unwrap_err();
        return assert!(matches!(error, Error::Unavailable { .. }) && error.to_string().contains("no card"), "{error}");
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--include-ignored", "with_no_card"]).env(HIDDEN.0, HIDDEN.1).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}
