//! What these tests share.

use std::fmt::Debug;
use std::time::Duration;

use tidegate::{KernelBug, KernelReport, Kernels, Module, Result, Simulation, SimulationOptions, Stream};

use crate::support::with_deadline;

pub fn plain() -> SimulationOptions {
    SimulationOptions::new()
}

pub fn strict() -> SimulationOptions {
    SimulationOptions::new().strict(true)
}

/// Runs `test` on a new simulation, and waits for its work.
pub fn run<T>(options: SimulationOptions, test: impl FnOnce(&Module, &Stream) -> Result<T>) -> Result<T> {
    let device = Simulation::new(options)?.devices()[0].clone();
    let stream = device.stream()?;
    let result = test(&device.load_kernels(Kernels::SIMULATED_ONLY)?, &stream)?;
    stream.synchronize().map(|()| result)
}

/// As [`run`], for a test that must succeed before the deadline.
pub fn passes(options: SimulationOptions, test: impl FnOnce(&Module, &Stream) -> Result<()> + Send + 'static) {
    with_deadline(|| run(options, test));
}

/// The simulated time that `work` takes.
pub fn time_of(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = stream.record_timed_event()?;
    work()?;
    let end = stream.record_timed_event()?;
    end.synchronize()?;
    end.elapsed_since(&start)
}

#[track_caller]
pub fn report_of(outcome: Result<impl Debug>, bug: KernelBug, words: &str) -> KernelReport {
    let error = outcome.unwrap_err();
    let report = error.kernel_report().unwrap_or_else(|| panic!("{error}"));
    assert!(report.bug == bug && error.to_string().contains(words), "{error}");
    report.clone()
}

/// Launches a kernel whose only argument is four zeros, and returns what they become.
macro_rules! launch_on_zeros {
    ($kernel:expr, $blocks:expr, $threads:expr, $options:expr) => {
        crate::launching::run($options.step_limit(200_000), |module, stream| {
            let mut out = stream.alloc_zeroed::<u32>(4)?;
            stream.launch(&module.get($kernel)?, LaunchConfig::new($blocks, $threads), (&mut out,))?;
            stream.download(&out)
        })
    };
}
pub(crate) use launch_on_zeros;
