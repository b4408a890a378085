//! A cache of a few pieces, in front of a heap.

use super::ALIGNMENT;
use super::piece::FreeList;

/// A bit for each place on the shelf.
type Places = u32;

const PLACES: usize = Places::BITS as usize;
const HASH_BITS: u32 = 7;

/// Pieces that were freed lately, which the heap has not been told of yet. A request is often for the size and free list of
/// one of them, and then neither needs the heap. `T` is what its owner knows of a piece.
///
/// Its owner clears it before concluding that nothing fits. A full one gives nothing until it has been cleared: so many
/// frees leave room that best fit would pack, where the pieces here may each be all that keeps a page.
pub struct Shelf<T> {
    places: [Option<Kept<T>>; PLACES],
    occupied: Places,
    /// Where the pieces are, by a hash of their size and free list.
    by_kind: [Places; 1 << HASH_BITS],
}

struct Kept<T> {
    piece: T,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind {
    bytes: usize,
    free_list: FreeList,
}

impl Kind {
    /// Fibonacci hashing, which spreads powers of two.
    #[inline(always)]
    fn hash(self) -> usize {
        let number = (self.bytes / ALIGNMENT + (self.free_list.slot() << 16)) as u32;
        (number.wrapping_mul(0x9E37_79B9) >> (u32::BITS - HASH_BITS)) as usize
    }
}

impl<T> Default for Shelf<T> {
    fn default() -> Self {
        Self { places: [const { None }; PLACES], occupied: 0, by_kind: [0; _] }
    }
}

impl<T> Shelf<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.occupied == 0
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.occupied == Places::MAX
    }

    /// Keeps a piece of `bytes` that is bound for `free_list`. The shelf must not be full.
    #[inline(always)]
    pub fn keep(&mut self, piece: T, bytes: usize, free_list: FreeList) {
        let (place, kind) = (self.occupied.trailing_ones() as usize, Kind { bytes, free_list });
        self.places[place] = Some(Kept { piece, kind });
        self.occupied |= 1 << place;
        self.by_kind[kind.hash()] |= 1 << place;
    }

    /// Takes a piece that is exactly what is asked for. It may overlook one.
    #[inline(always)]
    pub fn reuse(&mut self, bytes: usize, free_list: FreeList) -> Option<T> {
        let kind = Kind { bytes, free_list };
        let place = self.by_kind[kind.hash()].trailing_zeros() as usize;
        self.places.get(place)?.as_ref().filter(|kept| kept.kind == kind && !self.is_full())?;
        self.take_from(place).map(|(piece, _)| piece)
    }

    /// Takes any piece off, for the heap.
    pub fn evict(&mut self) -> Option<(T, FreeList)> {
        self.take_from(self.occupied.trailing_zeros() as usize)
    }

    /// The pieces, and their bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&T, usize)> {
        self.places.iter().flatten().map(|kept| (&kept.piece, kept.kind.bytes))
    }

    #[inline(always)]
    fn take_from(&mut self, place: usize) -> Option<(T, FreeList)> {
        let Kept { piece, kind } = self.places.get_mut(place)?.take()?;
        self.occupied &= !(1 << place);
        self.by_kind[kind.hash()] &= !(1 << place);
        Some((piece, kind.free_list))
    }
}
