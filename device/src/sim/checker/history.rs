//! The accesses to one element that a later one could race with.

use smallvec::SmallVec;

use super::clock::Time;
use super::order::Order;
use crate::backend::launch::Site;
use crate::backend::position::{BlockNumber, Thread};
use crate::operations::Scope;

/// How many accesses of blocks that have ended are kept, in a launch whose blocks can come after one another.
const MOST_FROM_ENDED_BLOCKS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Write,
    Read,
    Load(Scope),
    Store(Scope),
    /// An atomic that both reads and writes.
    Update(Scope),
}

/// What a history has had since its last plain write, so that most accesses need look at none of it.
#[derive(Clone, Copy, Default)]
struct Summary {
    is_written: bool,
    has_reads: bool,
    has_atomic_writes: bool,
    has_block_atomics: bool,
}

#[derive(Clone, Copy)]
pub struct Stamp {
    pub block: BlockNumber,
    pub thread: Thread,
    pub time: Time,
    pub kind: Kind,
    pub site: Site,
}

#[derive(Clone, Default)]
pub struct History {
    /// The last plain write, if there has been one, and then what came since.
    stamps: SmallVec<[Stamp; 1]>,
    summary: Summary,
}

impl Kind {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::Load(_))
    }

    pub fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::Store(_))
    }

    /// None unless it is atomic.
    pub fn scope(self) -> Option<Scope> {
        match self {
            Self::Write | Self::Read => None,
            Self::Load(scope) | Self::Store(scope) | Self::Update(scope) => Some(scope),
        }
    }
}

impl Stamp {
    /// Whether the two race unless they are ordered.
    #[inline]
    fn conflicts_with(&self, other: &Self) -> bool {
        let shared_scope = self.kind.scope().min(other.kind.scope());
        let are_atomic = shared_scope.is_some_and(|scope| scope > Scope::Block || self.block == other.block);
        (self.kind.writes() || other.kind.writes()) && !are_atomic
    }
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
        let suspects = self.stamps.iter().take(if needs_all { usize::MAX } else { 1 });
        if let Some(earlier) = suspects.rev().find(|old| old.conflicts_with(&new) && !order.precedes(old, new.thread)) {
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

    /// Keeps the latest of each kind from each party. A resident block before its barrier is one party, and so are all
    /// that have ended unless something may order them.
    #[cold]
    fn compact(&mut self, order: &Order) {
        let party = |stamp: &Stamp| match order.barrier_of(stamp.block) {
            Some(barrier) => (stamp.kind, false, Some(stamp.block), (stamp.time >= barrier).then_some(stamp.thread)),
            None if order.has_released => (stamp.kind, true, Some(stamp.block), Some(stamp.thread)),
            None => (stamp.kind, true, None, None),
        };
        let mut parties: Vec<_> = self.stamps.drain(..).map(|stamp| (party(&stamp), stamp)).collect();
        parties.sort_unstable_by_key(|(party, stamp)| (*party, std::cmp::Reverse(stamp.time)));
        parties.dedup_by_key(|(party, _)| *party);
        let mut ended = 0;
        self.stamps.extend(parties.into_iter().filter_map(|((_, has_ended, ..), stamp)| {
            ended += usize::from(has_ended);
            (!has_ended || ended <= MOST_FROM_ENDED_BLOCKS).then_some(stamp)
        }));
        self.stamps.reserve(self.stamps.len());
    }
}
