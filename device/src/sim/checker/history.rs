//! The accesses to one element that a later one could race with.

use smallvec::SmallVec;

use super::access::{Kind, Stamp};
use super::order::Order;
use crate::operations::Scope;

/// How many accesses of blocks that have ended are kept, in a launch whose blocks can come after one another.
const MOST_FROM_ENDED_BLOCKS: usize = 1024;

/// What a history has had since its last plain write, so that most accesses need look at none of it.
#[derive(Clone, Copy, Default)]
struct Summary {
    is_written: bool,
    has_reads: bool,
    has_atomic_writes: bool,
    has_block_atomics: bool,
}

#[derive(Clone, Default)]
pub struct History {
    /// The last plain write, if there has been one, and then what came since.
    stamps: SmallVec<[Stamp; 1]>,
    summary: Summary,
}

impl History {
    pub fn is_written(&self) -> bool {
        self.summary.is_written
    }

    pub fn clear(&mut self) {
        self.stamps.clear();
        self.summary = Summary::default();
    }

    /// Notes `new`, or returns an access that it races with.
    #[inline]
    pub fn add(&mut self, new: Stamp, order: &Order) -> Result<(), Stamp> {
        let Summary { has_reads, has_atomic_writes, has_block_atomics, .. } = self.summary;
        let needs_all = match new.kind {
            Kind::Write => true,
            Kind::Read => has_atomic_writes,
            atomic => has_block_atomics || atomic.scope() == Some(Scope::Block) || has_reads && atomic.writes(),
        };
        let candidates = self.stamps.iter().take(if needs_all { usize::MAX } else { 1 });
        if let Some(earlier) = candidates.rev().find(|old| old.conflicts_with(&new) && !order.precedes(old, new.thread))
        {
            return Err(*earlier);
        }

        match new.kind {
            Kind::Write => self.clear(),
            Kind::Read => self.summary.has_reads = true,
            atomic => {
                self.summary.has_atomic_writes |= atomic.writes();
                self.summary.has_block_atomics |= atomic.scope() == Some(Scope::Block);
            }
        }
        self.summary.is_written |= new.kind.writes();
        match self.stamps.last_mut() {
            // Whatever comes after a thread's later access comes after its earlier one.
            Some(last) if (last.block, last.thread, last.kind) == (new.block, new.thread, new.kind) => *last = new,
            _ => self.push(new, order),
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, new: Stamp, order: &Order) {
        if self.stamps.len() == self.stamps.capacity() && self.stamps.len() >= 32 {
            self.compact(order);
        }
        self.stamps.push(new);
    }

    /// Keeps the latest of each kind from each source. A resident block before its barrier is one source, and so are all
    /// that have ended unless something may order them.
    #[cold]
    fn compact(&mut self, order: &Order) {
        let source = |stamp: &Stamp| match order.barrier_of(stamp.block) {
            Some(barrier) => (stamp.kind, false, Some(stamp.block), (stamp.time >= barrier).then_some(stamp.thread)),
            None if order.has_released => (stamp.kind, true, Some(stamp.block), Some(stamp.thread)),
            None => (stamp.kind, true, None, None),
        };
        let mut sources: Vec<_> = self.stamps.drain(..).map(|stamp| (source(&stamp), stamp)).collect();
        sources.sort_unstable_by_key(|(source, stamp)| (*source, std::cmp::Reverse(stamp.time)));
        sources.dedup_by_key(|(source, _)| *source);
        let mut ended = 0;
        self.stamps.extend(sources.into_iter().filter_map(|((_, has_ended, ..), stamp)| {
            ended += usize::from(has_ended);
            (!has_ended || ended <= MOST_FROM_ENDED_BLOCKS).then_some(stamp)
        }));
        self.stamps.reserve(self.stamps.len());
    }
}
