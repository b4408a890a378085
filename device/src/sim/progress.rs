//! Threads that spin: letting the others run, passing time, and giving up on a launch that gets nowhere.
//!
//! A *step* is anything that the simulator sees a thread do. *Progress* is a thread's end, or a change to memory.

use std::cell::Cell;
use std::panic::Location;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::launch::{Run, Site};
use super::report::{KernelBug, SourceLine};

/// A sign that a thread may be waiting for another, as its share of what makes the thread give way.
#[derive(Clone, Copy)]
pub enum Idling {
    /// Any loop reads cells, so it takes a million.
    Read = 1,
    /// An atomic that changed something, which a loop may yet undo. It takes 4,096.
    Change = 1 << 8,
    /// An atomic that changed nothing, or a look at the clock. It takes 64.
    Poll = 1 << 14,
    Sleep = 1 << 17,
}

const PATIENCE: u32 = 1 << 20;
const ROUND_NANOS: u64 = 1000;

/// A deadlock of many blocks is reported after this many steps in all, unless one block may take more.
const MOST_STEPS_IN_ALL: u64 = 100_000_000;

#[derive(Default)]
pub struct Progress {
    /// How often there has been any.
    advances: Cell<u64>,
    /// The running block's steps since then, and how many it may take.
    steps: Cell<u64>,
    allowed: Cell<u64>,
    /// The steps of the other blocks.
    others: Cell<Tally>,
    /// Since a thread last ended or spun. A warp that spins together takes many turns over it.
    idling: Cell<u32>,
    nanos: Cell<u64>,
    /// The nanoseconds that passed last.
    round: Cell<Tally>,
}

/// A number that counts only while there has been no more progress.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    advances: u64,
    count: u64,
}

impl Progress {
    #[inline]
    pub fn advance(&self) {
        self.advances.update(|advances| advances + 1);
        self.steps.set(0);
    }

    /// Each block has `limit` to itself, so that a limit means the same however many are resident.
    pub fn enter_block(&self, own: Tally, limit: u64) {
        let own = self.still_counting(own);
        let others = self.still_counting(self.others.get()) - own;
        self.others.set(self.counted(others));
        self.steps.set(own);
        self.allowed.set(limit.min(limit.max(MOST_STEPS_IN_ALL).saturating_sub(others)));
    }

    pub fn leave_block(&self) -> Tally {
        self.others.update(|others| self.counted(self.still_counting(others) + self.steps.get()));
        self.counted(self.steps.get())
    }

    fn counted(&self, count: u64) -> Tally {
        Tally { advances: self.advances.get(), count }
    }

    fn still_counting(&self, Tally { advances, count }: Tally) -> u64 {
        if advances == self.advances.get() { count } else { 0 }
    }

    #[inline]
    pub fn stop_idling(&self) {
        self.idling.set(0);
    }

    /// Every thread that can run has spun. While there is no progress, each such round is an eighth longer than the last, so any
    /// wait for the clock is over in a few hundred. A wait for other threads takes little time, and outlasts no timeout.
    pub fn pass_time(&self) {
        let last = self.still_counting(self.round.get());
        let nanos = last.saturating_add(last / 8).max(ROUND_NANOS);
        self.round.set(self.counted(nanos));
        self.nanos.update(|now| now.saturating_add(nanos));
    }
}

impl Run<'_> {
    #[inline]
    pub fn step(&self, site: Site) {
        self.check_stack();
        self.progress.steps.update(|steps| steps + 1);
        if self.progress.steps.get() > self.progress.allowed.get() {
            self.give_up_unless_progressed(site);
        }
    }

    /// A step that may be a part of a spin.
    #[inline]
    pub fn idle(&self, sign: Idling, site: Site) {
        self.step(site);
        self.progress.idling.update(|idling| idling + sign as u32);
        if self.progress.idling.get() >= PATIENCE {
            self.spin();
        }
    }

    #[cold]
    fn give_up_unless_progressed(&self, site: Site) {
        let (limit, progress) = (self.launch.step_limit, &self.progress);
        progress.enter_block(progress.leave_block(), limit);
        if progress.steps.get() <= progress.allowed.get() {
            return;
        }
        let stalled = format!("in {limit} steps, no thread has ended and no memory has changed");
        let (problem, advice) = match self.grid.borrow().census() {
            (_, 0) => (
                stalled,
                "see what the loop waits for. If the kernel is only slow, raise `SimulationOptions::step_limit`",
            ),
            (resident, pending) => (
                format!(
                    "deadlock: {resident} blocks are resident, and {pending} more cannot begin until one ends; {stalled}"
                ),
                "let a block wait only for earlier ones, or launch no more than are resident at once, which \
                 `SimulationOptions::multiprocessors` sets. If the kernel is only slow, raise `SimulationOptions::step_limit`",
            ),
        };
        let report =
            self.report(KernelBug::NoProgress, problem, advice).with(self.me(), "is in a loop", SourceLine::of(site));
        self.stop(self.name_a_waiter(report))
    }
}

/// For a change to memory that is made unseen.
#[inline]
pub fn note_progress() {
    Run::try_with(|run| run.progress.advance());
}

#[track_caller]
pub fn clock() -> u64 {
    global_timer()
}

/// Outside a launch, it is real time.
#[track_caller]
pub fn global_timer() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let site = Location::caller();
    let simulated = Run::try_with(|run| {
        run.idle(Idling::Poll, site);
        run.progress.nanos.get()
    });
    simulated.unwrap_or_else(|| START.elapsed().as_nanos() as u64)
}

#[track_caller]
pub fn nanosleep(nanos: u32) {
    let site = Location::caller();
    let sleep = |run: &Run<'_>| {
        run.step_aside();
        run.idle(Idling::Sleep, site);
    };
    Run::try_with(sleep).unwrap_or_else(|| std::thread::sleep(Duration::from_nanos(nanos.into())));
}
