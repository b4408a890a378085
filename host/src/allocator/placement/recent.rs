//! The few pieces that were freed last, kept in front of a heap.
//!
//! The next request is often for the size and free list of one of them, and then skips the heap's search, split and merge.

use super::ALIGNMENT;
use super::piece::FreeList;

/// A bit for each slot.
type Slots = u32;

const SLOTS: usize = Slots::BITS as usize;
const HASH_BITS: u32 = 7;

/// Free pieces that the heap has not been told of yet. `T` is what the owner knows of a piece.
///
/// The owner flushes it to the heap before concluding that nothing fits, so it never makes the heap grow. When it is full it
/// gives nothing until it has been flushed: after so many frees best fit would pack well, whereas each piece here may be all
/// that keeps a page mapped.
pub struct RecentFrees<T> {
    slots: [Option<Kept<T>>; SLOTS],
    occupied: Slots,
    /// Where the pieces are, by a hash of their size and free list.
    by_key: [Slots; 1 << HASH_BITS],
}

struct Kept<T> {
    piece: T,
    key: Key,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    bytes: usize,
    free_list: FreeList,
}

impl Key {
    /// Fibonacci hashing, which spreads powers of two.
    #[inline(always)]
    fn hash(self) -> usize {
        let number = (self.bytes / ALIGNMENT + (self.free_list.slot() << 16)) as u32;
        (number.wrapping_mul(0x9E37_79B9) >> (u32::BITS - HASH_BITS)) as usize
    }
}

impl<T> Default for RecentFrees<T> {
    fn default() -> Self {
        Self { slots: [const { None }; SLOTS], occupied: 0, by_key: [0; _] }
    }
}

impl<T> RecentFrees<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.occupied == 0
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.occupied == Slots::MAX
    }

    /// Keeps a piece of `bytes` that is bound for `free_list`. It must not be full.
    #[inline(always)]
    pub fn keep(&mut self, piece: T, bytes: usize, free_list: FreeList) {
        let (slot, key) = (self.occupied.trailing_ones() as usize, Key { bytes, free_list });
        self.slots[slot] = Some(Kept { piece, key });
        self.occupied |= 1 << slot;
        self.by_key[key.hash()] |= 1 << slot;
    }

    /// Takes a piece that is exactly what is asked for. It may overlook one.
    #[inline(always)]
    pub fn reuse(&mut self, bytes: usize, free_list: FreeList) -> Option<T> {
        let key = Key { bytes, free_list };
        let slot = self.by_key[key.hash()].trailing_zeros() as usize;
        self.slots.get(slot)?.as_ref().filter(|kept| kept.key == key && !self.is_full())?;
        self.take_from(slot).map(|(piece, _)| piece)
    }

    /// Takes any piece out, for the heap.
    pub fn evict(&mut self) -> Option<(T, FreeList)> {
        self.take_from(self.occupied.trailing_zeros() as usize)
    }

    /// The pieces, and their bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&T, usize)> {
        self.slots.iter().flatten().map(|kept| (&kept.piece, kept.key.bytes))
    }

    #[inline(always)]
    fn take_from(&mut self, slot: usize) -> Option<(T, FreeList)> {
        let Kept { piece, key } = self.slots.get_mut(slot)?.take()?;
        self.occupied &= !(1 << slot);
        self.by_key[key.hash()] &= !(1 << slot);
        Some((piece, key.free_list))
    }
}
