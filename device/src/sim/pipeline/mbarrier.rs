//! An mbarrier: its arrivals, the bytes that it expects, and its phases.

use std::fmt;

use crate::backend::position::Thread;
use crate::backend::report::{Finding, KernelBug, Site, SourceLine};

#[derive(Default)]
pub struct Mbarrier {
    /// How many arrivals a phase takes.
    count: u32,
    /// How many phases have ended.
    pub ended: u64,
    phase: Phase,
    /// The threads that wait for the present phase.
    pub waiting: Vec<Thread>,
    /// A load of an earlier phase that no thread has waited for, or else one of this phase.
    pub unawaited_load: Option<(Thread, Site)>,
}

#[derive(Default)]
struct Phase {
    arrivals: u32,
    expected: Bytes,
    loaded: Bytes,
}

/// A total, and who last added to it.
#[derive(Default)]
struct Bytes(u64, Option<(Thread, Site)>);

impl Mbarrier {
    pub fn new(count: u32) -> Self {
        Self { count, ..Self::default() }
    }

    pub fn arrive(&mut self, thread: Thread, expected_bytes: Option<u32>, site: Site) {
        self.phase.arrivals += 1;
        if let Some(bytes) = expected_bytes {
            self.phase.expected = Bytes(self.phase.expected.0 + u64::from(bytes), Some((thread, site)));
        }
    }

    pub fn add_load(&mut self, thread: Thread, bytes: u32, site: Site) {
        self.phase.loaded = Bytes(self.phase.loaded.0 + u64::from(bytes), Some((thread, site)));
        self.unawaited_load.get_or_insert((thread, site));
    }

    pub fn has_all_arrivals(&self) -> bool {
        self.phase.arrivals == self.count
    }

    /// Whether the phase ends once its loads have landed. With more bytes than it expects, it ends before then.
    pub fn can_end(&self) -> bool {
        self.has_all_arrivals() && self.phase.loaded.0 >= self.phase.expected.0
    }

    pub fn has_loads(&self) -> bool {
        self.phase.loaded.0 > 0
    }

    /// Fails if the phase has all its arrivals, and they expect other bytes than are loaded.
    pub fn check_bytes(&self, number: u8) -> Finding {
        let Phase { expected, loaded, .. } = &self.phase;
        if !self.has_all_arrivals() || expected.0 == loaded.0 {
            return Ok(());
        }
        let outcome =
            if loaded.0 > expected.0 { "so it can end before they have all arrived" } else { "so it never ends" };
        let problem = format!(
            "a phase of mbarrier {number} expects {} bytes, and {} are loaded, {outcome}",
            expected.0, loaded.0
        );
        let advice = "expect the bytes of every box in full, with those that lie beyond the matrix";
        let actions = [(expected.1, "says how many"), (loaded.1, "loads the last of them")];
        Err(actions.into_iter().fold(KernelBug::WrongByteCount.report(problem, advice), |report, (who, action)| {
            match who {
                Some((thread, site)) => report.with(thread.in_running_block(), action, SourceLine::of(site)),
                None => report,
            }
        }))
    }

    /// Returns the threads that were waiting.
    pub fn end_phase(&mut self) -> Vec<Thread> {
        (self.ended, self.phase) = (self.ended + 1, Phase::default());
        std::mem::take(&mut self.waiting)
    }

    pub fn is_over(&self, parity: u32) -> bool {
        self.ended % 2 != u64::from(parity)
    }

    /// Notes that a thread has seen the end of the last phase.
    pub fn note_awaited(&mut self) {
        self.unawaited_load = self.phase.loaded.1;
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "has had {} of {} arrivals in its phase {}", self.phase.arrivals, self.count, self.ended)
    }
}
