//! Which streams can run, and what each of the others is waiting for. A stream that has work is in one place here, so
//! the next to run is found without a look at those that cannot.

use std::collections::{BTreeSet, HashMap};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::schedule::Weight;
use crate::id::DeviceAddress;
use crate::sim::checker::{Clock, SimStreamId};

/// One record of an event.
pub struct Record {
    /// The simulated time at which its stream reached it.
    reached: OnceCell<Duration>,
    /// The work that it comes after, for the race checker.
    pub follows: Clock,
}

impl Record {
    pub fn new(follows: Clock) -> Arc<Self> {
        Arc::new(Self { reached: OnceCell::new(), follows })
    }

    pub fn time(&self) -> Option<Duration> {
        self.reached.get().copied()
    }
}

/// A stream, and how likely it is to go next once it can.
type Entry = (SimStreamId, Weight);

#[derive(Default)]
pub struct ReadyQueue {
    pub ready: Vec<Entry>,
    /// By the address of the record, which their waits keep alive.
    waiting: HashMap<usize, Vec<Entry>>,
    /// Each with the time at which its hold ends, and its gate if it has one.
    held: BTreeSet<(Instant, Entry, Option<DeviceAddress>)>,
    gates: HashMap<DeviceAddress, (Instant, Entry)>,
}

impl ReadyQueue {
    pub fn wait_for(&mut self, entry: Entry, record: &Record) {
        self.waiting.entry(ptr::from_ref(record).addr()).or_default().push(entry);
    }

    pub fn reach(&mut self, record: &Record, time: Duration) {
        _ = record.reached.set(time);
        self.ready.extend(self.waiting.remove(&ptr::from_ref(record).addr()).into_iter().flatten());
    }

    pub fn hold(&mut self, entry: Entry, until: Instant, gate: Option<DeviceAddress>) {
        self.held.insert((until, entry, gate));
        self.gates.extend(gate.map(|gate| (gate, (until, entry))));
    }

    pub fn open_gate(&mut self, gate: DeviceAddress) {
        if let Some((until, entry)) = self.gates.remove(&gate) {
            self.held.remove(&(until, entry, Some(gate)));
            self.ready.push(entry);
        }
    }

    /// When the first hold ends by itself.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.held.first().map(|&(until, ..)| until)
    }

    /// Makes ready the streams whose holds have run out.
    pub fn release_expired(&mut self) {
        while self.next_expiry().is_some_and(|expiry| expiry <= Instant::now())
            && let Some((_, entry, gate)) = self.held.pop_first()
        {
            gate.map(|gate| self.gates.remove(&gate));
            self.ready.push(entry);
        }
    }

    pub fn forget_device(&mut self, device: usize) {
        let is_kept = |(stream, _): &Entry| stream.device != device;
        self.ready.retain(is_kept);
        self.waiting.values_mut().for_each(|entries| entries.retain(is_kept));
        self.held.retain(|(_, entry, _)| is_kept(entry));
        self.gates.retain(|_, (_, entry)| is_kept(entry));
    }
}
