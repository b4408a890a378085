//! The one path by which work on buffers reaches a stream: wait for what conflicts, queue the work, and note the use.

use smallvec::SmallVec;

use super::in_graphs::{Entries, LockTime, ReplayLocks};
use super::region::{Operand, Operands};
use crate::driver::Access;
use crate::error::Result;
use crate::stream::{Stream, capturing};
use crate::timeline::{Points, Queue};

/// Orders `queue` after the work that conflicts with `operands`, has `work` queue itself, and notes the use. What `work`
/// returns is kept until it has its tick.
#[inline(always)]
pub fn submit<S, K>(queue: &Queue, operands: &impl Operands<S>, work: impl FnOnce() -> Result<K>) -> Result<()> {
    queue.refuse_driver_capture().and_then(|()| submit_uncaptured(queue, operands, work))
}

/// As `submit`, for a caller that has seen that the driver is not capturing `queue`.
#[inline(always)]
pub fn submit_uncaptured<S, K>(
    queue: &Queue,
    operands: &impl Operands<S>,
    work: impl FnOnce() -> Result<K>,
) -> Result<()> {
    let mut locks = ReplayLocks::default();
    operands.try_each(
        #[inline(always)]
        |operand| operand.order(queue, &mut locks),
    )?;
    // Work that fails may have queued part of itself.
    let outcome = work();
    let point = queue.tick();
    operands.each(
        #[inline(always)]
        |operand| operand.note(point),
    );
    locks.release_after(point);
    outcome.map(drop)
}

/// What a kernel that may overlap reads before it waits for earlier work.
pub type EarlyReads<'a> = SmallVec<[Operand<'a>; 24]>;

/// For the work of a `submit`: tells `launch` whether its kernel may begin before the kernels ahead of it have ended.
///
/// Such a kernel reaches its other arguments only after it has waited, and waits before it ends. So tracking holds as it is,
/// if nothing that may still be running has written what it reads `early`. Any number of overlapping kernels can be running
/// at once, back to the last that was launched ordinarily. All that came before that one had ended when it began.
pub fn overlap_if_safe<K>(queue: &Queue, early: &[Operand<'_>], launch: impl FnOnce(bool) -> Result<K>) -> Result<K> {
    let (mut writes, tail) = (Points::default(), queue.tail());
    early.iter().for_each(|read| writes.merge(&read.region.tracker.before_host(Access::Read)));
    // Another library's kernel, or one that goes around the tracking, may have written anything.
    if tail.is_exposed() || early.iter().any(|read| !read.region.is_tracked()) {
        return launch(false);
    }
    let have_ended = |ended: &Points| writes.iter().all(|write| write.is_finished() || ended.covers(write));
    if have_ended(&queue.ended_before_next().lock()) {
        return launch(true);
    }
    // Only now can another thread's launch be sure to come after this one.
    launch(false).inspect(|_| {
        let mut ended = queue.ended_before_next().lock();
        ended.prune(|point| !point.is_finished());
        ended.merge(&writes);
        ended.insert(tail);
    })
}

/// For a call that is several operations: no graph that conflicts with `operands` is replayed while the result lives,
/// and none of them goes to sleep.
pub fn as_one_operation(stream: &Stream, operands: &[Operand<'_>]) -> Result<ReplayLocks> {
    stream.device().enter()?;
    let mut locks = ReplayLocks::new(LockTime::Long);
    for Operand { region, access } in operands.iter().filter(|_| !capturing::is_on()) {
        locks.keep_awake(region.tracker.group())?;
        let entries = if region.is_tracked() { region.tracker.conflicts(*access) } else { Entries::new() };
        if !entries.is_empty() {
            locks.add(entries, *access)?;
        }
    }
    Ok(locks)
}
