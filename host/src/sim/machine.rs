//! Everything that the devices of one simulation share.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::agenda::{Agenda, Record, SimStreamId};
use super::checker::Checker;
use super::contents::Contents;
use super::graphs::Graphs;
use super::kernel::KernelRun;
use super::memory::Object;
use super::options::SimulationOptions;
use super::schedule::{Pace, Schedule};
use super::space::AddressSpace;
use crate::driver::{Access, DriverCall, Extent, Hold, Origin, Process, RawEvent, RawModule, RawPool, RawStream};
use crate::error::KernelReport;
use crate::id::{DeviceAddress, SimulationId};
use crate::primitives::{Condvar, Mutex};

pub struct Machine {
    pub(super) id: SimulationId,
    pub(super) options: SimulationOptions,
    pub(super) process: Process,
    pub(super) state: Mutex<State>,
    pub(super) checker: Arc<Checker>,
    /// Wakes the background thread.
    pub(super) stirred: Condvar,
}

impl Machine {
    pub fn new(options: SimulationOptions) -> Arc<Self> {
        let mut state = State { schedule: Schedule::new(options.seed, options.is_erratic), ..State::default() };
        for device in 0..options.devices as usize {
            let (default_stream, default_pool) = (state.open_stream(device), RawPool(state.next_handle()));
            state.pools.insert(default_pool, Pool::default());
            state.cards.push(Card {
                default_stream,
                default_pool,
                current_pool: default_pool,
                fault: None,
                frees: 0,
                failures: Vec::new(),
                object_bytes: BTreeMap::new(),
            });
        }
        let id = SimulationId::next();
        let checker = Checker::new(id, &options);
        let (process, state) = (Process::current(), Mutex::new(state));
        Arc::new(Self { id, options, process, state, checker, stirred: Condvar::default() })
    }

    /// Makes one call of `kind` on `device` fail: the next if `skip` is zero, and so on.
    pub fn fail_call(&self, device: u32, kind: DriverCall, skip: u64) {
        self.state.lock().cards[device as usize].failures.push((kind, skip));
    }

    pub fn raise_fault(self: &Arc<Self>, device: u32, cause: &str) {
        let mut state = self.state.lock();
        state.fault(device as usize, Fault { cause: cause.into(), report: None });
        self.stir(&mut state);
    }
}

#[derive(Default)]
pub struct State {
    pub cards: Vec<Card>,
    pub space: AddressSpace,
    /// Every live stream, and the destroyed ones until they have drained.
    pub streams: BTreeMap<SimStreamId, SimStream>,
    pub agenda: Agenda,
    pub stream_of_handle: HashMap<RawStream, SimStreamId>,
    pub spare_stream_handles: Vec<RawStream>,
    /// Each event's latest record.
    pub events: HashMap<RawEvent, Option<Record>>,
    pub pools: HashMap<RawPool, Pool>,
    /// The text of each module that is PTX.
    pub modules: HashMap<RawModule, Option<String>>,
    pub graphs: Graphs,
    /// The file behind each shareable allocation that was made here, and whose memory each counts as.
    pub shareable: HashMap<DeviceAddress, (Option<File>, Option<usize>)>,
    /// Simulated time as the host knows it: the latest moment that it has seen work finish at.
    pub now: Duration,
    pub schedule: Schedule,
    /// When work last ran inside a call of the host's.
    pub host_ran_at: Option<Instant>,
    pub host_queued_at: Option<Instant>,
    pub background: Background,
    handles: usize,
}

impl State {
    pub fn next_handle(&mut self) -> usize {
        self.handles += 0x10;
        self.handles
    }

    pub fn open_stream(&mut self, device: usize) -> SimStreamId {
        let id = SimStreamId { serial: self.next_handle(), device };
        let (pace, head_since) = (self.schedule.pace_of_new_stream(), Instant::now());
        let stream = SimStream { queue: VecDeque::new(), pace, head_since, clock: Duration::ZERO, destroyed: false };
        self.streams.insert(id, stream);
        id
    }

    /// The stream goes when its work has run.
    pub fn close_stream(&mut self, id: SimStreamId) {
        match self.streams.get_mut(&id) {
            Some(stream) if !stream.queue.is_empty() => stream.destroyed = true,
            _ => _ = self.streams.remove(&id),
        }
    }

    /// A device's work is lost with it. Its records finish, or its peers would wait for ever.
    pub fn fault(&mut self, device: usize, fault: Fault) {
        self.cards[device].fault.get_or_insert(fault);
        for (_, stream) in self.streams.iter_mut().filter(|(id, _)| id.device == device) {
            for queued in stream.queue.drain(..) {
                if let Operation::Record(record) = queued.operation {
                    self.agenda.reach(&record, stream.clock);
                }
            }
        }
        self.agenda.forget_device(device);
    }
}

/// What the thread that runs neglected work is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Background {
    #[default]
    Gone,
    Watching,
    /// Until a hold runs out, since nothing else can run.
    Asleep,
}

/// What one device has of its own.
pub struct Card {
    pub default_stream: SimStreamId,
    pub default_pool: RawPool,
    pub current_pool: RawPool,
    pub fault: Option<Fault>,
    /// How many frees are waiting for it to be idle.
    pub frees: usize,
    /// Calls chosen to fail, each with how many of its kind pass first.
    failures: Vec<(DriverCall, u64)>,
    /// The memory of its streams, events and modules.
    pub object_bytes: BTreeMap<Object, usize>,
}

impl Card {
    /// Whether one of the next `count` calls was chosen to fail.
    pub fn is_due_to_fail(&mut self, call: DriverCall, count: u64) -> bool {
        let chosen = self.failures.len();
        self.failures
            .retain_mut(|(kind, skip)| *kind != call || skip.checked_sub(count).map(|left| *skip = left).is_some());
        self.failures.len() < chosen
    }
}

pub struct Fault {
    pub cause: String,
    pub report: Option<Box<KernelReport>>,
}

#[derive(Default)]
pub struct Pool {
    pub cap: Option<usize>,
    pub allocations: HashMap<DeviceAddress, usize>,
}

/// A stream as the machine runs it.
pub struct SimStream {
    pub queue: VecDeque<Queued>,
    pub pace: Pace,
    /// When the operation at the head got there, which is when its hold began.
    pub head_since: Instant,
    /// The simulated time at which the last operation ended.
    pub clock: Duration,
    pub destroyed: bool,
}

pub struct Queued {
    pub operation: Operation,
    pub queued_at: Instant,
    /// The simulated time at which the host queued it.
    pub issued: Duration,
}

pub enum Operation {
    Work(Box<Work>),
    Record(Record),
    Wait(Record),
    PoolFree(DeviceAddress),
}

/// A hold, and then a job.
pub struct Work {
    pub origin: Origin,
    pub hold: Hold,
    pub accesses: Vec<(Extent, Access)>,
    /// The simulated time that the job takes.
    pub cost: Duration,
    pub job: Job,
}

pub enum Job {
    Copy { source: Extent, target: Extent, contents: Option<[Contents; 2]> },
    Kernel(KernelRun),
    Words(Vec<(DeviceAddress, u32)>),
}
