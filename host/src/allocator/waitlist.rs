//! The requests that are waiting for one kind of memory, and which of them goes first. Nothing here waits or takes a lock.
//!
//! - Requests that are alike stand in one line. They would all fail as the first does, so only that one tries.
//! - Memory that is freed is owed to the oldest request that it is enough for, until that has tried for it. If the free is
//!   pending, it is owed once more when it has gone through.
//!
//! So a request that does not fit, or that waits for a stalled stream, is in the way of none that can be served.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::task::Waker;

use super::Source;
use super::beside::Party;
use crate::timeline::TimelineIndex;

/// How many of the requests that have room, and wait only for pending frees, try as often as they can.
const MOST_URGENT: usize = 8;

/// All that decides whether an attempt succeeds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Device { bytes: usize, source: Source, stream: TimelineIndex },
    Pinned { bytes: usize, is_write_combined: bool },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Line(pub Kind, pub Option<Party>);

/// A request's place in the order of coming.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// What the budget leaves beside the live buffers.
#[derive(Clone, Copy)]
pub struct Room {
    pub total: usize,
    /// The part that is behind no pending free.
    pub idle: usize,
}

struct Entry {
    bytes: usize,
    /// None if it is like no other.
    line: Option<Line>,
    waker: Waker,
    /// It is worth trying again when either figure is reached: its bytes, or more if it has failed with that much.
    needs: Room,
}

#[derive(Default)]
pub struct Waitlist {
    latest: Ticket,
    entries: BTreeMap<Ticket, Entry>,
    lines: HashMap<Line, BTreeSet<Ticket>>,
    /// The first of each line, by each of the figures that it needs.
    by_total: FirstFit,
    by_idle: FirstFit,
    /// Those of them that have failed although there was room.
    unlucky: BTreeSet<Ticket>,
}

impl Waitlist {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn latest(&self) -> Ticket {
        self.latest
    }

    pub fn join(&mut self, bytes: usize, line: Option<Line>, waker: Waker) -> Ticket {
        self.latest.0 += 1;
        let ticket = self.latest;
        self.entries.insert(ticket, Entry { bytes, line, waker, needs: Room { total: bytes, idle: bytes } });
        line.inspect(|&line| _ = self.lines.entry(line).or_default().insert(ticket));
        if self.is_first(ticket) {
            self.file(ticket);
        }
        ticket
    }

    /// Returns the wakers of those who may now go on: the next in its line, and the oldest, which looks out for the rest.
    pub fn leave(&mut self, ticket: Ticket) -> [Option<Waker>; 2] {
        let was_first = self.is_first(ticket);
        self.unfile(ticket);
        let Entry { line, .. } = self.entries.remove(&ticket).expect("a ticket has its entry");
        if let Some(line) = line
            && let Some(tickets) = self.lines.get_mut(&line)
            && tickets.remove(&ticket)
            && tickets.is_empty()
        {
            self.lines.remove(&line);
        }
        if !was_first {
            return [None, None];
        }
        self.unlucky.remove(&ticket);
        let next = line.and_then(|line| self.first_in(line));
        next.inspect(|&next| self.file(next));
        [next, self.oldest()].map(|ticket| ticket.map(|ticket| self.waker(ticket)))
    }

    pub fn waker(&self, ticket: Ticket) -> Waker {
        self.entries[&ticket].waker.clone()
    }

    pub fn oldest(&self) -> Option<Ticket> {
        self.entries.keys().next().copied()
    }

    pub fn is_first(&self, ticket: Ticket) -> bool {
        self.entries[&ticket].line.is_none_or(|line| self.first_in(line) == Some(ticket))
    }

    /// Whether it must look as often as it can. Any other is woken when it is owed memory, so it may look seldom.
    pub fn is_urgent(&self, ticket: Ticket) -> bool {
        self.oldest() == Some(ticket) || self.unlucky.iter().take(MOST_URGENT).any(|&urgent| urgent == ticket)
    }

    /// Whether an older request has failed although there was room.
    pub fn is_behind_unlucky(&self, ticket: Ticket) -> bool {
        self.unlucky.first().is_some_and(|&oldest| oldest < ticket)
    }

    /// The request that `room` is owed to.
    pub fn owed(&self, room: Room) -> Option<Ticket> {
        self.by_total.oldest_within(room.total).into_iter().chain(self.by_idle.oldest_within(room.idle)).min()
    }

    /// Whether a new request may try at once. It may not take what another is owed, nor go ahead of its line, unless there is
    /// room for them all.
    pub fn lets_pass(&self, bytes: usize, line: Option<Line>, room: Room) -> bool {
        let leaves_enough = |first: Ticket| {
            let Entry { bytes: each, line, .. } = &self.entries[&first];
            let count = line.map_or(1, |line| self.lines[&line].len());
            each.saturating_mul(count).saturating_add(bytes) <= room.total
        };
        let ahead = line.and_then(|line| self.first_in(line));
        self.owed(room).is_none_or(leaves_enough)
            && ahead.is_none_or(|first| leaves_enough(first) && !self.unlucky.contains(&first))
    }

    /// Notes that the first of a line could not be served although there was `room`.
    pub fn note_failure(&mut self, ticket: Ticket, room: Room) {
        self.unfile(ticket);
        let Entry { bytes, needs, .. } = self.entries.get_mut(&ticket).expect("a ticket has its entry");
        let after = |had: usize, needed: usize| if had < *bytes { *bytes } else { needed.max(had + 1) };
        *needs = Room { total: after(room.total, needs.total), idle: after(room.idle, needs.idle) };
        _ = if room.total < *bytes { self.unlucky.remove(&ticket) } else { self.unlucky.insert(ticket) };
        self.file(ticket);
    }

    fn file(&mut self, first: Ticket) {
        let Room { total, idle } = self.entries[&first].needs;
        self.by_total.insert(first, total);
        self.by_idle.insert(first, idle);
    }

    fn unfile(&mut self, ticket: Ticket) {
        let Room { total, idle } = self.entries[&ticket].needs;
        self.by_total.remove(ticket, total);
        self.by_idle.remove(ticket, idle);
    }

    fn first_in(&self, line: Line) -> Option<Ticket> {
        self.lines.get(&line)?.first().copied()
    }
}

/// Tickets with a size each. They are grouped by age and sorted by size within a group, so a search passes over a group at a time.
#[derive(Default)]
struct FirstFit(BTreeMap<u64, BTreeSet<(usize, Ticket)>>);

impl FirstFit {
    const GROUP: u64 = 128;

    fn insert(&mut self, ticket: Ticket, size: usize) {
        self.0.entry(ticket.0 / Self::GROUP).or_default().insert((size, ticket));
    }

    fn remove(&mut self, ticket: Ticket, size: usize) {
        let number = ticket.0 / Self::GROUP;
        if self.0.get_mut(&number).is_some_and(|group| group.remove(&(size, ticket)) && group.is_empty()) {
            self.0.remove(&number);
        }
    }

    fn oldest_within(&self, room: usize) -> Option<Ticket> {
        let fitting = |group: &BTreeSet<(usize, Ticket)>| {
            group.iter().take_while(|&&(size, _)| size <= room).map(|&(_, ticket)| ticket).min()
        };
        self.0.values().find_map(fitting)
    }
}
