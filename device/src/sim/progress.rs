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
    /// An atomic that changed nothing, or a look at the clock. It takes 64, or fewer if they are of one word.
    Poll = 1 << 14,
    Sleep = 1 << 17,
}

const PATIENCE: u32 = 1 << 20;
/// What a round takes, in which every thread spins, at least and at most.
const ROUND_NANOS: (u64, u64) = (1000, 1_000_000_000);
/// As on a GPU.
const LONGEST_SLEEP_NANOS: u64 = 1_000_000;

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
    /// The least that any thread which has spun since then asked to sleep for.
    slept: Cell<Option<u64>>,
}

/// A number that counts only while there has been no more progress.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    advances: u64,
    count: u64,
}

/// The word that a thread polled last, and how often in a row.
#[derive(Clone, Copy, Default)]
pub struct Polls {
    address: usize,
    count: Tally,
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

    #[inline]
    pub fn is_repeated(&self, polls: Polls) -> bool {
        self.still_counting(polls.count) > 1
    }

    /// Every thread that can run has spun. Returns whether there was no progress in that round.
    ///
    /// After `unhurried_steps` with none, each round is an eighth longer than the last, so any wait for the clock is soon over.
    pub fn pass_time(&self, unhurried_steps: u64) -> bool {
        let (last, steps) =
            (self.still_counting(self.round.get()), self.still_counting(self.others.get()) + self.steps.get());
        let grown = if steps > unhurried_steps { last + last / 8 } else { 0 };
        let nanos = grown.max(self.slept.take().unwrap_or(0)).clamp(ROUND_NANOS.0, ROUND_NANOS.1);
        self.round.set(self.counted(nanos));
        self.nanos.update(|now| now + nanos);
        last > 0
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
        if self.is_out_of_patience(sign, site) {
            self.spin_for(0);
        }
    }

    /// An atomic that left the word at `address` as it was. A thread that keeps to one word gives way at once, and then ever less often.
    pub fn poll(&self, address: usize, site: Site) {
        let Polls { address: last, count } = self.polls().get();
        let count = 1 + if last == address { self.progress.still_counting(count) } else { 0 };
        self.polls().set(Polls { address, count: self.progress.counted(count) });
        if self.is_out_of_patience(Idling::Poll, site) || count > 1 && count.is_power_of_two() {
            self.spin_for(0);
        }
    }

    #[inline]
    fn is_out_of_patience(&self, sign: Idling, site: Site) -> bool {
        self.step(site);
        self.progress.idling.update(|idling| idling + sign as u32);
        self.progress.idling.get() >= PATIENCE
    }

    fn spin_for(&self, nanos: u64) {
        self.progress.stop_idling();
        self.progress.slept.update(|least| Some(least.unwrap_or(nanos).min(nanos)));
        self.spin();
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
        if run.is_out_of_patience(Idling::Sleep, site) {
            run.spin_for(LONGEST_SLEEP_NANOS.min(nanos.into()));
        }
    };
    Run::try_with(sleep).unwrap_or_else(|| std::thread::sleep(Duration::from_nanos(nanos.into())));
}
