//! Runs queued operations, one at a time, picking among the ready streams by the seed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::agenda::{Record, SimStreamId};
use super::machine::{Background, Fault, Job, Machine, Operation, Queued, State, Work};
use super::space::{host_address, is_pinned};
use crate::driver::{Extent, Hold, Origin};
use crate::error::panic_message;

const BACKGROUND_PERIOD: Duration = Duration::from_millis(1);

/// The machine's lock is not fair, so the background thread rests after this much work, or a host's call would wait for it all.
const BACKGROUND_SHIFT: Duration = Duration::from_millis(10);

/// While the host is queueing work, the background thread leaves it the machine, unless some has waited this long.
const GRACE_WHILE_QUEUEING: Duration = Duration::from_millis(50);

impl Machine {
    pub(super) fn enqueue(self: &Arc<Self>, state: &mut State, id: SimStreamId, operation: Operation) {
        let queued = Queued { operation, queued_at: Instant::now(), issued: state.now };
        state.host_queued_at = Some(queued.queued_at);
        let stream = state.streams.get_mut(&id).expect("a live stream is listed");
        stream.queue.push_back(queued);
        if stream.queue.len() == 1 {
            state.advance(id);
            self.stir(state);
        }
    }

    /// Has the background thread watch work that may have become ready.
    pub(super) fn stir(self: &Arc<Self>, state: &mut State) {
        match std::mem::replace(&mut state.background, Background::Watching) {
            // loom would not know of this thread, and its tests ask for all that they need.
            Background::Gone if !cfg!(loom) => {
                let (machine, thread) = (self.clone(), thread::Builder::new().name("tidegate-sim".into()));
                // If no thread can be had, queries still run the work.
                if thread.spawn(move || machine.run_in_background()).is_err() {
                    state.background = Background::Gone;
                }
            }
            Background::Asleep => self.stirred.notify_all(),
            Background::Gone | Background::Watching => {}
        }
    }

    /// A record that finishes with all the work that `device` has now. It is made on a stream of its own,
    /// which waits for every other.
    pub(super) fn record_on_device(self: &Arc<Self>, state: &mut State, device: usize) -> Record {
        let (gatherer, all) = (state.open_stream(device), Record::default());
        let busy = state.streams.iter().filter(|(id, stream)| id.device == device && !stream.queue.is_empty());
        let busy: Vec<_> = busy.map(|(&id, _)| id).collect();
        for stream in busy {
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
            let began = Instant::now();
            while self.state.lock().step_if_overdue() && began.elapsed() < BACKGROUND_SHIFT {}
            let mut state = self.state.lock();
            match state.agenda.next_alarm() {
                _ if !state.agenda.ready.is_empty() => {}
                Some(alarm) => {
                    state.background = Background::Asleep;
                    let nap = alarm.saturating_duration_since(Instant::now()).saturating_sub(BACKGROUND_PERIOD);
                    self.stirred.wait_timeout(state, nap).background = Background::Watching;
                }
                None => return state.background = Background::Gone,
            }
        }
    }
}

impl State {
    /// Runs ready work until `record` is reached. Returns false if all the remaining work is held first.
    pub fn run_until(&mut self, record: &Record) -> bool {
        while record.get().is_none() {
            let Some(place) = self.pick() else { return false };
            self.run_for_host(place);
        }
        true
    }

    /// Runs what a query of `record` does: as `run_until`, unless the schedule gives up first.
    pub fn run_for_query(&mut self, record: &Record) {
        while record.get().is_none()
            && let Some(place) = self.pick()
            && !self.schedule.gives_up()
        {
            self.run_for_host(place);
        }
    }

    /// Runs what the schedule likes to when work has been queued.
    pub fn run_unasked(&mut self) {
        while self.schedule.runs_unasked()
            && let Some(place) = self.pick()
        {
            self.run_for_host(place);
        }
    }

    fn run_for_host(&mut self, place: usize) {
        self.run_head(place);
        self.host_ran_at = Some(Instant::now());
    }

    /// Work is not overdue while the host runs any: it may be leaving some behind on purpose.
    fn step_if_overdue(&mut self) -> bool {
        let (now, mut grace) = (Instant::now(), self.schedule.grace());
        if self.host_ran_at.is_some_and(|then| now - then < grace) {
            return false;
        }
        if self.host_queued_at.is_some_and(|then| now - then < BACKGROUND_PERIOD) {
            grace = grace.max(GRACE_WHILE_QUEUEING);
        }
        self.agenda.ring_alarms();
        let is_overdue = |(id, _): &_| now - self.streams[id].queue[0].queued_at >= grace;
        // The seed is drawn on only if something is to run.
        if !self.agenda.ready.iter().any(is_overdue) {
            return false;
        }
        let (ready, first) = (&self.agenda.ready, self.schedule.pick(&self.agenda.ready).unwrap_or(0));
        let place = (first..ready.len()).chain(0..first).find(|&place| is_overdue(&ready[place]));
        place.map(|place| self.run_head(place)).is_some()
    }

    /// The place among the ready streams of the one that goes next.
    fn pick(&mut self) -> Option<usize> {
        self.agenda.ring_alarms();
        self.schedule.pick(&self.agenda.ready)
    }

    /// A gate whose word has gone counts as open, so that its work runs and faults.
    fn is_open(&self, word: Extent) -> bool {
        // SAFETY: the word is mapped and aligned, and the host writes it atomically.
        !self.space.is_mapped(word)
            || unsafe { AtomicU32::from_ptr(host_address(word.start).as_ptr()) }.load(Ordering::SeqCst) != 0
    }

    fn run_head(&mut self, place: usize) {
        let (id, _) = self.agenda.ready.swap_remove(place);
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
                outcome = self.run_job(id.device, &work);
            }
            Operation::Record(record) => self.agenda.reach(&record, stream.clock),
            Operation::Wait(record) => stream.clock = stream.clock.max(*record.wait()),
            Operation::PoolFree(address) => _ = self.space.free(address),
        }
        self.advance(id);
        if let Err(fault) = outcome {
            self.fault(id.device, fault);
        }
    }

    /// Puts a stream on the agenda by the operation that has just come to its head.
    fn advance(&mut self, id: SimStreamId) {
        let now = Instant::now();
        self.streams.get_mut(&id).expect("a busy stream exists").head_since = now;
        let (stream, runner) = (&self.streams[&id], (id, self.streams[&id].pace));
        match stream.queue.front().map(|head| &head.operation) {
            None if stream.destroyed => _ = self.streams.remove(&id),
            None => {}
            Some(Operation::Work(work)) => match work.hold {
                // The host's clock must have no say in a schedule that is to replay.
                Hold::Delay(_) if self.schedule.is_erratic() => self.agenda.ready.push((id, stream.pace.asleep())),
                Hold::Delay(delay) => self.agenda.hold(runner, now + delay, None),
                Hold::Gate { released, bound } if !self.is_open(Extent { start: released, bytes: 4 }) => {
                    self.agenda.hold(runner, now + bound, Some(released));
                }
                Hold::None | Hold::Gate { .. } => self.agenda.ready.push(runner),
            },
            Some(Operation::Wait(record)) if record.get().is_none() => self.agenda.await_record(runner, record),
            Some(_) => self.agenda.ready.push(runner),
        }
    }

    fn run_job(&self, device: usize, Work { origin, accesses, job, .. }: &Work) -> Result<(), Fault> {
        let Origin { stream, caller, .. } = origin;
        // The driver itself takes a copy between devices through the host.
        let is_relayed =
            matches!(job, Job::Copy { source, target, .. } if !is_pinned(source.start) && !is_pinned(target.start));
        for &(range, access) in accesses {
            if let Some(objection) = self.space.objection(Some(device).filter(|_| !is_relayed), range, access) {
                let (start, end) = (range.start, range.end());
                let cause =
                    format!("the work queued on {stream} at {caller} touched {start}..{end}, which {objection}");
                return Err(Fault { cause, report: None });
            }
        }
        match job {
            Job::Copy { source, target, contents } => {
                let [from, to] = [source, target].map(|end| host_address(end.start).as_ptr::<u8>());
                // SAFETY: both ends are mapped, and tracking keeps the host off them.
                unsafe { from.copy_to(to, source.bytes) };
                contents.iter().for_each(|[theirs, ours]| ours.copy(*target, (theirs, *source), *origin));
                Ok(())
            }
            Job::Words(words) => {
                // SAFETY: likewise, and they are aligned.
                words
                    .iter()
                    .for_each(|&(address, value)| unsafe { host_address(address).as_ptr::<u32>().write(value) });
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
