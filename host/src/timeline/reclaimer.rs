//! Gives things back once the work that uses them has finished, so that `Drop` never waits.
//!
//! Some of the driver's frees wait for the whole device, and unmapping waits for nothing, so `Drop` can do neither itself.
//!
//! One thread watches the work, and runs no job itself. Two pools of workers run the jobs, so that nothing that blocks holds up
//! anything else. Each thread lives only while it has something to do.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::iter;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::{Backlog, Breadth, Points, Streams, Sweep};
use crate::driver::ProcessLocal;
use crate::error::{Error, Result};
use crate::primitives::{Condvar, Instant, Mutex, per_thread, sleep, spawn};

/// The watcher's rest between looks is this fraction of the time since there was news, within these bounds.
const REST_FRACTION: u32 = 8;
const SHORTEST_REST: Duration = Duration::from_micros(500);
const LONGEST_REST: Duration = Duration::from_millis(25);

/// After asking about all the work, it waits this many times as long as that took before it does so again.
const REST_PER_SWEEP: u32 = 200;

/// The most threads that users' destructors can block.
const MOST_THREADS: usize = 256;

/// How often a job is run before its error is taken as final.
const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Its pool gains a thread whenever all that it has are held up.
    Ordinary,
    /// It needs a quiescent device, so more threads would only wait together.
    Blocking,
}

struct Job {
    number: Receipt,
    kind: Kind,
    /// Run again if it fails, and dropped when it has succeeded or cannot.
    run: Box<dyn FnMut() -> Result<()> + Send>,
    failures: u32,
}

/// A place in the order of jobs.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt(u64);

#[derive(Clone)]
pub struct Reclaimer(Arc<ProcessLocal<Shared>>);

struct Shared {
    streams: Arc<Streams>,
    state: Mutex<State>,
    wakes_watcher: Condvar,
}

#[derive(Default)]
struct State {
    latest: Receipt,
    backlog: Backlog<Receipt>,
    /// The jobs in the backlog.
    waiting: HashMap<Receipt, Job>,
    failed: Vec<Job>,
    /// By kind.
    workers: [Workers; 2],
    watcher: Watcher,
    /// Whether there has been a new job, or someone waiting for one, since the watcher last looked.
    has_news: bool,
}

#[derive(Default)]
struct Workers {
    /// Wherever they are.
    unfinished: BTreeSet<Receipt>,
    ready: VecDeque<Job>,
    threads: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Watcher {
    #[default]
    Gone,
    Awake,
    Asleep,
}

per_thread! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

impl Reclaimer {
    pub fn new(streams: Arc<Streams>) -> Self {
        Self(Arc::new(ProcessLocal::new(Shared {
            streams,
            state: Mutex::default(),
            wakes_watcher: Condvar::default(),
        })))
    }

    /// Runs `job` on a background thread when `after` is over.
    pub fn after(&self, after: Points, job: impl FnMut() -> Result<()> + Send + 'static) {
        self.accept(Kind::Ordinary, after, Box::new(job));
    }

    /// As `after`, for a driver call that waits for the whole device. The job must queue no work.
    pub fn block_after(&self, after: Points, job: impl FnMut() -> Result<()> + Send + 'static) {
        self.accept(Kind::Blocking, after, Box::new(job));
    }

    /// As `after`, for a job that never blocks: it runs at once if it can.
    pub fn soon_after(&self, after: Points, mut job: impl FnMut() -> Result<()> + Send + 'static) {
        if !(after.are_finished() && job().is_ok()) {
            self.after(after, job);
        }
    }

    /// Stands for every job accepted so far.
    pub fn receipt(&self) -> Receipt {
        self.0.state.lock().latest
    }

    /// For a caller that is a job itself, only the blocking jobs count. Any other could be waiting for it.
    pub fn has_finished(&self, receipt: Receipt) -> bool {
        self.hurry();
        let first = if IS_WORKER.try_with(Cell::get).unwrap_or(false) { Kind::Blocking } else { Kind::Ordinary };
        let workers = &self.0.state.lock().workers[first as usize..];
        workers.iter().all(|workers| workers.unfinished.first().is_none_or(|&oldest| oldest > receipt))
    }

    /// Says that someone is waiting for jobs.
    pub fn hurry(&self) {
        self.start_threads(&mut self.0.state.lock());
    }

    fn accept(&self, kind: Kind, after: Points, run: Box<dyn FnMut() -> Result<()> + Send>) {
        let Ok(shared) = self.0.get() else { return std::mem::forget(run) };
        let mut state = shared.state.lock();
        state.latest.0 += 1;
        let job = Job { number: state.latest, kind, run, failures: 0 };
        state.workers[kind as usize].unfinished.insert(job.number);
        if state.backlog.file(job.number, &after) {
            state.waiting.insert(job.number, job);
        } else {
            state.make_ready(job);
        }
        self.start_threads(&mut state);
    }

    /// Starts the threads that are needed. If one cannot be had, the next call tries again.
    fn start_threads(&self, state: &mut State) {
        let needs_watching = state.needs_watching(1);
        self.start_workers(state);
        state.has_news = true;
        match state.watcher {
            Watcher::Gone if needs_watching => {
                let reclaimer = self.clone();
                if spawn("tidegate-watch", move || reclaimer.watch()) {
                    state.watcher = Watcher::Awake;
                }
            }
            Watcher::Asleep => {
                state.watcher = Watcher::Awake;
                self.0.wakes_watcher.notify_all();
            }
            Watcher::Gone | Watcher::Awake => {}
        }
    }

    fn start_workers(&self, state: &mut State) {
        for kind in [Kind::Ordinary, Kind::Blocking] {
            let workers = &mut state.workers[kind as usize];
            if workers.threads == 0 && !workers.ready.is_empty() {
                self.add_worker(workers, kind);
            }
        }
    }

    fn add_worker(&self, workers: &mut Workers, kind: Kind) {
        let reclaimer = self.clone();
        workers.threads += usize::from(spawn("tidegate-free", move || reclaimer.work(kind)));
    }

    fn watch(&self) {
        let (mut news_at, mut swept_at, mut sweep_cost) = (Instant::now(), Instant::now(), Duration::ZERO);
        let mut next_job = None;
        loop {
            if swept_at.elapsed() >= sweep_cost * REST_PER_SWEEP {
                let start = Instant::now();
                self.sweep(Breadth::ALL);
                (swept_at, sweep_cost) = (Instant::now(), start.elapsed());
            } else {
                self.sweep(Breadth::NARROW);
            }
            sleep(SHORTEST_REST);

            let mut state = self.0.state.lock();
            std::mem::take(&mut state.failed).into_iter().for_each(|job| state.make_ready(job));
            let workers = &mut state.workers[Kind::Ordinary as usize];
            let was_next = std::mem::replace(&mut next_job, workers.ready.front().map(|job| job.number));
            let may_add = next_job.is_some() && workers.threads < MOST_THREADS;
            if may_add && was_next == next_job {
                self.add_worker(workers, Kind::Ordinary);
            }
            self.start_workers(&mut state);
            if !state.needs_watching(0) {
                return state.watcher = Watcher::Gone;
            }
            if std::mem::take(&mut state.has_news) || may_add {
                news_at = Instant::now();
            }
            let rest = (news_at.elapsed() / REST_FRACTION).min(LONGEST_REST);
            if rest > SHORTEST_REST {
                state.watcher = Watcher::Asleep;
                self.0.wakes_watcher.wait_timeout(state, rest - SHORTEST_REST).watcher = Watcher::Awake;
            }
        }
    }

    fn sweep(&self, breadth: Breadth) {
        Sweep::run(
            breadth,
            |_| true,
            |sweep| {
                let mut state = self.0.state.lock();
                for number in state.backlog.harvest(sweep) {
                    let job = state.waiting.remove(&number).expect("a filed job is waiting");
                    state.make_ready(job);
                }
                self.start_workers(&mut state);
            },
        );
    }

    fn work(&self, kind: Kind) {
        IS_WORKER.with(|is_worker| is_worker.set(true));
        loop {
            let mut state = self.0.state.lock();
            let workers = &mut state.workers[kind as usize];
            let Some(first) = workers.ready.pop_front() else { return workers.threads -= 1 };
            drop(state);
            match kind {
                Kind::Ordinary => self.run(first),
                Kind::Blocking => self.run_batch(first),
            }
        }
    }

    fn run_batch(&self, first: Job) {
        let quiescence = self.0.streams.quiesce();
        let is_in_time = |_: &mut Job| !quiescence.is_spent();
        let next = || self.0.state.lock().workers[Kind::Blocking as usize].ready.pop_front_if(is_in_time);
        iter::once(first).chain(iter::from_fn(next)).for_each(|job| self.run(job));
    }

    fn run(&self, job: Job) {
        let (number, kind, failed) = (job.number, job.kind, job.attempt());
        let mut state = self.0.state.lock();
        match failed {
            Some(job) => {
                state.failed.push(job);
                self.start_threads(&mut state);
            }
            None => _ = state.workers[kind as usize].unfinished.remove(&number),
        }
    }
}

impl State {
    fn make_ready(&mut self, job: Job) {
        self.workers[job.kind as usize].ready.push_back(job);
    }

    /// Whether any job waits for work, for another attempt, or behind another. A pool that has no thread is about to get
    /// `new_threads`.
    fn needs_watching(&self, new_threads: usize) -> bool {
        let Workers { ready, threads, .. } = &self.workers[Kind::Ordinary as usize];
        !self.backlog.is_empty() || !self.failed.is_empty() || ready.len() > if *threads == 0 { new_threads } else { 0 }
    }
}

impl Job {
    /// Runs it, and hands it back if it is to be run again.
    fn attempt(mut self) -> Option<Self> {
        // A job may drop something of the user's, and that may panic.
        match catch_unwind(AssertUnwindSafe(&mut self.run)) {
            // A capture will end.
            Ok(Err(Error::Capturing { .. })) => Some(self),
            Ok(Err(error)) if !error.is_fatal() && self.failures + 1 < ATTEMPTS => {
                Some(Self { failures: self.failures + 1, ..self })
            }
            Ok(Err(error)) if !error.is_fatal() => {
                tracing::warn!(%error, "the driver would not take something back, so it is leaked");
                None
            }
            _ => None,
        }
    }
}
