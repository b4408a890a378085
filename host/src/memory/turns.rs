//! What the borrow rules do for other work: a graph's replay is never being queued while a conflicting use is.
//!
//! A turn lasts while work is ordered, queued and noted. A replay gets all that it needs at once, and then asks for
//! nothing more. `replays::claims` has the order in which turns are given.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::replays::{Board, Length, Party, Replays, Ticket, board};
use super::ties::Entries;
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::primitives::thread_number;
use crate::timeline::Point;
use crate::wait::Deadline;

/// How long a replay waits for one `borrow_raw` scope, whose code could be waiting for the thread that replays.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Turn {
    ticket: Ticket,
    /// What a visit's claim names, which must outlast it.
    buffers: Entries,
}

impl Turn {
    pub fn to_replay(graph: &Arc<Replays>) -> Result<Self> {
        let thread = thread_number();
        let (ticket, granted) = board().change(|Board { registry, claims }| {
            registry.commit(graph.id);
            let ticket = claims.add(Party::Replay(graph.id), thread);
            (ticket, claims.grant(ticket, true, registry))
        });
        let turn = Self { ticket, buffers: Entries::new() };
        if granted.is_none() {
            turn.wait_to_replay(thread)?;
        }
        Ok(turn)
    }

    #[cold]
    fn wait_to_replay(&self, thread: usize) -> Result<()> {
        let any_holder = |is_sought: &dyn Fn((Ticket, Length, usize)) -> bool| {
            board().read(|Board { registry, claims }| claims.holders(self.ticket, registry).any(is_sought))
        };
        if any_holder(&|(.., holder)| holder == thread) {
            return Err(Error::invalid("a graph cannot be replayed inside a `borrow_raw` scope that has its buffer"));
        }
        loop {
            let latest = board().read(|board| board.claims.latest());
            let awaited = "the end of a `borrow_raw` scope that has one of the graph's buffers";
            let outcome = self.wait(true, Deadline::after(PATIENCE), awaited);
            if outcome.is_ok() || any_holder(&|(ticket, length, _)| ticket <= latest && length == Length::Unbounded) {
                return outcome;
            }
        }
    }

    pub fn to_visit(buffers: Entries, access: Access, length: Length, deadline: Deadline) -> Result<Self> {
        Self::to_visit_for(thread_number(), buffers, access, length, deadline)
    }

    fn to_visit_for(
        thread: usize,
        buffers: Entries,
        access: Access,
        length: Length,
        deadline: Deadline,
    ) -> Result<Self> {
        let party = Party::Visit(buffers.iter().map(|buffer| buffer.id).collect(), access, length);
        let (ticket, granted) = board().change(|Board { registry, claims }| {
            let ticket = claims.add(party, thread);
            (ticket, claims.grant(ticket, length == Length::Brief, registry))
        });
        let turn = Self { ticket, buffers };
        if granted.is_none() {
            turn.wait_to_visit(length, deadline)?;
        }
        Ok(turn)
    }

    #[cold]
    fn wait_to_visit(&self, length: Length, deadline: Deadline) -> Result<()> {
        let awaited = "a graph's replay to be queued";
        if length == Length::Brief {
            return self.wait(true, deadline, awaited);
        }
        // Long visits that overlap would keep a replay out for ever. So each stays behind it for as long as it has waited
        // already, which in the end outlasts the visits ahead.
        let delay = board().read(|Board { registry, claims }| claims.longest_wait(self.ticket, registry));
        self.wait(false, deadline.at_most(delay), awaited).or_else(|_| self.wait(true, deadline, awaited))?;
        // Those behind a replay that this now holds up may pass it.
        board().change(|_| ());
        Ok(())
    }

    fn wait(&self, may_pass: bool, deadline: Deadline, awaited: &'static str) -> Result<()> {
        let grant = |Board { registry, claims }: &mut Board| claims.grant(self.ticket, may_pass, registry);
        board().wait(deadline, awaited, || Ok(()), grant)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        board().change(|board| board.claims.remove(self.ticket));
    }
}

type Visit = (Turn, Access);

/// The turns with which one piece of work keeps graphs from being replayed. Most work has none.
#[derive(Default)]
pub struct Visits {
    turns: Option<Box<SmallVec<[Visit; 2]>>>,
    length: Length,
    /// Whose they are, if they may be used on another thread.
    thread: Option<usize>,
}

impl Visits {
    pub fn lasting(length: Length) -> Self {
        Self { turns: None, length, thread: Some(thread_number()) }
    }

    pub fn add(&mut self, buffers: Entries, access: Access) -> Result<()> {
        let thread = self.thread.unwrap_or_else(thread_number);
        let turn = Turn::to_visit_for(thread, buffers, access, self.length, Deadline::Never)?;
        self.turns.get_or_insert_default().push((turn, access));
        Ok(())
    }

    /// Lets the graphs be replayed again, after the work that was queued at `point`.
    #[inline(always)]
    pub fn end(self, point: Point) {
        if let Some(turns) = self.turns {
            note(&turns, point);
        }
    }
}

#[cold]
fn note(turns: &[Visit], point: Point) {
    board().change(|board| {
        for (turn, access) in turns {
            turn.buffers.iter().for_each(|buffer| board.registry.note_use(buffer.id, *access, point));
        }
    });
}
