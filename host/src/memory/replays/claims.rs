//! The queue for turns, and the rule for who goes next.
//!
//! Claims that conflict are granted in the order that they were made, with two exceptions, without which turns could
//! wait in a circle. A thread that has a turn already goes first, since those in the queue may be waiting for it. And a
//! replay that a long visit is holding up may be passed, since that visit may be waiting for the one who passes.

#![forbid(unsafe_code)]

use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::group::{BufferId, GraphId};
use super::registry::Registry;
use crate::driver::Access;
use crate::primitives::Instant;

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
    /// Since when it has been waiting, if it had to.
    since: Option<Instant>,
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
        claims.insert(self.latest, Claim { party, thread, is_granted: false, since: None });
        self.latest
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.replays.remove(&ticket).or_else(|| self.visits.remove(&ticket));
    }

    pub fn latest(&self) -> Ticket {
        self.latest
    }

    /// Grants a claim if its turn has come. `may_pass` is whether it may pass the replays that are held up.
    pub fn grant(&mut self, ticket: Ticket, may_pass: bool, registry: &Registry) -> Option<()> {
        let claim = self.get(ticket);
        let has_turn = || self.visits.values().any(|own| own.thread == claim.thread && own.is_granted);
        let is_held_up = |waiting| self.holders(waiting, registry).any(|(_, length, _)| length != Length::Brief);
        let is_free = self.conflicts(ticket, registry).all(|(earlier, other)| {
            !other.is_granted && (earlier > ticket || has_turn() || may_pass && is_held_up(earlier))
        });
        let claim = self.replays.get_mut(&ticket).or_else(|| self.visits.get_mut(&ticket))?;
        claim.is_granted = is_free;
        claim.since = (!is_free).then(|| claim.since.unwrap_or_else(Instant::now));
        is_free.then_some(())
    }

    /// The visits that have their turn and conflict with a claim, each with its length and its thread.
    pub fn holders(&self, ticket: Ticket, registry: &Registry) -> impl Iterator<Item = (Ticket, Length, usize)> {
        self.conflicts(ticket, registry).filter_map(|(ticket, claim)| match claim.party {
            Party::Visit(_, _, length) if claim.is_granted => Some((ticket, length, claim.thread)),
            _ => None,
        })
    }

    /// The longest that any claim in conflict with this one has been waiting.
    pub fn longest_wait(&self, ticket: Ticket, registry: &Registry) -> Duration {
        let waits = self.conflicts(ticket, registry).filter_map(|(_, claim)| claim.since);
        waits.map(|since| since.elapsed()).max().unwrap_or_default()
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
