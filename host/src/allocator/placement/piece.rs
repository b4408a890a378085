//! What a heap knows of each of its pieces, and where it keeps that.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use crate::driver::Extent;
use crate::timeline::{Points, TimelineIndex};

/// Where a free piece is listed, which says which streams it serves with no wait. Pieces of different streams never
/// merge, or a stalled stream would hold up memory that it never touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FreeList(u32);

impl FreeList {
    /// No stream yet: it has work on some other stream than its own. It merges only with pieces that have the very same work, so
    /// that it is not kept waiting by those freed after it.
    pub const UNASSIGNED: Self = Self(0);
    /// Any stream: it has no unfinished work.
    pub const IDLE: Self = Self(1);

    /// The one stream that has all of its unfinished work.
    #[inline(always)]
    pub fn of_stream(stream: TimelineIndex) -> Self {
        Self(2 + stream.get() as u32)
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PieceId(NonZeroU32);

impl PieceId {
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN);

    #[inline(always)]
    pub(super) fn slot(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Taken,
    Free(FreeList),
    Vacant,
}

pub(super) struct Piece {
    pub extent: Extent,
    /// The neighbours within its range.
    pub below: Option<PieceId>,
    pub above: Option<PieceId>,
    pub state: State,
    /// Empty unless it is free.
    pub pending: Points,
    /// Whether any of the heap's idle stretches may lie in it.
    pub has_idle_stretches: bool,
}

/// Pieces by identity. A slot that is not in use is `Taken`.
#[derive(Default)]
pub(super) struct Pieces {
    slots: Vec<Piece>,
    unused: Vec<PieceId>,
}

impl Pieces {
    #[inline(always)]
    pub fn add(&mut self, piece: Piece) -> PieceId {
        if let Some(id) = self.unused.pop() {
            self[id] = piece;
            return id;
        }
        self.slots.push(piece);
        PieceId(u32::try_from(self.slots.len()).ok().and_then(NonZeroU32::new).expect("no device has 2^32 pieces"))
    }

    /// Returns the piece's unfinished work.
    #[inline(always)]
    pub fn remove(&mut self, id: PieceId) -> Points {
        self.unused.push(id);
        self[id].state = State::Taken;
        std::mem::take(&mut self[id].pending)
    }
}

impl Index<PieceId> for Pieces {
    type Output = Piece;

    #[inline(always)]
    fn index(&self, id: PieceId) -> &Piece {
        &self.slots[id.slot()]
    }
}

impl IndexMut<PieceId> for Pieces {
    #[inline(always)]
    fn index_mut(&mut self, id: PieceId) -> &mut Piece {
        &mut self.slots[id.slot()]
    }
}

/// Pieces in order, each at most once. By the time that one comes out, its identity may have passed to another piece.
#[derive(Default)]
pub(super) struct PieceQueue {
    order: VecDeque<PieceId>,
    is_listed: Vec<bool>,
}

impl PieceQueue {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub fn push(&mut self, id: PieceId) {
        if id.slot() >= self.is_listed.len() {
            self.is_listed.resize(id.slot() + 1, false);
        }
        if !std::mem::replace(&mut self.is_listed[id.slot()], true) {
            self.order.push_back(id);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<PieceId> {
        self.order.pop_front().inspect(|id| self.is_listed[id.slot()] = false)
    }
}
