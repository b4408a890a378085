//! What orders the copy engine's and `wgmma`'s accesses with the threads': mbarriers, waits for batches, and proxy fences.
//!
//! Such an access is stamped with the thread that started it, but clocks know it by its *unit*. So no barrier orders it, and only a
//! thread that has waited for the unit can pass on the news of its end.

use rustc_hash::FxHashMap;

use super::access::{Kind, Stamp};
use super::clock::{Budget, Clock, Key, Time};
use super::order::{Order, Resident, knowledge};
use crate::backend::position::Thread;
use crate::backend::report::{KernelBug, Site};

/// One block's.
#[derive(Default)]
pub struct Asynchronous {
    /// By number.
    mbarriers: Vec<Phases>,
    /// Each thread's last wait for each mbarrier.
    waits: FxHashMap<(u16, u8), Waited>,
    /// For each warp, a lane's clock, one that it acquired, and the result. The other lanes mostly do the same.
    last_joins: FxHashMap<usize, [Clock; 3]>,
    /// By thread, in order.
    fences: FxHashMap<u16, Vec<Fence>>,
}

/// What all of an mbarrier's arrivals have released, and what they had when its last phase ended.
#[derive(Default)]
struct Phases {
    arrived: Clock,
    ended: Clock,
}

struct Waited {
    /// How many phases had ended.
    phases: u64,
    /// The wait's line, unless one had ended since the wait before.
    is_stale: Option<Site>,
}

/// A proxy fence, and what came before it.
struct Fence {
    time: Time,
    known: Clock,
    barrier: Time,
}

impl Order {
    fn phases(&mut self, mbarrier: u8) -> &mut Phases {
        let all = &mut self.running.asynchronous.mbarriers;
        all.resize_with(all.len().max(usize::from(mbarrier) + 1), Phases::default);
        &mut all[usize::from(mbarrier)]
    }

    /// The joins here are within one block, so they have no need of the launch's budget.
    pub fn arrive(&mut self, thread: Thread, mbarrier: u8) {
        let (now, block, barrier) = (self.tick(), self.running.number, self.running.barrier);
        let known = knowledge(&mut self.running.threads, thread).known.clone();
        let arrived = &mut self.phases(mbarrier).arrived;
        arrived.join(&known, &mut Budget::default());
        arrived.learn(Key::of(block, Some(thread)), now);
        arrived.learn(Key::of(block, None), barrier);
    }

    pub fn end_phase(&mut self, mbarrier: u8) {
        let (now, loads) = (self.tick(), Key::of(self.running.number, Kind::LoadBox(mbarrier).unit(Thread(0))));
        let Phases { arrived, ended } = self.phases(mbarrier);
        arrived.learn(loads, now);
        ended.clone_from(arrived);
    }

    /// `thread` has seen that so many `phases` have ended.
    pub fn see_phase(&mut self, thread: Thread, mbarrier: u8, phases: u64, site: Site) {
        let ended = self.phases(mbarrier).ended.clone();
        let Resident { threads, asynchronous: Asynchronous { waits, last_joins, .. }, .. } = &mut self.running;
        let last = waits.entry((thread.0, mbarrier)).or_insert(Waited { phases: 0, is_stale: None });
        *last = Waited { phases, is_stale: (last.phases == phases).then_some(site) };

        let (known, [ours, theirs, joined]) =
            (&mut knowledge(threads, thread).known, last_joins.entry(thread.warp()).or_default());
        if !known.is_same(ours) || !ended.is_same(theirs) {
            (*ours, *theirs, *joined) = (known.clone(), ended, known.clone());
            joined.join(theirs, &mut Budget::default());
        }
        known.clone_from(joined);
    }

    /// `threads` have waited for what the unit of `kind` started for them before `time`.
    pub fn see_end(&mut self, threads: impl Iterator<Item = Thread>, kind: Kind, time: Time) {
        let (mut before, mut after) = (None, Clock::default());
        for thread in threads {
            let known = &mut knowledge(&mut self.running.threads, thread).known;
            if before.as_ref().is_none_or(|before| !known.is_same(before)) {
                (before, after) = (Some(known.clone()), known.clone());
                after.learn(Key::of(self.running.number, kind.unit(thread)), time);
            }
            known.clone_from(&after);
        }
    }

    pub fn fence_proxy(&mut self, thread: Thread) {
        let (time, Resident { barrier, threads, asynchronous, .. }) = (self.tick(), &mut self.running);
        let fence = Fence { time, known: knowledge(threads, thread).known.clone(), barrier: *barrier };
        asynchronous.fences.entry(thread.0).or_default().push(fence);
    }

    /// Whether a proxy fence, in any thread, comes after a thread's `earlier` access and before what `thread` starts next.
    pub(super) fn is_fenced(&self, earlier: &Stamp, thread: Thread) -> bool {
        let has_one = |(&fencer, fences): (&u16, &Vec<Fence>)| {
            let (block, fencer) = (self.running.number, Thread(fencer));
            let later = fences[fences.partition_point(|fence| fence.time <= earlier.time)..].iter();
            let mut known = later.take_while(|fence| {
                self.precedes(&Stamp { block, thread: fencer, time: fence.time, ..*earlier }, thread)
            });
            known.any(|fence| {
                earlier.block == block && (earlier.thread == fencer || earlier.time < fence.barrier)
                    || fence.known.covers(earlier.block, earlier.thread, earlier.time)
            })
        };
        let fences = &self.running.asynchronous.fences;
        fences.get_key_value(&earlier.thread.0).is_some_and(has_one) || fences.iter().any(has_one)
    }

    /// What is wrong with two accesses that race, if either is asynchronous and in shared memory.
    pub(super) fn diagnose(&self, earlier: &Stamp, later: &Stamp, is_written: bool) -> Diagnosis {
        let stale_wait =
            |reader: &Stamp, mbarrier| self.running.asynchronous.waits.get(&(reader.thread.0, mbarrier))?.is_stale;
        let (load, other) = if matches!(later.kind, Kind::LoadBox(_)) { (later, earlier) } else { (earlier, later) };
        let is_ordered = self.precedes(earlier, later.thread);
        let (bug, problem, advice) = match load.kind {
            _ if is_ordered => (
                KernelBug::MissingProxyFence,
                "no proxy fence comes between these two accesses to",
                "call `fence_proxy` after a thread's own accesses, and before the barrier that hands the memory on",
            ),
            Kind::LoadBox(mbarrier) if other.kind.reads() && stale_wait(other, mbarrier).is_some() => {
                let advice = "wait for parity 0 the first time, and flip it each time round the ring";
                let problem =
                    "a wait returned for a phase that was over already, so nothing orders these two accesses to";
                return Diagnosis {
                    bug: KernelBug::WrongParity,
                    problem,
                    advice,
                    wait: stale_wait(other, mbarrier).map(|at| (other.thread, at)),
                };
            }
            Kind::LoadBox(_) if later.kind.reads() || !is_written => (
                KernelBug::EarlyRead,
                "nothing has waited for the load of",
                "wait for the load's mbarrier first; a block's barrier does not wait for the copy engine",
            ),
            _ if later.kind.reads() => (
                KernelBug::EarlyRead,
                "nothing has waited for the write of",
                "put a proxy fence and then a barrier between the two",
            ),
            _ => (
                KernelBug::EarlyReuse,
                "nothing has waited for the last use of",
                "wait for the product or the store, and for every thread that uses the stage, before it is written again",
            ),
        };
        Diagnosis { bug, problem, advice, wait: None }
    }
}

pub(super) struct Diagnosis {
    pub bug: KernelBug,
    /// The name of the memory follows.
    pub problem: &'static str,
    pub advice: &'static str,
    /// A wait that is at fault.
    pub wait: Option<(Thread, Site)>,
}
