//! Where large requests went when best fit could not place them.
//!
//! Such a choice depends on the pages that there are, and those change while a program warms up. A loop that chose anew each
//! time round would keep finding new layouts, which need new pages. So a request that meets the same live pieces again goes
//! where it went before, and a loop that repeats has nothing left to ask of the driver.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::driver::Extent;
use crate::id::DeviceAddress;

/// It forgets them all at this many, which take 2 MiB. A program that never repeats has no use for them.
const MOST: usize = 100_000;

/// A choice is only a hint, so two layouts with the same hash do no harm.
#[derive(Default)]
pub struct Choices {
    /// The sum of the hashes of the live pieces.
    layout: u64,
    starts: FxHashMap<u64, DeviceAddress>,
}

impl Choices {
    #[inline(always)]
    pub fn get(&self, bytes: usize) -> Option<DeviceAddress> {
        self.starts.get(&self.key(bytes)).copied()
    }

    /// Must come before the piece is noted as taken.
    pub fn remember(&mut self, piece: Extent) {
        if self.starts.len() >= MOST {
            self.starts.clear();
        }
        self.starts.insert(self.key(piece.bytes), piece.start);
    }

    pub fn forget(&mut self, bytes: usize) {
        self.starts.remove(&self.key(bytes));
    }

    #[inline(always)]
    pub fn note_taken(&mut self, piece: Extent) {
        self.layout = self.layout.wrapping_add(hash(piece));
    }

    #[inline(always)]
    pub fn note_freed(&mut self, piece: Extent) {
        self.layout = self.layout.wrapping_sub(hash(piece));
    }

    #[inline(always)]
    fn key(&self, bytes: usize) -> u64 {
        self.layout ^ bytes as u64
    }
}

/// The hasher is nearly linear, so without the square, pieces that had swapped places would have the same sum.
#[inline(always)]
fn hash(Extent { start, bytes }: Extent) -> u64 {
    let hash = FxBuildHasher.hash_one((start.get(), bytes));
    hash.wrapping_mul(hash | 1)
}
