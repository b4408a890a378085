//! Each stream's queue and simulated clock, and running the operation at its head.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::ready::{ReadyQueue, Record};
use super::schedule::{Schedule, Weight};
use super::work::{Fault, Work};
use crate::driver::{Extent, Hold};
use crate::id::DeviceAddress;
use crate::sim::address_space::{AddressSpace, host_address};
use crate::sim::checker::SimStreamId;
use crate::sim::options::SimulationOptions;

/// The host counts as still queueing work for this long after it has queued some. Meanwhile no work is overdue unless it has waited
/// for the longer grace.
const QUEUEING: Duration = Duration::from_millis(1);
const GRACE_WHILE_QUEUEING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Executor {
    options: SimulationOptions,
    pub space: AddressSpace,
    /// Every live stream, and the destroyed ones until they have drained.
    streams: BTreeMap<SimStreamId, SimStream>,
    pub queue: ReadyQueue,
    pub schedule: Schedule,
    /// The first fault of each device that has had one.
    pub faults: BTreeMap<usize, Fault>,
    /// Simulated time as the host knows it: the latest moment that it has seen work finish at.
    pub now: Duration,
    /// When work last ran inside a call of the host's.
    host_ran_at: Option<Instant>,
    host_queued_at: Option<Instant>,
}

struct SimStream {
    queue: VecDeque<Queued>,
    weight: Weight,
    /// When the operation at the head got there, which is when its hold began.
    head_since: Instant,
    /// The simulated time at which the last operation ended.
    clock: Duration,
    is_closed: bool,
}

struct Queued {
    operation: Operation,
    queued_at: Instant,
    /// The simulated time at which the host queued it.
    issued: Duration,
}

pub enum Operation {
    Work(Box<Work>),
    Record(Arc<Record>),
    Wait(Arc<Record>),
    PoolFree(DeviceAddress),
}

impl Executor {
    pub fn new(options: &SimulationOptions) -> Self {
        Self { options: options.clone(), schedule: Schedule::new(options), ..Self::default() }
    }

    pub fn open_stream(&mut self, id: SimStreamId) {
        let (queue, weight, head_since) = (VecDeque::new(), self.schedule.stream_weight(), Instant::now());
        self.streams.insert(id, SimStream { queue, weight, head_since, clock: Duration::ZERO, is_closed: false });
    }

    /// The stream goes when its work has run.
    pub fn close_stream(&mut self, id: SimStreamId) {
        match self.streams.get_mut(&id) {
            Some(stream) if !stream.queue.is_empty() => stream.is_closed = true,
            _ => _ = self.streams.remove(&id),
        }
    }

    pub fn busy_streams(&self, device: usize) -> Vec<SimStreamId> {
        let busy = self.streams.iter().filter(|(id, stream)| id.device == device && !stream.queue.is_empty());
        busy.map(|(&id, _)| id).collect()
    }

    /// Returns whether the stream was idle.
    pub fn enqueue(&mut self, id: SimStreamId, operation: Operation) -> bool {
        let queued = Queued { operation, queued_at: Instant::now(), issued: self.now };
        self.host_queued_at = Some(queued.queued_at);
        let stream = self.streams.get_mut(&id).expect("a live stream is listed");
        stream.queue.push_back(queued);
        let was_idle = stream.queue.len() == 1;
        if was_idle {
            self.advance(id);
        }
        was_idle
    }

    /// A device's work is lost with it. Its records finish, or its peers would wait for ever.
    pub fn fault(&mut self, device: usize, fault: Fault) {
        self.faults.entry(device).or_insert(fault);
        for (_, stream) in self.streams.iter_mut().filter(|(id, _)| id.device == device) {
            for queued in stream.queue.drain(..) {
                if let Operation::Record(record) = queued.operation {
                    self.queue.reach(&record, stream.clock);
                }
            }
        }
        self.queue.forget_device(device);
    }

    /// Runs ready work until `record` is reached. Returns false if all the remaining work is held first.
    pub fn run_until(&mut self, record: &Record) -> bool {
        while record.time().is_none() && self.run_for_host(|_| false) {}
        record.time().is_some()
    }

    /// Runs what a query of `record` does: as `run_until`, unless the schedule gives up first.
    pub fn run_for_query(&mut self, record: &Record) {
        while record.time().is_none() && self.run_for_host(Schedule::query_gives_up) {}
    }

    /// Runs as much as the schedule picks, when work has been queued.
    pub fn run_early(&mut self) {
        while self.schedule.runs_early() && self.run_for_host(|_| false) {}
    }

    /// Returns whether an operation ran. None is overdue while the host runs any: it may be leaving some behind on purpose.
    pub fn run_if_overdue(&mut self) -> bool {
        let (now, mut grace) = (Instant::now(), self.schedule.grace());
        if self.host_ran_at.is_some_and(|then| now - then < grace) {
            return false;
        }
        if self.host_queued_at.is_some_and(|then| now - then < QUEUEING) {
            grace = grace.max(GRACE_WHILE_QUEUEING);
        }
        self.queue.release_expired();
        let (ready, is_overdue) = (&self.queue.ready, |(id, _): &_| now - self.streams[id].queue[0].queued_at >= grace);
        // The seed is drawn on only if something is to run.
        if !ready.iter().any(is_overdue) {
            return false;
        }
        let first = self.schedule.pick(ready).unwrap_or(0);
        let index = (first..ready.len()).chain(0..first).find(|&index| is_overdue(&ready[index]));
        index.map(|index| self.run_head(index)).is_some()
    }

    /// Runs the next operation, unless none is ready or the schedule `gives_up`. Returns whether one ran.
    fn run_for_host(&mut self, gives_up: fn(&mut Schedule) -> bool) -> bool {
        self.queue.release_expired();
        let picked = self.schedule.pick(&self.queue.ready).filter(|_| !gives_up(&mut self.schedule));
        let Some(index) = picked else { return false };
        self.run_head(index);
        self.host_ran_at = Some(Instant::now());
        true
    }

    fn run_head(&mut self, index: usize) {
        let (id, _) = self.queue.ready.swap_remove(index);
        let stream = self.streams.get_mut(&id).expect("a busy stream exists");
        let Queued { operation, issued, .. } = stream.queue.pop_front().expect("a busy stream has work");
        stream.clock = stream.clock.max(issued);
        let mut outcome = Ok(());
        match operation {
            Operation::Work(work) => {
                stream.clock += work.cost(&self.options);
                stream.clock += match work.hold() {
                    Hold::None => Duration::ZERO,
                    Hold::Delay(delay) => delay,
                    Hold::Gate { bound, .. } => bound.min(stream.head_since.elapsed()),
                };
                outcome = work.run(id.device, &self.space, &self.options);
            }
            Operation::Record(record) => self.queue.reach(&record, stream.clock),
            Operation::Wait(record) => stream.clock = stream.clock.max(record.time().expect("its wait has ended")),
            Operation::PoolFree(address) => _ = self.space.free(address),
        }
        self.advance(id);
        if let Err(fault) = outcome {
            self.fault(id.device, fault);
        }
    }

    /// Files a stream as ready or waiting, by the operation that has just come to its head.
    fn advance(&mut self, id: SimStreamId) {
        let stream = self.streams.get_mut(&id).expect("a busy stream exists");
        let (now, entry) = (Instant::now(), (id, stream.weight));
        stream.head_since = now;
        match stream.queue.front().map(|head| &head.operation) {
            None if stream.is_closed => _ = self.streams.remove(&id),
            None => {}
            Some(Operation::Work(work)) => match work.hold() {
                // The host's clock must have no say in a schedule that is to replay.
                Hold::Delay(_) if self.options.is_explored => self.queue.ready.push((id, stream.weight.asleep())),
                Hold::Delay(delay) => self.queue.hold(entry, now + delay, None),
                Hold::Gate { released, bound } if is_shut(&self.space, released) => {
                    self.queue.hold(entry, now + bound, Some(released));
                }
                Hold::None | Hold::Gate { .. } => self.queue.ready.push(entry),
            },
            Some(Operation::Wait(record)) if record.time().is_none() => self.queue.wait_for(entry, record),
            Some(_) => self.queue.ready.push(entry),
        }
    }
}

/// A gate whose word has gone counts as open, so that its work runs and faults.
fn is_shut(space: &AddressSpace, gate: DeviceAddress) -> bool {
    // SAFETY: the word is mapped and aligned, and the host writes it atomically.
    space.mapping(Extent { start: gate, bytes: 4 }).is_some()
        && unsafe { AtomicU32::from_ptr(host_address(gate).as_ptr()) }.load(Ordering::SeqCst) == 0
}
