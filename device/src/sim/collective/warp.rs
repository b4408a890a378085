//! Gathers the lanes of each warp operation, and checks their masks.

use super::operation::{Call, Lane, Operation};
use super::waits::{Wait, Waits};
use crate::backend::config::{Launch, POISON};
use crate::backend::position::Thread;
use crate::backend::report::{Finding, KernelBug, KernelReport, Site, ThreadAction};

/// The warps of one block.
#[derive(Default)]
pub struct Warps {
    /// By thread.
    pub lanes: Vec<Lane>,
    /// For each warp, the calls that some lanes have made, each with those lanes.
    begun: Vec<Vec<(Call, u32)>>,
}

impl Warps {
    pub fn new(threads: usize) -> Self {
        Self { lanes: vec![Lane::default(); threads], begun: vec![Vec::new(); threads.div_ceil(32)] }
    }

    /// `me` has put its operands in `lanes`. If it was the last, returns the mask of the lanes whose wait has ended.
    #[inline]
    pub fn arrive(
        &mut self,
        waits: &mut Waits,
        me: Thread,
        call: Call,
        site: Site,
        launch: &Launch<'_>,
    ) -> Finding<Option<u32>> {
        waits.set(me, Some((Wait::Warp(call), site)));
        // A GPU passes over lanes that do not exist, as long as none of them is read.
        let (expected, source) = (call.mask & self.present(me), self.lanes[me.index()].source);
        if call.mask >> me.lane() & 1 == 0 {
            return Err(wrong_mask(waits, format!("leaves out lane {}, which makes the call", me.lane()), &[me]));
        }
        if (call.mask & !expected) >> source & 1 == 1 {
            let fault = format!("names lane {source}, which this warp lacks, and it is read");
            return Err(wrong_mask(waits, fault, &[me]));
        }

        let begun = &mut self.begun[me.warp()];
        let index = begun.iter().position(|(other, _)| *other == call).unwrap_or_else(|| {
            begun.push((call, 0));
            begun.len() - 1
        });
        let arrived = &mut begun[index].1;
        if call.operation == Operation::Mma
            && let Some(earlier) = me.lanes(*arrived).next().filter(|&earlier| waits.is_elsewhere(earlier, site))
        {
            let advice = "make one call outside the branch, and let the branch pick only its operands";
            let report = KernelBug::DivergentWarp.report("one warp makes an `mma` at two places", advice);
            return Err(waits.describe(report, [earlier, me]));
        }
        *arrived |= 1 << me.lane();
        if *arrived != expected {
            return Ok(None);
        }

        begun.swap_remove(index);
        let absent = |lane, source| read_absent_lane(launch, waits, me.beside(lane), source);
        call.operation.compute(expected, &mut self.lanes[me.warp() * 32..], absent);
        me.lanes(expected).for_each(|lane| waits.set(lane, None));
        Ok(Some(expected))
    }

    /// Answers the threads that have asked which lanes are with them, and returns whether there were any. `wake` is given a
    /// thread of each group, and the group's mask.
    pub fn answer_active_lanes(&mut self, waits: &mut Waits, mut wake: impl FnMut(Thread, u32)) -> bool {
        let mut has_answered = false;
        for thread in Thread::all(self.lanes.len()) {
            let wait @ Some((Wait::ActiveLanes, _)) = waits.0[thread.index()] else { continue };
            let together = thread.lanes(self.present(thread)).filter(|lane| waits.0[lane.index()] == wait);
            let mask = together.fold(0, |mask, lane| mask | 1 << lane.lane());
            for lane in thread.lanes(mask) {
                self.lanes[lane.index()].result = mask;
                waits.set(lane, None);
            }
            wake(thread, mask);
            has_answered = true;
        }
        has_answered
    }

    /// For a block whose every thread waits or has ended. None unless one waits in a warp operation.
    pub fn report_stuck(&self, waits: &Waits) -> Option<Box<KernelReport>> {
        waits.all().find_map(|(thread, wait)| {
            let Wait::Warp(Call { mask, .. }) = wait else { return None };
            // A lane that waits for an mbarrier may be on its way.
            let is_absent =
                |&lane: &Thread| waits.of(lane) != Some(wait) && !matches!(waits.of(lane), Some(Wait::Phase(..)));
            let absent = thread.lanes(mask & self.present(thread)).find(is_absent)?;
            let fault = format!("{mask:#010x} names lane {}, which never arrives", absent.lane());
            Some(wrong_mask(waits, fault, &[thread, absent]))
        })
    }

    /// The lanes that exist in the warp of `thread`.
    fn present(&self, thread: Thread) -> u32 {
        u32::MAX >> 32usize.saturating_sub(self.lanes.len() - thread.warp() * 32)
    }
}

#[cold]
fn wrong_mask(waits: &Waits, fault: String, threads: &[Thread]) -> Box<KernelReport> {
    let advice = "let every lane of the mask make the call, those with no work too; or name only the lanes that do, with a \
                  `ballot` before the branch or with `Lanes::present`";
    waits.describe(KernelBug::WrongMask.report(format!("the mask {fault}"), advice), threads.iter().copied())
}

/// The bytes that `thread` gets from a lane outside its shuffle's mask.
#[cold]
fn read_absent_lane(launch: &Launch<'_>, waits: &Waits, thread: Thread, source: u32) -> u8 {
    launch.absent_lane.map_or(POISON, |value_for| {
        let action = format!("reads lane {source}");
        value_for(ThreadAction { id: thread.in_running_block(), action, at: waits.line_of(thread) })
    })
}
