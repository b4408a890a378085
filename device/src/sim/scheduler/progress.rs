//! Tells when a thread spins, keeps the launch's clock, and sees when a launch gets nowhere.
//!
//! A *step* is anything that the simulator sees a thread do. *Progress* is a thread's end, or a change to memory.

use crate::backend::config::Launch;

/// A sign that a thread may be waiting for another.
#[derive(Clone, Copy)]
pub enum Idling {
    /// Any loop reads cells, so it takes a million to make a spin.
    Read,
    /// An atomic that changed something, which a loop may yet undo. It takes 4,096.
    Change,
    /// An atomic that changed nothing, or a look at the clock. It takes 64.
    Poll,
    /// A poll that is a spin in itself; see [`Progress::poll`].
    RepeatedPoll,
    /// It takes 8.
    Sleep { nanos: u32 },
}

/// What the signs add up to in a spin.
const SPIN: u32 = 1 << 20;
/// What a round takes, in which every thread spins, at least and at most.
const ROUND_NANOS: (u64, u64) = (1000, 1_000_000_000);
/// As on a GPU.
const LONGEST_SLEEP_NANOS: u32 = 1_000_000;

/// A deadlock of many blocks is reported after this many steps in all, unless one block may take more.
const MOST_STEPS_IN_ALL: u64 = 100_000_000;

#[derive(Default)]
pub struct Progress {
    step_limit: u64,
    unhurried_steps: u64,
    /// How often there has been progress.
    advances: u64,
    /// The running block's steps since then, and how many it may take.
    steps: u64,
    allowed: u64,
    /// The steps of the other blocks.
    others: SinceProgress,
    /// The sum of the signs since a thread last ended or spun. A warp that spins together shares it.
    idling: u32,
    /// The clock.
    pub nanos: u64,
    /// How many nanoseconds the last round took.
    round: SinceProgress,
    /// The least that any thread which has spun since then asked to sleep for.
    slept: Option<u32>,
}

/// A number that falls to zero at the next progress.
#[derive(Clone, Copy, Default)]
pub struct SinceProgress {
    advances: u64,
    count: u64,
}

/// The word that a thread polled last, and how often in a row.
#[derive(Clone, Copy, Default)]
pub struct Polls {
    address: usize,
    count: SinceProgress,
}

impl Progress {
    pub fn new(launch: &Launch<'_>) -> Self {
        Self { step_limit: launch.step_limit, unhurried_steps: launch.unhurried_steps, ..Self::default() }
    }

    #[inline]
    pub fn advance(&mut self) {
        self.advances += 1;
        self.steps = 0;
    }

    #[inline]
    pub fn end_thread(&mut self) {
        self.advance();
        self.idling = 0;
    }

    /// Returns whether the step is within the limit.
    #[inline]
    pub fn step(&mut self) -> bool {
        self.steps += 1;
        self.steps <= self.allowed || self.is_allowed_after_progress()
    }

    /// Progress gives back the steps that other blocks had used, and `advance` is too hot to count them again.
    #[cold]
    fn is_allowed_after_progress(&mut self) -> bool {
        let own = self.pause_block();
        self.enter_block(own);
        self.steps <= self.allowed
    }

    /// Returns whether the thread is now taken to spin.
    #[inline(always)]
    pub fn idle(&mut self, sign: Idling) -> bool {
        let (weight, nanos) = match sign {
            Idling::Read => (1, 0),
            Idling::Change => (SPIN / 4096, 0),
            Idling::Poll => (SPIN / 64, 0),
            Idling::RepeatedPoll => (SPIN, 0),
            Idling::Sleep { nanos } => (SPIN / 8, nanos.min(LONGEST_SLEEP_NANOS)),
        };
        self.idling += weight;
        let is_spinning = self.idling >= SPIN;
        if is_spinning {
            self.idling = 0;
            self.slept = Some(self.slept.unwrap_or(nanos).min(nanos));
        }
        is_spinning
    }

    /// Notes an atomic that left the word at `address` as it was. A thread that keeps to one word yields at once, and then ever
    /// less often.
    pub fn poll(&self, polls: &mut Polls, address: usize) -> Idling {
        let count = 1 + if polls.address == address { self.read(polls.count) } else { 0 };
        *polls = Polls { address, count: self.since_progress(count) };
        if count > 1 && count.is_power_of_two() { Idling::RepeatedPoll } else { Idling::Poll }
    }

    #[inline]
    pub fn is_repeated(&self, polls: Polls) -> bool {
        self.read(polls.count) > 1
    }

    /// Each block has the step limit to itself, so that a limit means the same however many are resident.
    pub fn enter_block(&mut self, own: SinceProgress) {
        self.steps = self.read(own);
        let others = self.read(self.others) - self.steps;
        self.others = self.since_progress(others);
        self.allowed = self.step_limit.min(self.step_limit.max(MOST_STEPS_IN_ALL).saturating_sub(others));
    }

    /// Returns the block's steps, for `enter_block`.
    pub fn pause_block(&mut self) -> SinceProgress {
        self.others = self.since_progress(self.read(self.others) + self.steps);
        self.since_progress(self.steps)
    }

    /// Every thread that can run has spun. Returns whether there was no progress in that round.
    ///
    /// After `unhurried_steps` with none, each round is an eighth longer than the last, so any wait for the clock is soon over.
    pub fn pass_time(&mut self) -> bool {
        let last = self.read(self.round);
        let grown = if self.read(self.others) + self.steps > self.unhurried_steps { last + last / 8 } else { 0 };
        let nanos = grown.max(self.slept.take().unwrap_or(0).into()).clamp(ROUND_NANOS.0, ROUND_NANOS.1);
        self.round = self.since_progress(nanos);
        self.nanos += nanos;
        last > 0
    }

    fn since_progress(&self, count: u64) -> SinceProgress {
        SinceProgress { advances: self.advances, count }
    }

    fn read(&self, SinceProgress { advances, count }: SinceProgress) -> u64 {
        if advances == self.advances { count } else { 0 }
    }
}
