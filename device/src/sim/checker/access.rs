//! One access to memory, and which two conflict.

use super::clock::Time;
use crate::backend::position::{BlockNumber, Thread};
use crate::backend::report::Site;
use crate::operations::Scope;

#[derive(Clone, Copy)]
pub struct Access {
    pub start: *const u8,
    pub bytes: usize,
    pub alignment: usize,
    pub kind: Kind,
    pub site: Site,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Write,
    Read,
    Load(Scope),
    Store(Scope),
    /// An atomic that both reads and writes.
    Update(Scope),
}

/// An access as a history keeps it: who made it, when and where.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub block: BlockNumber,
    pub thread: Thread,
    pub time: Time,
    pub kind: Kind,
    pub site: Site,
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
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let shared_scope = self.kind.scope().min(other.kind.scope());
        let are_atomic = shared_scope.is_some_and(|scope| scope > Scope::Block || self.block == other.block);
        (self.kind.writes() || other.kind.writes()) && !are_atomic
    }
}
