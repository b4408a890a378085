//! Where large requests went, when best fit would not lead there again.
//!
//! Such a choice depends on the pages that there are, and those change while a program warms up. A loop that chose anew each
//! time round would keep finding new layouts, which need new pages. So a request that meets the same live pieces again goes
//! where it went before, and a loop that repeats has no page left to ask of the driver.
//!
//! With several streams, even the best fit depends on how far each is known to have got, so every choice is remembered. At first
//! only the asking stream's live pieces count, so that one stream's new choice does not cost the others theirs.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::allocator::placement::FreeList;
use crate::driver::Extent;
use crate::id::DeviceAddress;

/// It forgets them all at this many, which take 2 MiB. A program that never repeats has no use for them.
const MOST: usize = 100_000;

/// A request, and the layout that it meets. A choice is only a hint, so two with the same key do no harm.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u64);

/// A layout is the sum of the hashes of live pieces, and a stream is named by its free list.
#[derive(Default)]
pub struct Choices {
    layout: u64,
    /// Of each stream that has had a piece.
    own_layouts: Vec<Option<u64>>,
    streams: usize,
    starts: FxHashMap<Key, DeviceAddress>,
}

impl Choices {
    #[inline(always)]
    pub fn has_several_streams(&self) -> bool {
        self.streams > 1
    }

    /// By the live pieces of `stream` alone.
    #[inline(always)]
    pub fn own_key(&self, bytes: usize, stream: FreeList) -> Key {
        let layout = self.own_layouts.get(stream.slot()).copied().flatten().unwrap_or(0);
        Key(layout ^ bytes as u64 ^ (stream.slot() as u64).rotate_right(16))
    }

    /// By the live pieces of every stream.
    pub fn full_key(&self, bytes: usize, stream: FreeList) -> Key {
        Key(self.own_key(bytes, stream).0.wrapping_add(self.layout.rotate_right(32)))
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<DeviceAddress> {
        self.starts.get(&key).copied()
    }

    pub fn remember(&mut self, key: Key, start: DeviceAddress) {
        if self.starts.len() >= MOST {
            self.starts.clear();
        }
        self.starts.insert(key, start);
    }

    pub fn forget(&mut self, key: Key) {
        self.starts.remove(&key);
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
        self.layout = self.layout.wrapping_add(hash);
        if let Some(Some(layout)) = self.own_layouts.get_mut(stream.slot()) {
            *layout = layout.wrapping_add(hash);
        } else {
            self.own_layouts.resize(self.own_layouts.len().max(stream.slot() + 1), None);
            self.own_layouts[stream.slot()] = Some(hash);
            self.streams += 1;
        }
    }
}

/// The hasher is nearly linear, so without the square, pieces that had swapped places would have the same sum.
#[inline(always)]
fn hash(Extent { start, bytes }: Extent) -> u64 {
    let hash = FxBuildHasher.hash_one((start.get(), bytes));
    hash.wrapping_mul(hash | 1)
}
