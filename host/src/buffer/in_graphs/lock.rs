//! What the borrow rules do for other work: a graph's replay is never being queued while a conflicting use is.
//!
//! A lock is held while work is ordered, queued and noted. A replay gets all that it needs at once, and then asks for
//! nothing more. `lock_queue` has the order in which locks are granted.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::entry::{Entries, Shared, shared};
use super::group::GraphId;
use super::lock_queue::{LockTime, Purpose, RequestId};
use crate::allocator::{Group, GroupUses};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::primitives::thread_number;
use crate::timeline::Point;
use crate::wait::Deadline;

/// How long a replay waits for one `borrow_raw` scope. A scope that is waiting for the thread that replays cannot be told
/// from one that is only slow, so this is far longer than a library takes to compile or tune a kernel.
const SCOPE_TIMEOUT: Duration = if cfg!(test) { Duration::from_millis(100) } else { Duration::from_secs(10 * 60) };

pub struct ReplayLock {
    id: RequestId,
    /// What a use's request names, which must outlast it.
    buffers: Entries,
}

impl ReplayLock {
    pub fn for_replay(graph: GraphId, deadline: Deadline) -> Result<Self> {
        let (lock, is_granted) = Self::request(Purpose::Replay(graph), thread_number(), Entries::new());
        if is_granted { Ok(lock) } else { lock.wait_to_replay(deadline).map(|()| lock) }
    }

    /// For other work on `buffers`, by `thread`.
    pub fn for_use(
        thread: usize,
        buffers: Entries,
        access: Access,
        time: LockTime,
        deadline: Deadline,
    ) -> Result<Self> {
        let purpose = Purpose::Use(buffers.iter().map(|buffer| buffer.id).collect(), access, time);
        let (lock, is_granted) = Self::request(purpose, thread, buffers);
        if is_granted { Ok(lock) } else { lock.wait_to_use(time, deadline).map(|()| lock) }
    }

    /// Also returns whether it was granted at once.
    fn request(purpose: Purpose, thread: usize, buffers: Entries) -> (Self, bool) {
        shared().change(|Shared { registry, queue }| {
            let id = queue.add(purpose, thread);
            (Self { id, buffers }, queue.grant(id, registry).is_some())
        })
    }

    #[cold]
    fn wait_to_replay(&self, deadline: Deadline) -> Result<()> {
        // Its request goes under the same lock, so that no other thread of the circle is refused too.
        shared().change(|Shared { registry, queue }| {
            let reason = "a graph cannot be replayed inside a `borrow_raw` scope that the replay would wait for";
            let refusal = queue.waits_for_itself(self.id, registry).then(|| Error::invalid(reason));
            refusal.map_or(Ok(()), Err).inspect_err(|_| queue.remove(self.id))
        })?;
        let awaited = "the end of a `borrow_raw` scope, or of another call, that has one of the graph's buffers";
        while deadline.remaining(awaited)? > SCOPE_TIMEOUT {
            let latest = shared().read(|shared| shared.queue.latest());
            let outcome = self.wait(Deadline::after(SCOPE_TIMEOUT), awaited);
            let is_stuck = |Shared { registry, queue }: &Shared| {
                let mut holders = queue.holders(self.id, registry);
                holders.any(|(holder, time, _)| holder <= latest && time == LockTime::Unbounded)
            };
            if outcome.is_ok() || shared().read(is_stuck) {
                return outcome;
            }
        }
        self.wait(deadline, awaited)
    }

    #[cold]
    fn wait_to_use(&self, time: LockTime, deadline: Deadline) -> Result<()> {
        let awaited = "a graph's replay to be queued";
        while time != LockTime::Brief && !deadline.has_passed() {
            let delay = shared().read(|Shared { registry, queue }| queue.delay_for(self.id, registry));
            if self.wait(deadline.at_most(delay), awaited).is_ok() {
                // Those behind a replay that this now holds up may pass it.
                return shared().change(|_| Ok(()));
            }
            shared().change(|Shared { registry, queue }| queue.accept_holders(self.id, registry));
        }
        self.wait(deadline, awaited)
    }

    fn wait(&self, deadline: Deadline, awaited: &'static str) -> Result<()> {
        shared().wait(deadline, awaited, || Ok(()), |Shared { registry, queue }| queue.grant(self.id, registry))
    }
}

impl Drop for ReplayLock {
    fn drop(&mut self) {
        shared().change(|shared| shared.queue.remove(self.id));
    }
}

/// The locks with which one piece of work keeps graphs from being replayed, and memory groups from sleeping. Most work has none.
#[derive(Default)]
pub struct ReplayLocks {
    locks: Option<Box<Locks>>,
    time: LockTime,
    /// Whose they are, if they may be used on another thread.
    thread: Option<usize>,
}

#[derive(Default)]
struct Locks {
    on_graphs: SmallVec<[(ReplayLock, Access); 2]>,
    on_groups: GroupUses,
}

impl ReplayLocks {
    pub fn new(time: LockTime) -> Self {
        Self { locks: None, time, thread: Some(thread_number()) }
    }

    pub fn add(&mut self, buffers: Entries, access: Access) -> Result<()> {
        let thread = self.thread.unwrap_or_else(thread_number);
        let lock = ReplayLock::for_use(thread, buffers, access, self.time, Deadline::Never)?;
        self.locks.get_or_insert_default().on_graphs.push((lock, access));
        Ok(())
    }

    /// Fails if `group` is asleep.
    pub fn keep_awake(&mut self, group: Option<Arc<Group>>) -> Result<()> {
        group.map_or(Ok(()), |group| self.locks.get_or_insert_default().on_groups.add(&group))
    }

    /// Lets the graphs be replayed again and the groups sleep, after the work that was queued at `point`.
    #[inline(always)]
    pub fn release_after(self, point: Point) {
        if let Some(locks) = self.locks {
            locks.release_after(point);
        }
    }
}

impl Locks {
    #[cold]
    #[expect(clippy::boxed_local, reason = "unboxing it would be inlined into every launch")]
    fn release_after(self: Box<Self>, point: Point) {
        if !self.on_graphs.is_empty() {
            shared().change(|shared| {
                for (lock, access) in &self.on_graphs {
                    lock.buffers.iter().for_each(|buffer| shared.registry.note_use(buffer.id, *access, point));
                }
            });
        }
        self.on_groups.end_after(point);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use crate::{Device, Error, Result};

    #[test]
    fn a_scope_that_waits_for_a_thread_that_replays_is_not_left_to_hang() -> Result<()> {
        let stream = Device::simulated()?.stream()?;
        let mut word = stream.alloc::<u32>(1)?;
        let (graph, ()) = stream.capture(|stream| stream.fill(&mut word, 1))?;
        let elsewhere = || thread::scope(|threads| threads.spawn(|| stream.replay(&graph)).join().unwrap());
        let refusal = stream.borrow_raw(|scope| scope.read(&word).map(|_| elsewhere()))?;
        assert!(matches!(refusal, Err(Error::Timeout { timeout: super::SCOPE_TIMEOUT, .. })), "{refusal:?}");
        elsewhere()
    }
}
