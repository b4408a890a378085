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

/// How long a replay waits for one `borrow_raw` scope. A scope that is waiting for the thread that replays cannot be told
/// from one that is only slow, so this is far longer than a library takes to compile or tune a kernel.
const PATIENCE: Duration = if cfg!(test) { Duration::from_millis(100) } else { Duration::from_secs(10 * 60) };

pub struct Turn {
    ticket: Ticket,
    /// What a visit's claim names, which must outlast it.
    buffers: Entries,
}

impl Turn {
    pub fn to_replay(graph: &Arc<Replays>, deadline: Deadline) -> Result<Self> {
        let (ticket, granted) = board().change(|Board { registry, claims }| {
            registry.commit(graph.id);
            let ticket = claims.add(Party::Replay(graph.id), thread_number());
            (ticket, claims.grant(ticket, registry))
        });
        let turn = Self { ticket, buffers: Entries::new() };
        if granted.is_none() {
            turn.wait_to_replay(deadline)?;
        }
        Ok(turn)
    }

    #[cold]
    fn wait_to_replay(&self, deadline: Deadline) -> Result<()> {
        // Its claim goes under the same lock, so that no other thread of the circle is refused too.
        board().change(|Board { registry, claims }| {
            let reason = "a graph cannot be replayed inside a `borrow_raw` scope that the replay would wait for";
            let refusal = claims.waits_for_itself(self.ticket, registry).then(|| Error::invalid(reason));
            refusal.map_or(Ok(()), Err).inspect_err(|_| claims.remove(self.ticket))
        })?;
        let awaited = "the end of a `borrow_raw` scope, or of another call, that has one of the graph's buffers";
        while deadline.remaining(awaited)? > PATIENCE {
            let latest = board().read(|board| board.claims.latest());
            let outcome = self.wait(Deadline::after(PATIENCE), awaited);
            let is_stuck = |Board { registry, claims }: &Board| {
                let mut holders = claims.holders(self.ticket, registry);
                holders.any(|(holder, length, _)| holder <= latest && length == Length::Unbounded)
            };
            if outcome.is_ok() || board().read(is_stuck) {
                return outcome;
            }
        }
        self.wait(deadline, awaited)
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
            (ticket, claims.grant(ticket, registry))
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
        while length != Length::Brief && !deadline.has_passed() {
            let delay = board().read(|Board { registry, claims }| claims.delay_for(self.ticket, registry));
            if self.wait(deadline.at_most(delay), awaited).is_ok() {
                // Those behind a replay that this now holds up may pass it.
                return board().change(|_| Ok(()));
            }
            board().change(|Board { registry, claims }| claims.excuse_holders(self.ticket, registry));
        }
        self.wait(deadline, awaited)
    }

    fn wait(&self, deadline: Deadline, awaited: &'static str) -> Result<()> {
        board().wait(deadline, awaited, || Ok(()), |Board { registry, claims }| claims.grant(self.ticket, registry))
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
        assert!(matches!(refusal, Err(Error::Timeout { timeout: super::PATIENCE, .. })), "{refusal:?}");
        elsewhere()
    }
}
