//! What the tests of streams share.

use std::thread;

use tidegate::{Device, Error, Result, Simulation, SimulationOptions, Stream};

use crate::support::{MOMENT, on_device, on_simulation};

/// As [`on_device`], with as many new streams as `test` takes.
pub fn on_streams<const N: usize>(test: impl FnOnce(Device, [Stream; N]) -> Result<()> + Send + 'static) {
    on_device(|device| test(device.clone(), std::array::from_fn(|_| device.stream().unwrap())));
}

/// As [`on_simulation`], with as many new streams as `test` takes. They alternate between the simulation's devices.
pub fn on_simulated_streams<const N: usize>(
    options: SimulationOptions,
    test: impl FnOnce(&Simulation, [Stream; N]) -> Result<()> + Send + 'static,
) {
    on_simulation(options, |simulation| {
        let devices = simulation.devices();
        test(&simulation, std::array::from_fn(|number| devices[number % devices.len()].stream().unwrap()))
    });
}

/// Whether the stream is waiting for something.
pub fn is_held(stream: &Stream) -> bool {
    matches!(stream.synchronize_timeout(MOMENT), Err(Error::Timeout { .. }))
}

/// Runs `work` on another thread, and waits for it.
pub fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|threads| threads.spawn(work).join().unwrap())
}
