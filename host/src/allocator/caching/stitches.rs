//! Stitches: ranges of addresses at which scattered pages are mapped a second time, in a row (GMLake, ASPLOS 2024).
//!
//! The heap knows only a page's first address. Taking a stitch takes its parts there, with their work, and freeing it gives them
//! back. So a page is in use at one address at a time, nothing waits, and a stitch that is kept costs no memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::allocator::placement::{FreeList, Heap, PieceId, Placed};
use crate::driver::Extent;
use crate::id::DeviceAddress;
use crate::timeline::{Point, Points};

/// How many are kept.
const MOST: usize = 4096;

#[derive(Clone)]
pub struct Stitch {
    pub range: Extent,
    /// Whole pages at their first addresses, in the order that the range has them.
    pub parts: Arc<[Extent]>,
}

impl Stitch {
    /// Each part, and the same pages in the range.
    pub fn pairs(&self) -> impl Iterator<Item = (Extent, Extent)> {
        self.parts.iter().scan(self.range.start, |next, &part| {
            let start = std::mem::replace(next, next.byte_add(part.bytes));
            Some((part, Extent { start, ..part }))
        })
    }

    fn is_free(&self, heap: &Heap, usable: impl Fn(&Points) -> bool) -> bool {
        self.parts.iter().all(|&part| heap.can_take(part, &usable))
    }
}

struct Entry {
    stitch: Stitch,
    /// Empty unless it is taken.
    pieces: Vec<PieceId>,
    /// The work that it was last freed with.
    work: Points,
    last_taken: u64,
}

#[derive(Default)]
pub struct Stitches {
    by_start: FxHashMap<DeviceAddress, Entry>,
    by_size: BTreeSet<(usize, DeviceAddress)>,
    bytes: usize,
    takes: u64,
}

impl Stitches {
    pub fn add(&mut self, stitch: Stitch) {
        let Extent { start, bytes } = stitch.range;
        self.bytes += bytes;
        self.by_size.insert((bytes, start));
        self.by_start
            .insert(start, Entry { stitch, pieces: Vec::new(), work: Points::default(), last_taken: self.takes });
    }

    #[inline]
    pub fn at(&self, start: DeviceAddress) -> Option<&Stitch> {
        self.by_start.get(&start).map(|entry| &entry.stitch)
    }

    /// One of `bytes` that could be taken.
    pub fn find(&self, bytes: usize, heap: &Heap, usable: impl Fn(&Points) -> bool) -> Option<&Stitch> {
        let alike = self.by_size.range((bytes, DeviceAddress::NULL)..(bytes + 1, DeviceAddress::NULL));
        alike.filter_map(|&(_, start)| self.at(start)).find(|stitch| stitch.is_free(heap, &usable))
    }

    /// Takes it if all its parts are free, with work that is `usable`.
    pub fn take(&mut self, start: DeviceAddress, heap: &mut Heap, usable: impl Fn(&Points) -> bool) -> Option<Placed> {
        let entry = self.by_start.get_mut(&start).filter(|entry| entry.stitch.is_free(heap, usable))?;
        let mut pending = Points::default();
        for &part in entry.stitch.parts.iter() {
            let placed = heap.take_at(part, |_| true).expect("the parts are free, and do not overlap");
            pending.merge(&placed.pending);
            entry.pieces.push(placed.piece);
        }
        self.takes += 1;
        entry.last_taken = self.takes;
        Some(Placed { piece: entry.pieces[0], start, pending })
    }

    #[cold]
    pub fn give_back(&mut self, freed: Placed, heap: &mut Heap, free_list: FreeList) -> &Stitch {
        let entry = self.by_start.get_mut(&freed.start).expect("a taken stitch is kept");
        entry.pieces.drain(..).for_each(|piece| heap.give_back(piece, freed.pending.clone(), free_list));
        entry.work = freed.pending;
        &entry.stitch
    }

    /// Whether one of `bytes` may be added, if they may have so many `addresses` in all.
    pub fn has_room(&self, bytes: usize, addresses: usize) -> bool {
        self.by_start.len() < MOST && self.bytes.saturating_add(bytes) <= addresses
    }

    /// Takes out up to `count` that no buffer or work uses: those that have been unused for longest.
    pub fn evict(&mut self, count: usize) -> Vec<Stitch> {
        let unused = self.by_start.values().filter(|it| it.pieces.is_empty() && it.work.iter().all(Point::is_over));
        let mut ranges: Vec<_> = unused.map(|entry| (entry.last_taken, entry.stitch.range)).collect();
        ranges.sort_unstable_by_key(|&(last_taken, _)| last_taken);
        let remove = |(_, Extent { start, bytes })| {
            self.bytes -= bytes;
            self.by_size.remove(&(bytes, start));
            self.by_start.remove(&start).map(|entry| entry.stitch)
        };
        ranges.into_iter().take(count).filter_map(remove).collect()
    }

    pub fn len(&self) -> usize {
        self.by_start.len()
    }
}
