//! Everything that the devices of one simulation share, and the thread that runs the work which the host does not ask about.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::checker::{Checker, SimStreamId};
use super::executor::{Executor, Record};
use super::graph::Graphs;
use super::options::SimulationOptions;
use crate::driver::{DriverCall, Process, RawEvent, RawModule, RawPool, RawStream};
use crate::id::{DeviceAddress, SimulationId};
use crate::primitives::{Condvar, Mutex};
use crate::size::{KIB, MIB};

const BACKGROUND_PERIOD: Duration = Duration::from_millis(1);

/// The machine's lock is not fair, so the background thread rests after this much work, or a host's call would wait for it all.
const BACKGROUND_BURST: Duration = Duration::from_millis(10);

pub struct Machine {
    pub(super) id: SimulationId,
    pub(super) options: SimulationOptions,
    pub(super) process: Process,
    pub(super) state: Mutex<State>,
    pub(super) checker: Arc<Checker>,
    /// Wakes the background thread.
    work_is_ready: Condvar,
}

#[derive(Default)]
pub struct State {
    pub executor: Executor,
    pub cards: Vec<Card>,
    pub streams: HashMap<RawStream, SimStreamId>,
    /// Each thread's own default stream, by its device and the thread's number.
    pub per_thread_streams: HashMap<(usize, usize), SimStreamId>,
    pub spare_stream_handles: Vec<RawStream>,
    /// Each event's latest record.
    pub events: HashMap<RawEvent, Option<Arc<Record>>>,
    pub pools: HashMap<RawPool, Pool>,
    /// None unless the module is PTX.
    pub modules: HashMap<RawModule, Option<tidegate_ptx::Module>>,
    pub graphs: Graphs,
    /// The file behind each shareable allocation that was made here.
    pub files: HashMap<DeviceAddress, File>,
    background: Background,
    handles: usize,
}

/// What one device has of its own.
pub struct Card {
    pub default_stream: SimStreamId,
    pub default_pool: RawPool,
    pub current_pool: RawPool,
    /// How many frees are waiting for it to be idle.
    pub frees: usize,
    /// Calls chosen to fail, each with how many of its kind pass first.
    pub failures: Vec<(DriverCall, u64)>,
    pub object_bytes: BTreeMap<Object, usize>,
}

/// Something that costs a driver device memory, and about how much.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(usize)]
pub enum Object {
    Event = KIB,
    Graph = 64 * KIB,
    Stream = 256 * KIB,
    Module = 2 * MIB,
}

#[derive(Default)]
pub struct Pool {
    pub cap: Option<usize>,
    pub allocations: HashMap<DeviceAddress, usize>,
}

#[derive(Clone, Copy, Default)]
enum Background {
    #[default]
    Gone,
    Watching,
    /// Until a hold runs out, since nothing else can run.
    Asleep,
}

impl Machine {
    pub fn new(options: SimulationOptions) -> Arc<Self> {
        let mut state = State { executor: Executor::new(&options), ..State::default() };
        for device in 0..options.devices as usize {
            let (default_stream, default_pool) = (state.open_stream(device), RawPool(state.next_handle()));
            state.pools.insert(default_pool, Pool::default());
            let (current_pool, failures, object_bytes) = (default_pool, Vec::new(), BTreeMap::new());
            state.cards.push(Card { default_stream, default_pool, current_pool, frees: 0, failures, object_bytes });
        }
        let id = SimulationId::next();
        let checker = Checker::new(id, &options);
        let (process, state) = (Process::current(), Mutex::new(state));
        Arc::new(Self { id, options, process, state, checker, work_is_ready: Condvar::default() })
    }

    /// Has the background thread watch work that may have become ready.
    pub(super) fn wake_background(self: &Arc<Self>, state: &mut State) {
        match std::mem::replace(&mut state.background, Background::Watching) {
            // loom would not know of this thread, and its tests ask for all that they need.
            Background::Gone if !cfg!(loom) => {
                let (machine, thread) = (self.clone(), thread::Builder::new().name("tidegate-sim".into()));
                // If no thread can be had, queries still run the work.
                if thread.spawn(move || machine.run_in_background()).is_err() {
                    state.background = Background::Gone;
                }
            }
            Background::Asleep => self.work_is_ready.notify_all(),
            Background::Gone | Background::Watching => {}
        }
    }

    fn run_in_background(&self) {
        loop {
            thread::sleep(BACKGROUND_PERIOD);
            let began = Instant::now();
            while self.state.lock().executor.run_if_overdue() && began.elapsed() < BACKGROUND_BURST {}
            let mut state = self.state.lock();
            match state.executor.queue.next_expiry() {
                _ if !state.executor.queue.ready.is_empty() => {}
                Some(expiry) => {
                    state.background = Background::Asleep;
                    let timeout = expiry.saturating_duration_since(Instant::now()).saturating_sub(BACKGROUND_PERIOD);
                    self.work_is_ready.wait_timeout(state, timeout).background = Background::Watching;
                }
                None => return state.background = Background::Gone,
            }
        }
    }
}

impl State {
    pub fn next_handle(&mut self) -> usize {
        self.handles += 0x10;
        self.handles
    }

    pub fn open_stream(&mut self, device: usize) -> SimStreamId {
        let id = SimStreamId { serial: self.next_handle(), device };
        self.executor.open_stream(id);
        id
    }
}
