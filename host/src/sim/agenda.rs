//! Which streams can run, and what each of the others is waiting for. A stream that has work is in one place here, so
//! the next to run is found without a look at those that cannot.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::schedule::Pace;
use crate::id::DeviceAddress;

/// A stream's identity within the machine, which outlives its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SimStreamId {
    pub serial: usize,
    pub device: usize,
}

/// One record of an event. It is set, to the simulated time, when the stream reaches it.
pub type Record = Arc<OnceCell<Duration>>;

/// A stream, and how likely it is to go next once it can.
pub type Runner = (SimStreamId, Pace);

#[derive(Default)]
pub struct Agenda {
    pub ready: Vec<Runner>,
    /// By the address of the record, which their waits keep alive.
    waiting: HashMap<usize, Vec<Runner>>,
    /// Each with the time at which its hold ends, and its gate if it has one.
    held: BTreeSet<(Instant, Runner, Option<DeviceAddress>)>,
    gates: HashMap<DeviceAddress, (Instant, Runner)>,
}

impl Agenda {
    pub fn await_record(&mut self, runner: Runner, record: &Record) {
        self.waiting.entry(Arc::as_ptr(record).addr()).or_default().push(runner);
    }

    pub fn reach(&mut self, record: &Record, time: Duration) {
        _ = record.set(time);
        self.ready.extend(self.waiting.remove(&Arc::as_ptr(record).addr()).into_iter().flatten());
    }

    pub fn hold(&mut self, runner: Runner, until: Instant, gate: Option<DeviceAddress>) {
        self.held.insert((until, runner, gate));
        self.gates.extend(gate.map(|gate| (gate, (until, runner))));
    }

    pub fn open_gate(&mut self, gate: DeviceAddress) {
        if let Some((until, runner)) = self.gates.remove(&gate) {
            self.held.remove(&(until, runner, Some(gate)));
            self.ready.push(runner);
        }
    }

    /// When the first hold ends by itself.
    pub fn next_alarm(&self) -> Option<Instant> {
        self.held.first().map(|&(until, ..)| until)
    }

    /// Makes ready the streams whose holds have run out.
    pub fn ring_alarms(&mut self) {
        while self.next_alarm().is_some_and(|alarm| alarm <= Instant::now())
            && let Some((_, runner, gate)) = self.held.pop_first()
        {
            gate.map(|gate| self.gates.remove(&gate));
            self.ready.push(runner);
        }
    }

    pub fn forget_device(&mut self, device: usize) {
        let is_kept = |(stream, _): &Runner| stream.device != device;
        self.ready.retain(is_kept);
        self.waiting.values_mut().for_each(|runners| runners.retain(is_kept));
        self.held.retain(|(_, runner, _)| is_kept(runner));
        self.gates.retain(|_, (_, runner)| is_kept(runner));
    }
}
