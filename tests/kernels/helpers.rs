//! Set-up that the tests of kernels share.

use std::fmt::{Debug, Display};

use tidegate::{In, Kernel, Kernels, LaunchConfig, Module, Out, Pod, Result, Stream};

use crate::support::on_device;

/// Runs `test` with a new stream of the chosen device.
pub fn on_stream(test: impl FnOnce(Stream) -> Result<()> + Send + 'static) {
    on_device(|device| test(device.stream()?));
}

/// As [`on_stream`], with these kernels loaded.
pub fn on_module(kernels: Kernels, test: impl FnOnce(Module, Stream) -> Result<()> + Send + 'static) {
    on_device(move |device| test(device.load_kernels(kernels)?, device.stream()?));
}

/// Launches a kernel from one slice to another, which starts as `out`.
pub fn map<A: Pod, B: Pod>(
    stream: &Stream,
    kernel: Kernel<(In<A>, Out<B>)>,
    config: LaunchConfig,
    x: &[A],
    out: &[B],
) -> Result<Vec<B>> {
    let mut out = stream.upload(out)?;
    stream.launch(&kernel, config, (&stream.upload(x)?, &mut out))?;
    stream.download(&out)
}

/// Checks that `outcome` is an error whose message has these words.
#[track_caller]
pub fn assert_refused(outcome: Result<impl Debug, impl Display>, words: &str) {
    let message = outcome.expect_err("it should be refused").to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}
