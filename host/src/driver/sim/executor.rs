//! Runs queued operations, one at a time, picking among the ready streams by the seed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::machine::{Fault, Job, Machine, Operation, Queued, Record, SimStream, SimStreamId, State, Work};
use super::schedule::Pace;
use super::space::host_address;
use crate::driver::{Extent, Hold, Origin};
use crate::error::panic_message;

const BACKGROUND_PERIOD: Duration = Duration::from_millis(1);

impl Machine {
    pub(super) fn enqueue(self: &Arc<Self>, state: &mut State, id: SimStreamId, operation: Operation) {
        let queued = Queued { operation, queued_at: Instant::now(), issued: state.now };
        let stream = state.streams.get_mut(&id).expect("a live stream is listed");
        if stream.queue.is_empty() {
            stream.head_since = queued.queued_at;
            state.busy.push(id);
        }
        stream.queue.push_back(queued);

        // loom would not know of this thread, and its tests ask for all that they need.
        if !state.background_is_running && !cfg!(loom) {
            let machine = self.clone();
            // If no thread can be had, queries still run the work.
            let started = thread::Builder::new().name("tidegate-sim".into()).spawn(move || machine.run_in_background());
            state.background_is_running = started.is_ok();
        }
    }

    /// A record that finishes with all the work that `device` has now. It is made on a stream of its own,
    /// which waits for every other.
    pub(super) fn record_on_device(self: &Arc<Self>, state: &mut State, device: usize) -> Record {
        let (gatherer, all) = (state.open_stream(device), Record::default());
        for stream in state.busy.iter().copied().filter(|id| id.device == device).collect::<Vec<_>>() {
            let tail = Record::default();
            self.enqueue(state, stream, Operation::Record(tail.clone()));
            self.enqueue(state, gatherer, Operation::Wait(tail));
        }
        self.enqueue(state, gatherer, Operation::Record(all.clone()));
        state.close_stream(gatherer);
        all
    }

    fn run_in_background(&self) {
        loop {
            thread::sleep(BACKGROUND_PERIOD);
            while self.state.lock().step_if_overdue() {}
            let mut state = self.state.lock();
            if state.busy.is_empty() {
                state.background_is_running = false;
                return;
            }
        }
    }
}

impl State {
    /// Runs ready work until `record` is reached. Returns false if all the remaining work is held first.
    pub fn run_until(&mut self, record: &Record) -> bool {
        while record.get().is_none() {
            let Some(stream) = self.pick(Duration::ZERO) else { return false };
            self.run_for_host(stream);
        }
        true
    }

    /// Runs what a query of `record` does: as `run_until`, unless the schedule gives up first.
    pub fn run_for_query(&mut self, record: &Record) {
        while record.get().is_none()
            && let Some(stream) = self.pick(Duration::ZERO)
            && !self.schedule.gives_up()
        {
            self.run_for_host(stream);
        }
    }

    /// Runs what the schedule likes to when work has been queued.
    pub fn run_unasked(&mut self) {
        while self.schedule.runs_unasked()
            && let Some(stream) = self.pick(Duration::ZERO)
        {
            self.run_for_host(stream);
        }
    }

    fn run_for_host(&mut self, stream: SimStreamId) {
        self.run_head(stream);
        self.host_ran_at = Some(Instant::now());
    }

    /// An erratic schedule leaves work behind on purpose, so it is not overdue while the host runs any.
    fn step_if_overdue(&mut self) -> bool {
        let grace = self.schedule.grace();
        let is_attended = self.schedule.is_erratic() && self.host_ran_at.is_some_and(|then| then.elapsed() < grace);
        !is_attended && self.pick(grace).map(|stream| self.run_head(stream)).is_some()
    }

    /// A stream whose next operation is ready, and was queued at least `age` ago.
    fn pick(&mut self, age: Duration) -> Option<SimStreamId> {
        let now = Instant::now();
        let ready = self.busy.iter().filter_map(|&id| Some((id, self.pace_if_ready(&self.streams[&id], now, age)?)));
        let ready: SmallVec<[_; 8]> = ready.collect();
        self.schedule.pick(&ready)
    }

    fn pace_if_ready(&self, stream: &SimStream, now: Instant, age: Duration) -> Option<Pace> {
        let (head, held) = (stream.queue.front().filter(|head| now - head.queued_at >= age)?, now - stream.head_since);
        let is_ready = match &head.operation {
            Operation::Work(work) => match work.hold {
                Hold::None => true,
                // The host's clock must have no say in a schedule that is to replay.
                Hold::Delay(_) if self.schedule.is_erratic() => return Some(stream.pace.asleep()),
                Hold::Delay(delay) => held >= delay,
                Hold::Gate { released, bound } => held >= bound || self.is_open(Extent { start: released, bytes: 4 }),
            },
            Operation::Wait(record) => record.get().is_some(),
            Operation::Record(_) | Operation::PoolFree(_) => true,
        };
        is_ready.then_some(stream.pace)
    }

    /// A gate whose word has gone counts as open, so that its work runs and faults.
    fn is_open(&self, word: Extent) -> bool {
        // SAFETY: the word is mapped and aligned, and the host writes it atomically.
        !self.space.is_mapped(word)
            || unsafe { AtomicU32::from_ptr(host_address(word.start).as_ptr()) }.load(Ordering::SeqCst) != 0
    }

    fn run_head(&mut self, id: SimStreamId) {
        let stream = self.streams.get_mut(&id).expect("a busy stream exists");
        let Queued { operation, issued, .. } = stream.queue.pop_front().expect("a busy stream has work");
        stream.clock = stream.clock.max(issued);
        let mut outcome = Ok(());
        match operation {
            Operation::Work(work) => {
                stream.clock += work.cost;
                stream.clock += match work.hold {
                    Hold::None => Duration::ZERO,
                    Hold::Delay(delay) => delay,
                    Hold::Gate { bound, .. } => bound.min(stream.head_since.elapsed()),
                };
                outcome = self.run_job(&work);
            }
            Operation::Record(record) => _ = record.set(stream.clock),
            Operation::Wait(record) => stream.clock = stream.clock.max(*record.wait()),
            Operation::PoolFree(address) => _ = self.space.free(address),
        }
        self.advance(id);
        if let Err(fault) = outcome {
            self.fault(id.device, fault);
        }
    }

    fn advance(&mut self, id: SimStreamId) {
        let stream = self.streams.get_mut(&id).expect("a busy stream exists");
        stream.head_since = Instant::now();
        if stream.queue.is_empty() {
            self.busy.retain(|&busy| busy != id);
            if stream.destroyed {
                self.streams.remove(&id);
            }
        }
    }

    fn run_job(&self, Work { origin, accesses, job, .. }: &Work) -> Result<(), Fault> {
        let Origin { stream, caller, .. } = origin;
        if let Some((range, _)) = accesses.iter().find(|(range, _)| !self.space.is_mapped(*range)) {
            let (start, end) = (range.start, range.end());
            let cause = format!("the work queued on {stream} at {caller} touched {start}..{end}, which is not mapped");
            return Err(Fault { cause, report: None });
        }
        match job {
            Job::Copy { source, target, contents } => {
                let [from, to] = [source, target].map(|end| host_address(end.start).as_ptr::<u8>());
                // SAFETY: both ends are mapped, and tracking keeps the host off them.
                unsafe { from.copy_to(to, source.bytes) };
                contents.iter().for_each(|[theirs, ours]| ours.copy(*target, (theirs, *source), *origin));
                Ok(())
            }
            Job::Kernel(kernel) => {
                // SAFETY: likewise for its operands, and all other work waits for the lock that this holds.
                let (fate, report) = match catch_unwind(AssertUnwindSafe(|| unsafe { kernel.run(&self.space) })) {
                    Ok(Ok(())) => return Ok(()),
                    Ok(Err(report)) => (format!("has a bug\n{report}"), Some(report)),
                    Err(panic) => (format!("panicked: {}", panic_message(&*panic)), None),
                };
                Err(Fault { cause: format!("the kernel launched on {stream} at {caller} {fate}"), report })
            }
        }
    }
}
