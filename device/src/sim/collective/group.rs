//! Gathers the 128 threads of each operation that a group makes together.

use super::waits::{Wait, Waits};
use crate::backend::position::Thread;
use crate::backend::report::{Finding, KernelBug, KernelReport, Site};

const ADVICE: &str =
    "let all 128 threads of a group make the same calls on the same tiles, and branch only on what they all agree on";

/// Threads take part in one operation if they make it at the same line, with the same operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupCall {
    Barrier,
    /// Any of `wgmma`'s instructions, with the descriptors that it has.
    Product([u32; 2]),
}

/// One group of a block.
#[derive(Clone, Default)]
pub struct Group {
    /// How many threads are in its operation, whether any gave a true predicate, and the first to come.
    arrived: u32,
    any: bool,
    first: Thread,
    /// What `any` was when it last ended. Each thread reads that before it can end again.
    pub result: bool,
}

impl GroupCall {
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "its group's barrier",
            Self::Product(_) => "a product",
        }
    }
}

impl Group {
    /// Returns whether `me` was the last, which ends every thread's wait.
    #[inline]
    pub fn arrive(
        &mut self,
        waits: &mut Waits,
        me: Thread,
        call: GroupCall,
        predicate: bool,
        site: Site,
    ) -> Finding<bool> {
        waits.set(me, Some((Wait::Group(call), site)));
        if self.arrived == 0 {
            self.first = me;
        }
        let is_elsewhere = waits.is_elsewhere(self.first, site);
        if is_elsewhere || waits.of(self.first) != Some(Wait::Group(call)) {
            let problem =
                if is_elsewhere { "one group waits at two places" } else { "one group multiplies two pairs of tiles" };
            return Err(waits.describe(KernelBug::DivergentGroup.report(problem, ADVICE), [self.first, me]));
        }
        (self.arrived, self.any) = (self.arrived + 1, self.any | predicate);
        let is_last = self.arrived == crate::tile::GROUP_THREADS;
        if is_last {
            *self = Self { result: self.any, ..Self::default() };
            me.group_members().for_each(|thread| waits.set(thread, None));
        }
        Ok(is_last)
    }

    /// For a block whose every thread waits or has ended. None unless some wait here.
    pub fn report_stuck(&self, waits: &Waits) -> Option<Box<KernelReport>> {
        (self.arrived > 0).then(|| {
            let problem = format!("only {} of a group's 128 threads reach it", self.arrived);
            let mut present = self.first.group_members().filter(|thread| thread.index() < waits.0.len());
            let absent = present.find(|&thread| waits.of(thread) != waits.of(self.first));
            waits.describe(KernelBug::DivergentGroup.report(problem, ADVICE), [self.first].into_iter().chain(absent))
        })
    }
}
