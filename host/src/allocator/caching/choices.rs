//! Where large requests went, when best fit would not lead there again.
//!
//! Such a choice depends on the pages that there are, and those change while a program warms up. A loop that chose anew each
//! time round would keep finding new layouts, which need new pages. So a request that meets the same live pieces again goes
//! where it went before, and a loop that repeats has no page left to ask of the driver.
//!
//! With several streams, even the best fit depends on how far each is known to have got. Then every choice is remembered. Only the
//! asking stream's live pieces count, so that one stream's new choice does not cost the others theirs.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::allocator::placement::FreeList;
use crate::driver::Extent;
use crate::id::DeviceAddress;

/// It forgets them all at this many, which take 2 MiB. A program that never repeats has no use for them.
const MOST: usize = 100_000;

/// A choice is only a hint, so two layouts with the same hash do no harm. A stream is named by its free list.
#[derive(Default)]
pub struct Choices {
    /// For each stream that has had a piece, the sum of the hashes of its live ones.
    layouts: Vec<Option<u64>>,
    streams: usize,
    starts: FxHashMap<u64, DeviceAddress>,
}

impl Choices {
    #[inline(always)]
    pub fn has_several_streams(&self) -> bool {
        self.streams > 1
    }

    #[inline(always)]
    pub fn get(&self, bytes: usize, stream: FreeList) -> Option<DeviceAddress> {
        self.starts.get(&self.key(bytes, stream)).copied()
    }

    /// Must come before the piece is noted as taken.
    pub fn remember(&mut self, piece: Extent, stream: FreeList) {
        if self.starts.len() >= MOST {
            self.starts.clear();
        }
        self.starts.insert(self.key(piece.bytes, stream), piece.start);
    }

    pub fn forget(&mut self, bytes: usize, stream: FreeList) {
        self.starts.remove(&self.key(bytes, stream));
    }

    #[inline(always)]
    pub fn note_taken(&mut self, piece: Extent, stream: FreeList) {
        self.add(hash(piece), stream);
    }

    #[inline(always)]
    pub fn note_freed(&mut self, piece: Extent, stream: FreeList) {
        self.add(hash(piece).wrapping_neg(), stream);
    }

    #[inline(always)]
    fn add(&mut self, hash: u64, stream: FreeList) {
        if let Some(Some(layout)) = self.layouts.get_mut(stream.slot()) {
            *layout = layout.wrapping_add(hash);
        } else {
            self.layouts.resize(self.layouts.len().max(stream.slot() + 1), None);
            self.layouts[stream.slot()] = Some(hash);
            self.streams += 1;
        }
    }

    #[inline(always)]
    fn key(&self, bytes: usize, stream: FreeList) -> u64 {
        let layout = self.layouts.get(stream.slot()).copied().flatten().unwrap_or(0);
        layout ^ bytes as u64 ^ (stream.slot() as u64).rotate_right(16)
    }
}

/// The hasher is nearly linear, so without the square, pieces that had swapped places would have the same sum.
#[inline(always)]
fn hash(Extent { start, bytes }: Extent) -> u64 {
    let hash = FxBuildHasher.hash_one((start.get(), bytes));
    hash.wrapping_mul(hash | 1)
}
