//! The requests for replay locks, and the rule for which is granted next.
//!
//! Requests that conflict are granted in the order that they were made, with two exceptions, without which threads could wait
//! in a circle. A thread that has a lock already goes first, since those in the queue may be waiting for it. And a replay that a
//! long use is holding up may be passed, since that use may be waiting for the thread that passes.
//!
//! Long uses that overlap would then starve the replay. So a long use passes at once only while the replay is held up by a use
//! that it has *accepted*, as it has all that came before it. Otherwise the newcomer first waits for a delay, after which the
//! uses so far are accepted and the delay doubles. In the end the delay outlasts the uses ahead.

#![forbid(unsafe_code)]

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::group::{BufferId, GraphId};
use super::registry::Registry;
use crate::driver::Access;

/// The first of a series of delays that double.
pub const FIRST_DELAY: Duration = Duration::from_millis(10);

/// A place in the order of requests.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

pub enum Purpose {
    /// Other work on some buffers. Uses need not keep each other out.
    Use(SmallVec<[BufferId; 1]>, Access, LockTime),
    Replay(GraphId),
}

/// How long a use may keep its lock.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum LockTime {
    /// While one operation is queued.
    #[default]
    Brief,
    /// While tidegate waits for the GPU.
    Long,
    /// While a user's code runs.
    Unbounded,
}

struct Request {
    purpose: Purpose,
    thread: usize,
    is_granted: bool,
    /// Of a replay that is waiting: the latest use that it has accepted, and how long a later one stays behind it.
    accepted: RequestId,
    delay: Duration,
}

/// The two kinds are kept apart, so that a use need not look at the other uses.
#[derive(Default)]
pub struct LockQueue {
    uses: FxHashMap<RequestId, Request>,
    replays: FxHashMap<RequestId, Request>,
    latest: RequestId,
}

impl LockQueue {
    pub fn add(&mut self, purpose: Purpose, thread: usize) -> RequestId {
        self.latest.0 += 1;
        let requests = if matches!(purpose, Purpose::Replay(_)) { &mut self.replays } else { &mut self.uses };
        requests.insert(
            self.latest,
            Request { purpose, thread, is_granted: false, accepted: self.latest, delay: FIRST_DELAY },
        );
        self.latest
    }

    pub fn remove(&mut self, id: RequestId) {
        self.replays.remove(&id).or_else(|| self.uses.remove(&id));
    }

    pub fn latest(&self) -> RequestId {
        self.latest
    }

    /// Grants a request if nothing is in its way.
    pub fn grant(&mut self, id: RequestId, registry: &Registry) -> Option<()> {
        let request = self.get(id);
        let is_long = matches!(request.purpose, Purpose::Use(_, _, LockTime::Long | LockTime::Unbounded));
        let has_lock = || self.uses.values().any(|own| own.thread == request.thread && own.is_granted);
        let may_pass = |waiting: RequestId, accepted: RequestId| {
            let mut holders = self.holders(waiting, registry);
            holders.any(|(holder, time, _)| time != LockTime::Brief && (!is_long || holder <= accepted))
        };
        let is_free = self.conflicts(id, registry).all(|(other, Request { is_granted, accepted, .. })| {
            !is_granted && (other > id || has_lock() || may_pass(other, *accepted))
        });
        self.replays.get_mut(&id).or_else(|| self.uses.get_mut(&id))?.is_granted = is_free;
        is_free.then_some(())
    }

    /// The uses that have their lock and conflict with a request, each with how long it may keep that, and its thread.
    pub fn holders(&self, id: RequestId, registry: &Registry) -> impl Iterator<Item = (RequestId, LockTime, usize)> {
        self.conflicts(id, registry).filter_map(|(id, request)| match request.purpose {
            Purpose::Use(_, _, time) if request.is_granted => Some((id, time, request.thread)),
            _ => None,
        })
    }

    /// Whether a replay is held up by a use of its own thread's, or of a thread whose replay is, and so on.
    pub fn waits_for_itself(&self, id: RequestId, registry: &Registry) -> bool {
        let (mut left, mut threads) = (vec![id], FxHashSet::default());
        while let Some(replay) = left.pop() {
            for (.., holder) in self.holders(replay, registry).filter(|&(.., holder)| threads.insert(holder)) {
                left.extend(self.replays.iter().filter(|(_, request)| request.thread == holder).map(|(&its, _)| its));
            }
        }
        threads.contains(&self.get(id).thread)
    }

    /// How long a long use is to stay behind the replays that are waiting.
    pub fn delay_for(&self, buffer_use: RequestId, registry: &Registry) -> Duration {
        self.conflicts(buffer_use, registry).map(|(_, replay)| replay.delay).max().unwrap_or(FIRST_DELAY)
    }

    /// Must follow that delay.
    pub fn accept_holders(&mut self, buffer_use: RequestId, registry: &Registry) {
        let purpose = &self.uses[&buffer_use].purpose;
        for replay in self.replays.values_mut().filter(|replay| purpose.conflicts_with(&replay.purpose, registry)) {
            // Uses that wait together double it once.
            if std::mem::replace(&mut replay.accepted, self.latest) < buffer_use {
                replay.delay *= 2;
            }
        }
    }

    fn get(&self, id: RequestId) -> &Request {
        self.replays.get(&id).unwrap_or_else(|| &self.uses[&id])
    }

    fn conflicts(&self, id: RequestId, registry: &Registry) -> impl Iterator<Item = (RequestId, &Request)> {
        let purpose = &self.get(id).purpose;
        let uses = matches!(purpose, Purpose::Replay(_)).then_some(&self.uses).into_iter().flatten();
        let others = self.replays.iter().chain(uses).map(|(&id, request)| (id, request));
        others.filter(move |(other, request)| *other != id && purpose.conflicts_with(&request.purpose, registry))
    }
}

impl Purpose {
    fn conflicts_with(&self, other: &Self, registry: &Registry) -> bool {
        match (self, other) {
            (Self::Use(..), Self::Use(..)) => false,
            (Self::Replay(one), Self::Replay(other)) => one == other || registry.are_in_conflict(*one, *other),
            (Self::Replay(graph), Self::Use(buffers, access, _))
            | (Self::Use(buffers, access, _), Self::Replay(graph)) => {
                buffers.iter().any(|&buffer| registry.has_conflict_with(buffer, *access, *graph))
            }
        }
    }
}
