//! Gives things back to the driver once the work that uses them has finished, so that `Drop` never
//! waits. Its thread runs only while it has jobs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::driver::Process;
use crate::error::{Error, Result};
use crate::primitives::{Mutex, sleep, spawn};
use crate::timeline::Points;

const PERIOD: Duration = Duration::from_micros(500);

/// How often a job is run before its error is taken as final.
const ATTEMPTS: u32 = 3;

struct Job {
    number: u64,
    after: Points,
    /// Run again if it fails, and dropped when it has succeeded or cannot.
    run: Box<dyn FnMut() -> Result<()> + Send>,
    failures: u32,
}

#[derive(Clone)]
pub struct Janitor {
    process: Process,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The jobs that the thread has not yet picked up.
    inbox: Vec<Job>,
    accepted: u64,
    /// The number of the oldest job that the thread has picked up and not finished.
    oldest_in_hand: Option<u64>,
    is_running: bool,
}

/// A place in the order of jobs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Receipt(u64);

impl Janitor {
    pub fn new(process: Process) -> Self {
        Self { process, state: Arc::default() }
    }

    /// Runs `job` on the janitor's thread when `after` has finished. The job may block.
    pub fn after(&self, after: Points, job: impl FnMut() -> Result<()> + Send + 'static) {
        if !self.process.is_current() {
            // The lock may be held by a thread that did not survive the fork.
            return std::mem::forget(job);
        }
        let mut state = self.state.lock();
        state.accepted += 1;
        let number = state.accepted;
        state.inbox.push(Job { number, after, run: Box::new(job), failures: 0 });
        self.start(&mut state);
    }

    /// As `after`, for a job that never blocks: it runs at once if it can.
    pub fn soon_after(&self, after: Points, mut job: impl FnMut() -> Result<()> + Send + 'static) {
        if !(self.process.is_current() && after.are_finished() && job().is_ok()) {
            self.after(after, job);
        }
    }

    /// Stands for every job accepted so far.
    pub fn receipt(&self) -> Receipt {
        Receipt(self.state.lock().accepted)
    }

    pub fn has_finished(&self, receipt: Receipt) -> bool {
        let mut state = self.state.lock();
        self.start(&mut state);
        let oldest = state.oldest_in_hand.or(state.inbox.first().map(|job| job.number));
        oldest.is_none_or(|oldest| oldest > receipt.0)
    }

    /// If no thread can be had, the jobs stay until the next call tries again.
    fn start(&self, state: &mut State) {
        if !state.is_running && !state.inbox.is_empty() {
            let janitor = self.clone();
            state.is_running = spawn("tidegate-janitor", move || janitor.run());
        }
    }

    fn run(&self) {
        let mut jobs = Vec::new();
        while self.exchange(&mut jobs) {
            let before = jobs.len();
            jobs.retain_mut(|job| !job.try_to_finish());
            if jobs.len() == before {
                sleep(PERIOD);
            }
        }
    }

    /// Picks up new jobs and reports on the old. Returns whether there are any.
    fn exchange(&self, jobs: &mut Vec<Job>) -> bool {
        let mut state = self.state.lock();
        jobs.append(&mut state.inbox);
        state.oldest_in_hand = jobs.first().map(|job| job.number);
        state.is_running = !jobs.is_empty();
        state.is_running
    }
}

impl Job {
    fn try_to_finish(&mut self) -> bool {
        self.after.retain(|point| !point.poll_over());
        if !self.after.is_empty() {
            return false;
        }
        // A job may drop something of the user's, and that may panic.
        match catch_unwind(AssertUnwindSafe(&mut self.run)) {
            // A capture will end.
            Ok(Err(Error::Capturing { .. })) => false,
            Ok(Err(error)) if !error.is_fatal() && self.failures + 1 < ATTEMPTS => {
                self.failures += 1;
                false
            }
            Ok(Err(error)) if !error.is_fatal() => {
                tracing::warn!(%error, "the driver would not take something back, so it is leaked");
                true
            }
            _ => true,
        }
    }
}
