//! The simulated device: real asynchronous queues, real memory, and the kernels' own Rust.
//!
//! One [`Machine`] holds every device of a simulation behind one lock. Work runs, one piece at a
//! time and in an order that the seed picks, inside the host's own calls, or on a background thread
//! if the host makes none. So a program on one thread replays from its seed, and one that never asks
//! still makes progress.
//!
//! It keeps CUDA's awkward habits on purpose: stream handles are reused at once, plain frees wait
//! for the whole device and hold up other calls meanwhile, unmapping waits for nothing, pools
//! overshoot their caps, a spoiled capture takes its graph with it, and faults stick.

mod agenda;
mod checker;
mod contents;
mod executor;
mod explore;
mod graphs;
mod kernel;
mod machine;
mod memory;
mod options;
mod schedule;
mod sharing;
mod simulation;
mod space;
mod spread;
mod streams;
mod work;

use std::sync::Arc;
use std::time::Duration;

pub use explore::FailedSeed;
pub use machine::Machine;
pub use options::SimulationOptions;
pub use simulation::Simulation;

use crate::driver::{CallCounter, DeviceInfo, Driver, DriverCall, Extent};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, DeviceId};
use crate::primitives::{MutexGuard, sleep};
use crate::sim::checker::Checker;
use crate::sim::machine::{Fault, State};

/// One device of a machine.
pub struct Simulated {
    machine: Arc<Machine>,
    info: DeviceInfo,
    calls: CallCounter,
}

impl Simulated {
    pub fn new(machine: &Arc<Machine>, ordinal: u32) -> Self {
        let info = DeviceInfo {
            id: DeviceId::simulated(machine.id, ordinal),
            name: "simulated device".into(),
            total_bytes: machine.options.memory,
            compute_capability: None,
            newest_ptx: (u32::MAX, 0),
            multiprocessors: machine.options.multiprocessors,
            resident_threads: 1,
            virtual_memory: machine.options.virtual_memory,
            driver_pools: true,
            watchdog: false,
            shareable_memory: machine.options.virtual_memory && cfg!(target_os = "linux"),
            rdma: false,
            uuid: ordinal.into(),
        };
        Self { machine: machine.clone(), info, calls: CallCounter::default() }
    }

    fn index(&self) -> usize {
        self.info.id.ordinal() as usize
    }

    fn checker(&self) -> &Checker {
        &self.machine.checker
    }

    /// Begins a driver call. It fails if the device has faulted, or if this call was chosen to fail.
    fn enter(&self, kind: DriverCall) -> Result<MutexGuard<'_, State>> {
        self.enter_many(kind, 1)
    }

    /// As `enter`, for what a real driver would take `count` calls over.
    fn enter_many(&self, kind: DriverCall, count: u64) -> Result<MutexGuard<'_, State>> {
        self.machine.process.check()?;
        self.calls.count(kind, count, None);
        let mut state = self.machine.state.lock();
        while state.cards[self.index()].frees > 0 && waits_behind_a_free(kind) {
            state = self.pause(state);
        }
        self.check_fault(&state)?;
        if state.cards[self.index()].is_due_to_fail(kind, count) {
            return Err(self.refusal(kind, UNKNOWN, "the simulation made this call fail"));
        }
        Ok(state)
    }

    /// Lets other threads have the machine for a moment.
    fn pause(&self, state: MutexGuard<'_, State>) -> MutexGuard<'_, State> {
        drop(state);
        sleep(Duration::from_micros(200));
        self.machine.state.lock()
    }

    fn check_fault(&self, state: &State) -> Result<()> {
        match &state.cards[self.index()].fault {
            Some(Fault { cause, report }) => {
                // Whoever is told of the fault knows that the device's work will never run.
                self.checker().order(|order| order.lose(self.index()));
                Err(Error::Fault { device: self.info.id, cause: cause.clone(), report: report.clone() })
            }
            None => Ok(()),
        }
    }

    fn refusal(&self, kind: DriverCall, code: u32, message: &str) -> Error {
        Error::Driver { device: self.info.id, call: kind.name(), code, message: message.into() }
    }

    /// CUDA's answer to a handle or an address that it does not know.
    fn invalid(&self, kind: DriverCall) -> Error {
        self.refusal(kind, INVALID_VALUE, "invalid argument")
    }
}

/// The calls that need the lock which CUDA holds while a free waits for the device.
fn waits_behind_a_free(kind: DriverCall) -> bool {
    use DriverCall::*;
    matches!(kind, Launch | LaunchGraph | Copy | CreateStream | CreateEvent | Allocate | Pin | Load)
}

const INVALID_VALUE: u32 = 1;
const UNKNOWN: u32 = 999;

impl Driver for Simulated {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn calls(&self) -> &CallCounter {
        &self.calls
    }

    fn check_health(&self) -> Result<()> {
        self.enter(DriverCall::Other).map(drop)
    }

    fn check_frees(&self) -> Result<()> {
        self.checker().untold()
    }

    fn note_free_due(&self, start: DeviceAddress) {
        let state = self.machine.state.lock();
        if self.check_fault(&state).is_ok()
            && let Some(allocation) = state.space.allocation_at(start)
        {
            self.checker().free(None, allocation);
        }
    }

    fn lend_for_writing(&self, extent: Extent) {
        self.checker().assume_written(extent);
    }

    fn note_gate_opened(&self, word: DeviceAddress) {
        let mut state = self.machine.state.lock();
        state.agenda.open_gate(word);
        self.machine.stir(&mut state);
    }
}
