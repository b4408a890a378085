//! Keeps a group's uses apart from its sleeps. The borrow rules cannot, since a sleep borrows none of the buffers.
//!
//! Whatever may queue work on the memory has a [`GroupUse`] until that work has its tick. A sleep refuses new uses, waits for
//! those that have begun to end, and then waits for their work. A use never waits, so the two cannot deadlock.

#![forbid(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use super::group::Group;
use crate::error::{Error, Result};
use crate::primitives::thread_number;
use crate::timeline::{Point, Points};
use crate::wait::Deadline;

#[derive(Default)]
pub struct Uses {
    phase: Phase,
    /// The thread of each use that has not ended.
    threads: SmallVec<[usize; 4]>,
    /// The latest use on each stream.
    work: Points,
    /// Streams that may use the memory unseen, each named by one of its points.
    recorded: Points,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Awake,
    /// A thread has the [`Transition`].
    Changing,
    Asleep,
}

/// While it lives, its group stays awake.
pub struct GroupUse {
    group: Arc<Group>,
    thread: usize,
    /// Where its work was queued.
    point: Option<Point>,
}

/// A use of each of some groups.
#[derive(Default)]
pub struct GroupUses(SmallVec<[GroupUse; 2]>);

/// The one thread's right to put a group to sleep or to wake it. While it lives, the group cannot be used.
pub struct Transition<'a> {
    group: &'a Group,
    /// How the group was found, and how it will be left.
    pub is_asleep: bool,
}

impl Group {
    /// Fails unless the group is awake. A thread that has a use already gets another even if a sleep is waiting, so that a call
    /// of several operations is done whole or not at all.
    pub fn begin_use(self: &Arc<Self>) -> Result<GroupUse> {
        let thread = thread_number();
        self.uses.change(|Uses { phase, threads, .. }| {
            if *phase != Phase::Awake && !threads.contains(&thread) {
                return Err(self.refusal());
            }
            threads.push(thread);
            Ok(GroupUse { group: self.clone(), thread, point: None })
        })
    }

    /// For a caller that would wait before it begins a use.
    pub fn check_awake(self: &Arc<Self>) -> Result<()> {
        self.begin_use().map(drop)
    }

    fn refusal(&self) -> Error {
        Error::Asleep { group: self.name.clone() }
    }

    /// Has each sleep wait for all the work that the stream of `point` has by then.
    pub fn record_stream(&self, point: Point) {
        self.uses.change(|uses| uses.recorded.insert(point));
    }

    pub fn is_awake(&self) -> bool {
        self.uses.read(|uses| uses.phase == Phase::Awake)
    }

    /// Refuses new uses, and waits for the other uses and all their work.
    pub fn begin_sleep(&self, deadline: Deadline) -> Result<Transition<'_>> {
        let transition = self.begin_transition(deadline, |_| true)?.expect("a sleep always has its turn");
        if !transition.is_asleep {
            let awaited = "the end of a call, a capture or a `borrow_raw` scope that uses the memory group";
            let mut work = self.wait(deadline, awaited, |uses| uses.threads.is_empty().then(|| uses.all_work()))?;
            work.merge(&self.heap.pieces.lock().unfinished());
            work.wait(deadline)?;
        }
        Ok(transition)
    }

    /// None if the group is awake.
    pub fn begin_wake(&self, deadline: Deadline) -> Result<Option<Transition<'_>>> {
        if self.is_awake() { Ok(None) } else { self.begin_transition(deadline, |is_asleep| is_asleep) }
    }

    /// Waits for any other transition, and begins one if it `is_needed`, given whether the group is asleep.
    fn begin_transition(&self, deadline: Deadline, is_needed: fn(bool) -> bool) -> Result<Option<Transition<'_>>> {
        if self.uses.read(|uses| uses.threads.contains(&thread_number())) {
            let name = &self.name;
            return Err(Error::invalid(format!(
                "memory group `{name}` cannot sleep or wake inside a `borrow_raw` scope that has its memory"
            )));
        }
        self.wait(deadline, "another thread's sleep or wake", |Uses { phase, .. }| {
            let is_asleep = (*phase != Phase::Changing).then_some(*phase == Phase::Asleep)?;
            Some(is_needed(is_asleep).then(|| {
                *phase = Phase::Changing;
                Transition { group: self, is_asleep }
            }))
        })
    }

    fn wait<R>(&self, deadline: Deadline, awaited: &'static str, take: impl Fn(&mut Uses) -> Option<R>) -> Result<R> {
        self.uses.wait(deadline, awaited, || self.heap.context.driver().check_health(), take)
    }
}

impl Uses {
    fn all_work(&self) -> Points {
        let mut work = self.work.clone();
        // Work queued on a raw handle is never counted, so such a stream is as good as recorded.
        let unseen = self.work.iter().filter(|point| point.is_exposed()).chain(self.recorded.iter());
        work.extend(unseen.filter_map(Point::stream_tail));
        work
    }
}

impl GroupUse {
    /// Ends it, with work that was queued at `point`.
    pub fn end_after(mut self, point: Point) {
        self.point = Some(point);
    }
}

impl GroupUses {
    /// Begins a use of `group`, unless there is one here already.
    pub fn add(&mut self, group: &Arc<Group>) -> Result<()> {
        if !self.groups().any(|known| known == group) {
            self.0.push(group.begin_use()?);
        }
        Ok(())
    }

    pub fn groups(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.0.iter().map(|in_use| &in_use.group)
    }

    /// Ends them, with work that was queued at `point`.
    pub fn end_after(self, point: Point) {
        self.0.into_iter().for_each(|in_use| in_use.end_after(point));
    }
}

impl Drop for GroupUse {
    fn drop(&mut self) {
        self.group.uses.change(|Uses { threads, work, .. }| {
            work.extend(self.point);
            threads.swap_remove(threads.iter().position(|&thread| thread == self.thread).expect("a use is listed"));
        });
    }
}

impl Drop for Transition<'_> {
    fn drop(&mut self) {
        self.group.uses.change(|uses| uses.phase = if self.is_asleep { Phase::Asleep } else { Phase::Awake });
    }
}
