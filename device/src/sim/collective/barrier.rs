//! A block's barrier.

use super::waits::{Wait, Waits};
use crate::backend::position::Thread;
use crate::backend::report::{Finding, KernelBug, KernelReport, Site};

const ADVICE: &str = "move the barrier out of the branch or the uneven loop, and let no thread return before it";

#[derive(Default)]
pub struct Barrier {
    /// How many threads are at it, how many of them gave a true predicate, and the first to come.
    arrived: usize,
    count: u32,
    first: Thread,
    /// The count when it last opened. Each thread reads that before it can open again.
    pub result: u32,
}

impl Barrier {
    /// Returns whether `me` was the last, which ends every thread's wait.
    #[inline]
    pub fn arrive(&mut self, waits: &mut Waits, me: Thread, predicate: bool, site: Site) -> Finding<bool> {
        waits.set(me, Some((Wait::Barrier, site)));
        if self.arrived == 0 {
            self.first = me;
        }
        if waits.is_elsewhere(self.first, site) {
            let report = KernelBug::DivergentBarrier.report("one block waits at two barriers", ADVICE);
            return Err(waits.describe(report, [self.first, me]));
        }
        self.arrived += 1;
        self.count += u32::from(predicate);
        let is_last = self.arrived == waits.0.len();
        if is_last {
            *self = Self { result: self.count, ..Self::default() };
            waits.0.fill(None);
        }
        Ok(is_last)
    }

    /// For a block whose every thread is here or has ended.
    pub fn report_stuck(&self, waits: &Waits) -> Box<KernelReport> {
        let problem = format!("only {} of a block's {} threads reach it", self.arrived, waits.0.len());
        let absent = Thread::all(waits.0.len()).find(|&thread| waits.of(thread).is_none());
        waits.describe(KernelBug::DivergentBarrier.report(problem, ADVICE), absent.into_iter().chain([self.first]))
    }
}
