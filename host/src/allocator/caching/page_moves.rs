//! When pages move out of holes although there is room to grow.
//!
//! A move saves memory and costs driver calls, so a hole that a loop needs each time round is cheaper to keep.
//! The cache stays close to the peak of live bytes while a program does new things, and grows for what it repeats.

use std::collections::HashSet;

use crate::size::MIB;

/// The cache may exceed the peak of live bytes by this fraction, which is about what best fit loses when sizes are steady,
const SPARE_SHARE: usize = 16;
/// or by this much, so that a small program never waits for a move to save next to nothing.
const LEAST_SPARE: usize = 16 * MIB;

/// Some programs never repeat. A page costs about as much to move as to add, so moves that total this many times the memory
/// held bound the time that is spent on them.
const MOVES_PER_GROWTH: usize = 3;

/// A request that the cache must grow for.
#[derive(Clone, Copy)]
pub struct Miss {
    pub requested: usize,
    /// The bytes that were live when it came.
    pub live: usize,
    /// The bytes of the pages that it lacks.
    pub growth: usize,
    /// What would be held with those.
    pub held: usize,
    /// The most bytes that have been live, counting the request's.
    pub peak_live: usize,
}

impl Miss {
    /// By how much the cache would be too large for its peak.
    pub fn excess(self) -> usize {
        self.held.saturating_sub(self.peak_live.saturating_add(LEAST_SPARE.max(self.peak_live / SPARE_SHARE)))
    }
}

#[derive(Default)]
pub struct PageMoves {
    /// The requested and the live bytes of each miss so far, which are the same each time round a loop. Each added or moved a
    /// page, which bounds their number.
    misses: HashSet<(usize, usize)>,
    moved: usize,
}

impl PageMoves {
    /// How much of the growth should come out of holes.
    pub fn bytes_to_move(&self, miss: Miss) -> usize {
        if self.misses.contains(&(miss.requested, miss.live)) {
            return 0;
        }
        let allowance = miss.held.saturating_mul(MOVES_PER_GROWTH).saturating_sub(self.moved);
        miss.excess().min(miss.growth).min(allowance)
    }

    /// Notes that `miss` was met, with `moved` bytes out of holes.
    pub fn note(&mut self, miss: Miss, moved: usize) {
        self.misses.insert((miss.requested, miss.live));
        self.moved += moved;
    }
}
