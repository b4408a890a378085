//! The queue for turns, and the rule for who goes next.
//!
//! Claims that conflict are granted in the order that they were made, with two exceptions, without which turns could
//! wait in a circle. A thread that has a turn already goes first, since those in the queue may be waiting for it. And a
//! replay that a long visit is holding up may be passed, since that visit may be waiting for the one who passes.
//!
//! Long visits that overlap would then keep a replay out for ever. So they pass at once only while a visit that the replay
//! has *excused* holds it up, as it has all that came before it. Otherwise they first stay behind for a delay, after which the
//! visits so far are excused and the delay doubles. In the end it outlasts the visits ahead.

#![forbid(unsafe_code)]

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::group::{BufferId, GraphId};
use super::registry::Registry;
use crate::driver::Access;

/// The first of a series of delays that double.
pub const FIRST_DELAY: Duration = Duration::from_millis(10);

/// A place in the order of claims.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

pub enum Party {
    /// Other work on some buffers. Visits need not keep each other out.
    Visit(SmallVec<[BufferId; 1]>, Access, Length),
    Replay(GraphId),
}

/// How long a visit may last.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Length {
    /// While one operation is queued.
    #[default]
    Brief,
    /// While tidegate waits for the GPU.
    Long,
    /// While a user's code runs.
    Unbounded,
}

struct Claim {
    party: Party,
    thread: usize,
    is_granted: bool,
    /// Of a replay that is waiting: the latest visit that it has excused, and how long a later one stays behind it.
    excused: Ticket,
    delay: Duration,
}

/// The two kinds are kept apart, so that a visit need not look at the other visits.
#[derive(Default)]
pub struct Claims {
    visits: FxHashMap<Ticket, Claim>,
    replays: FxHashMap<Ticket, Claim>,
    latest: Ticket,
}

impl Claims {
    pub fn add(&mut self, party: Party, thread: usize) -> Ticket {
        self.latest.0 += 1;
        let claims = if matches!(party, Party::Replay(_)) { &mut self.replays } else { &mut self.visits };
        claims
            .insert(self.latest, Claim { party, thread, is_granted: false, excused: self.latest, delay: FIRST_DELAY });
        self.latest
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.replays.remove(&ticket).or_else(|| self.visits.remove(&ticket));
    }

    pub fn latest(&self) -> Ticket {
        self.latest
    }

    /// Grants a claim if its turn has come.
    pub fn grant(&mut self, ticket: Ticket, registry: &Registry) -> Option<()> {
        let claim = self.get(ticket);
        let is_long = matches!(claim.party, Party::Visit(_, _, Length::Long | Length::Unbounded));
        let has_turn = || self.visits.values().any(|own| own.thread == claim.thread && own.is_granted);
        let may_pass = |waiting: Ticket, excused: Ticket| {
            let mut holders = self.holders(waiting, registry);
            holders.any(|(holder, length, _)| length != Length::Brief && (!is_long || holder <= excused))
        };
        let is_free = self.conflicts(ticket, registry).all(|(other, Claim { is_granted, excused, .. })| {
            !is_granted && (other > ticket || has_turn() || may_pass(other, *excused))
        });
        self.replays.get_mut(&ticket).or_else(|| self.visits.get_mut(&ticket))?.is_granted = is_free;
        is_free.then_some(())
    }

    /// The visits that have their turn and conflict with a claim, each with its length and its thread.
    pub fn holders(&self, ticket: Ticket, registry: &Registry) -> impl Iterator<Item = (Ticket, Length, usize)> {
        self.conflicts(ticket, registry).filter_map(|(ticket, claim)| match claim.party {
            Party::Visit(_, _, length) if claim.is_granted => Some((ticket, length, claim.thread)),
            _ => None,
        })
    }

    /// Whether a replay is held up by a visit of its own thread's, or of a thread whose replay is, and so on.
    pub fn waits_for_itself(&self, ticket: Ticket, registry: &Registry) -> bool {
        let (mut left, mut threads) = (vec![ticket], FxHashSet::default());
        while let Some(replay) = left.pop() {
            for (.., holder) in self.holders(replay, registry).filter(|&(.., holder)| threads.insert(holder)) {
                left.extend(self.replays.iter().filter(|(_, claim)| claim.thread == holder).map(|(&its, _)| its));
            }
        }
        threads.contains(&self.get(ticket).thread)
    }

    /// How long a long visit is to stay behind the replays that are waiting.
    pub fn delay_for(&self, visit: Ticket, registry: &Registry) -> Duration {
        self.conflicts(visit, registry).map(|(_, replay)| replay.delay).max().unwrap_or(FIRST_DELAY)
    }

    /// Must follow that delay.
    pub fn excuse_holders(&mut self, visit: Ticket, registry: &Registry) {
        let party = &self.visits[&visit].party;
        for replay in self.replays.values_mut().filter(|replay| party.conflicts_with(&replay.party, registry)) {
            // Visits that wait together double it once.
            if std::mem::replace(&mut replay.excused, self.latest) < visit {
                replay.delay *= 2;
            }
        }
    }

    fn get(&self, ticket: Ticket) -> &Claim {
        self.replays.get(&ticket).unwrap_or_else(|| &self.visits[&ticket])
    }

    fn conflicts(&self, ticket: Ticket, registry: &Registry) -> impl Iterator<Item = (Ticket, &Claim)> {
        let party = &self.get(ticket).party;
        let visits = matches!(party, Party::Replay(_)).then_some(&self.visits).into_iter().flatten();
        let others = self.replays.iter().chain(visits).map(|(&ticket, claim)| (ticket, claim));
        others.filter(move |(other, claim)| *other != ticket && party.conflicts_with(&claim.party, registry))
    }
}

impl Party {
    fn conflicts_with(&self, other: &Self, registry: &Registry) -> bool {
        match (self, other) {
            (Self::Visit(..), Self::Visit(..)) => false,
            (Self::Replay(one), Self::Replay(other)) => one == other || registry.are_in_conflict(*one, *other),
            (Self::Replay(graph), Self::Visit(buffers, access, _))
            | (Self::Visit(buffers, access, _), Self::Replay(graph)) => {
                buffers.iter().any(|&buffer| registry.has_conflict_with(buffer, *access, *graph))
            }
        }
    }
}
