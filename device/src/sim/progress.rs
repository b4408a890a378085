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

#[derive(Default)]
pub struct Progress {
    steps: Cell<u64>,
    /// Since a thread last ended or spun. A warp that spins together takes many turns over it.
    idling: Cell<u32>,
    nanos: Cell<u64>,
}

impl Progress {
    #[inline]
    pub fn advance(&self) {
        self.steps.set(0);
    }

    #[inline]
    pub fn stop_idling(&self) {
        self.idling.set(0);
    }

    /// Every thread that can run has spun. Time grows by an eighth, so any wait is over in a few hundred rounds.
    pub fn pass_time(&self) {
        self.nanos.update(|nanos| nanos.saturating_add((nanos / 8).max(1000)));
    }
}

impl Run<'_> {
    #[inline]
    pub fn step(&self, site: Site) {
        self.progress.steps.update(|steps| steps + 1);
        if self.progress.steps.get() > self.launch.step_limit {
            self.give_up(site);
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
    fn give_up(&self, site: Site) -> ! {
        let problem = format!("in {} steps, no thread has ended and no memory has changed", self.launch.step_limit);
        let advice = "see what the loop waits for; a block must not wait for a later one, which may not have started. \
                      If the kernel is only slow, raise `SimulationOptions::step_limit`";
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
    Run::try_with(|run| run.idle(Idling::Sleep, site))
        .unwrap_or_else(|| std::thread::sleep(Duration::from_nanos(nanos.into())));
}
