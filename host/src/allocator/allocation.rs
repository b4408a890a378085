//! What every source gives: an address, the work that its uses must follow, and the means to give it back.

use std::any::Any;

use super::caching::{CachedPiece, Taken};
use crate::driver::Extent;
use crate::id::DeviceAddress;
use crate::timeline::Points;

pub struct Allocation {
    pub start: DeviceAddress,
    /// The work that any use of the memory must come after.
    pub inherited: Points,
    pub owner: Owner,
}

/// What keeps some memory allocated.
pub enum Owner {
    /// The common case, which needs no box.
    Cached(CachedPiece),
    Other(Box<dyn Storage>),
}

/// Memory that knows how to give itself back.
pub trait Storage: Any + Send + Sync {
    /// Gives the memory back without waiting. It is in use until `after` has finished.
    fn release(self: Box<Self>, after: Points);
}

/// A closure that gives the memory back will do.
impl<F: FnOnce(Points) + Send + Sync + 'static> Storage for F {
    fn release(self: Box<Self>, after: Points) {
        self(after);
    }
}

impl Allocation {
    /// Memory that no work uses.
    pub fn idle(start: DeviceAddress, storage: impl Storage) -> Self {
        Self { start, inherited: Points::default(), owner: Box::new(storage).into() }
    }
}

impl From<Taken> for Allocation {
    #[inline]
    fn from(Taken { piece, start, inherited }: Taken) -> Self {
        Self { start, inherited, owner: Owner::Cached(piece) }
    }
}

impl Owner {
    /// Gives back `memory`, which is exactly what was asked for. It is in use until `after` has finished.
    #[inline(always)]
    pub fn release(self, memory: Extent, after: Points) {
        match self {
            Self::Cached(piece) => piece.release(memory, after),
            Self::Other(storage) => storage.release(after),
        }
    }
}

impl<S: Storage> From<Box<S>> for Owner {
    fn from(storage: Box<S>) -> Self {
        Self::Other(storage)
    }
}
