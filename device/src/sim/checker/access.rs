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

/// The plain writes sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Write,
    /// The copy engine writes shared memory, and tells this mbarrier.
    LoadBox(u8),
    /// It writes device memory.
    StoreBox,
    Read,
    /// It reads shared memory for that.
    StoreSource,
    /// `wgmma` reads.
    Product,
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
        !matches!(self, Self::Read | Self::StoreSource | Self::Product | Self::Load(_))
    }

    pub fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::LoadBox(_) | Self::StoreBox | Self::Store(_))
    }

    /// None unless it is atomic.
    pub fn scope(self) -> Option<Scope> {
        match self {
            Self::Load(scope) | Self::Store(scope) | Self::Update(scope) => Some(scope),
            _ => None,
        }
    }

    /// If it is asynchronous, what clocks know it by when `thread` starts it: a number beyond those of the block's threads.
    #[inline]
    pub fn unit(self, thread: Thread) -> Option<Thread> {
        match self {
            Self::LoadBox(mbarrier) => Some(Thread(1024 + u16::from(mbarrier))),
            Self::Product => Some(Thread(2048 + thread.group() as u16)),
            Self::StoreSource => Some(Thread(3072 + thread.0)),
            // Nothing waits for these but the end of the launch.
            Self::StoreBox => Some(Thread(4096)),
            _ => None,
        }
    }
}

impl Stamp {
    #[inline]
    pub fn is_asynchronous(&self) -> bool {
        self.kind.unit(self.thread).is_some()
    }

    /// Whether the two race unless they are ordered.
    #[inline]
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let shared_scope = self.kind.scope().min(other.kind.scope());
        let are_atomic = shared_scope.is_some_and(|scope| scope > Scope::Block || self.block == other.block);
        (self.kind.writes() || other.kind.writes()) && !are_atomic
    }
}
