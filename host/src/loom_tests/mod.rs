//! loom's exploration of the library's concurrent code, under every interleaving of a few threads with
//! up to a few preemptions. Run it with `scripts/loom.sh`.
//!
//! The tests call the public API on a simulated device, so what runs is the real code, and the race
//! checker judges each interleaving.

mod awaiting;
mod graphs;
mod handoff;
mod pressure;
mod ticks;

use loom::thread::{Builder, JoinHandle};

use crate::primitives::run_deferred;
use crate::{Buffer, Device, Result, Simulation, SimulationOptions, Stream, WaitMode};

const STACK_BYTES: usize = 1 << 17;

fn interleave(test: fn(&Device) -> Result<()>) {
    interleave_within(3, test);
}

fn interleave_within(preemptions: usize, test: fn(&Device) -> Result<()>) {
    explore(preemptions, 1, move |simulation| test(&simulation.devices()[0]));
}

fn interleave_on_two(test: fn(&Simulation) -> Result<()>) {
    explore(3, 2, test);
}

/// Runs `test` on a new simulation under each interleaving that has at most `preemptions`, or as many as
/// `LOOM_MAX_PREEMPTIONS` says.
fn explore(preemptions: usize, devices: u32, test: impl Fn(&Simulation) -> Result<()> + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 100_000;
    WaitMode::Sleep.set_for_this_thread();
    builder.check(move || {
        // loom's own first thread has too small a stack.
        finish(spawn(move || {
            test(&Simulation::new(SimulationOptions::new().devices(devices).memory(64 << 20))?)?;
            run_deferred();
            Ok(())
        }));
    });
}

fn spawn<T: 'static + Send>(work: impl FnOnce() -> Result<T> + Send + 'static) -> JoinHandle<Result<T>> {
    Builder::new().stack_size(STACK_BYTES).spawn(work).unwrap()
}

fn drop_on_a_thread(value: impl Send + 'static) -> JoinHandle<Result<()>> {
    spawn(move || {
        drop(value);
        Ok(())
    })
}

fn finish<T>(thread: JoinHandle<Result<T>>) -> T {
    thread.join().unwrap().unwrap_or_else(|error| panic!("{error}"))
}

/// One word, which `stream` has been told to set.
fn word(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let mut word = stream.alloc(1)?;
    stream.fill(&mut word, value).map(|()| word)
}
