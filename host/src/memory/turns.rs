//! What the borrow rules do for other work: a graph's replay is never being queued while a conflicting use is.
//!
//! A turn lasts while work is ordered, queued and noted. Turns are given in the order asked for, except that nobody queues
//! behind a replay that a long visit is holding up. A replay gets all that it needs at once and then asks for nothing more,
//! so turns cannot wait in a circle.

use std::sync::Arc;

use super::replays::Replays;
use crate::error::{Error, Result};
use crate::primitives::{global, thread_number};
use crate::signal::Signal;
use crate::timeline::{Point, Points};
use crate::wait::Deadline;

global!(static BOARD: Signal<Board>);

#[derive(Default)]
struct Board {
    /// Oldest first.
    claims: Vec<Claim>,
    issued: u64,
}

struct Claim {
    ticket: u64,
    thread: usize,
    party: Party,
    is_long: bool,
    is_granted: bool,
}

enum Party {
    /// A use of a buffer that conflicts with these graphs. Visitors need not keep each other out.
    Visitor(Vec<Arc<Replays>>),
    Replay(Arc<Replays>),
}

impl Party {
    fn conflicts_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Visitor(_), Self::Visitor(_)) => false,
            (Self::Replay(one), Self::Replay(other)) => {
                Arc::ptr_eq(one, other) || one.is_rival(other) || other.is_rival(one)
            }
            (Self::Replay(graph), Self::Visitor(visited)) | (Self::Visitor(visited), Self::Replay(graph)) => {
                visited.iter().any(|visited| Arc::ptr_eq(visited, graph))
            }
        }
    }
}

impl Board {
    fn has_turn(&self, thread: usize) -> bool {
        self.claims.iter().any(|claim| claim.thread == thread && claim.is_granted)
    }

    fn grant(&mut self, ticket: u64) -> Option<()> {
        let place = self.claims.iter().position(|claim| claim.ticket == ticket)?;
        let Claim { thread, party, .. } = &self.claims[place];
        // Those in the queue may be waiting for a turn that this thread has already.
        let may_jump = self.has_turn(*thread);
        let is_held_up = |waiting: &Claim| {
            self.claims.iter().any(|long| long.is_long && long.is_granted && long.party.conflicts_with(&waiting.party))
        };
        let is_ahead = |other: &&Claim| {
            other.ticket != ticket && (other.is_granted || other.ticket < ticket && !may_jump && !is_held_up(other))
        };
        let is_free = self.claims.iter().filter(is_ahead).all(|other| !other.party.conflicts_with(party));
        is_free.then(|| self.claims[place].is_granted = true)
    }
}

pub struct Turn {
    ticket: u64,
}

impl Turn {
    pub fn to_replay(graph: &Arc<Replays>) -> Result<Self> {
        if BOARD.read(|board| board.has_turn(thread_number())) {
            return Err(Error::invalid(
                "a graph cannot be replayed inside a `borrow_raw` scope that has a graph's buffer",
            ));
        }
        Self::take(Party::Replay(graph.clone()), None, Deadline::Never)
    }

    pub fn to_visit(graphs: Vec<Arc<Replays>>, deadline: Deadline) -> Result<Self> {
        Self::take(Party::Visitor(graphs), None, deadline)
    }

    /// A long turn is for the thread `long_for`.
    fn take(party: Party, long_for: Option<usize>, deadline: Deadline) -> Result<Self> {
        let (thread, is_long) = (long_for.unwrap_or_else(thread_number), long_for.is_some());
        let (turn, granted) = BOARD.change(|board| {
            board.issued += 1;
            board.claims.push(Claim { ticket: board.issued, thread, party, is_long, is_granted: false });
            (Self { ticket: board.issued }, board.grant(board.issued))
        });
        if granted.is_none() {
            BOARD.wait(deadline, "a graph's replay to be queued", || Ok(()), |board| board.grant(turn.ticket))?;
        }
        if is_long && granted.is_none() {
            // Those behind a replay that this now holds up may go.
            BOARD.change(|_| ());
        }
        Ok(turn)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        BOARD.change(|board| board.claims.retain(|claim| claim.ticket != self.ticket));
    }
}

/// The graphs that one piece of work is keeping from being replayed. Most work has none.
#[derive(Default)]
pub struct Visits {
    visited: Option<Box<Visited>>,
    /// Set if that thread may wait for something before they end.
    long_for: Option<usize>,
}

#[derive(Default)]
struct Visited {
    graphs: Vec<Arc<Replays>>,
    turns: Vec<Turn>,
}

impl Visits {
    pub fn long() -> Self {
        Self { visited: None, long_for: Some(thread_number()) }
    }

    pub fn add<'a>(&mut self, graphs: impl Iterator<Item = &'a Arc<Replays>>) -> Result<()> {
        let known = self.visited.as_ref().map_or(&[][..], |visited| &visited.graphs);
        let new: Vec<_> =
            graphs.filter(|graph| !known.iter().any(|known| Arc::ptr_eq(known, graph))).cloned().collect();
        if !new.is_empty() {
            let visited = self.visited.get_or_insert_default();
            visited.turns.push(Turn::take(Party::Visitor(new.clone()), self.long_for, Deadline::Never)?);
            visited.graphs.extend(new);
        }
        Ok(())
    }

    /// Lets the graphs be replayed again, after the work that was queued at `point`.
    #[inline(always)]
    pub fn end(self, point: Point) {
        if let Some(visited) = self.visited {
            visited.end(point);
        }
    }
}

impl Visited {
    #[cold]
    fn end(self, point: Point) {
        self.graphs.iter().for_each(|graph| graph.await_next(&Points::from(point)));
    }
}
