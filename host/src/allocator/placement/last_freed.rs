//! A cache of one piece, in front of a heap.

use super::piece::FreeList;

/// The latest piece to be freed, which the heap has not been told of yet. The next request is often for the
/// same size from the same free list, and then neither needs the heap. `T` is what its owner knows of a piece.
///
/// Its owner gives the piece back before any other use of the heap, so that no fit is missed.
pub struct LastFreed<T>(Option<Kept<T>>);

struct Kept<T> {
    piece: T,
    bytes: usize,
    free_list: FreeList,
}

impl<T> Default for LastFreed<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> LastFreed<T> {
    /// Keeps a piece of `bytes` that is bound for `free_list`. The one before must have been evicted.
    #[inline(always)]
    pub fn keep(&mut self, piece: T, bytes: usize, free_list: FreeList) {
        debug_assert!(self.0.is_none(), "a freed piece would be lost");
        self.0 = Some(Kept { piece, bytes, free_list });
    }

    /// Takes the piece, if it is exactly what is asked for.
    #[inline(always)]
    pub fn reuse(&mut self, bytes: usize, free_list: FreeList) -> Option<T> {
        self.0.take_if(|kept| kept.bytes == bytes && kept.free_list == free_list).map(|kept| kept.piece)
    }

    /// Takes the piece, for the heap.
    #[inline(always)]
    pub fn evict(&mut self) -> Option<(T, FreeList)> {
        self.0.take().map(|kept| (kept.piece, kept.free_list))
    }
}
