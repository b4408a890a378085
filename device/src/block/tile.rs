//! Moving a tile: between memory and the threads, and among the threads.

use bytemuck::Pod;

use super::Block;
use super::shared_tile::{Bytes16, SharedTile};
use crate::{Cell, ReadCell};

/// What a tile can be loaded from: a `T`, or a cell of one. Nothing else can implement it.
pub trait Get<T>: sealed::Sealed<T> {
    /// Its value.
    fn value(&self) -> T;
}

mod sealed {
    pub trait Sealed<T> {
        /// Sixteen bytes with the same kind of access.
        type Wide: super::Get<super::Bytes16>;
    }
}

macro_rules! get {
    ($($element:ty, $wide:ty: $this:ident => $value:expr;)*) => {$(
        impl<T: Pod> sealed::Sealed<T> for $element {
            type Wide = $wide;
        }

        impl<T: Pod> Get<T> for $element {
            #[inline(always)]
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            fn value(&$this) -> T {
                $value
            }
        }
    )*};
}

get! {
    T, Bytes16: self => *self;
    ReadCell<T>, ReadCell<Bytes16>: self => self.get();
    Cell<T>, Cell<Bytes16>: self => self.get();
}

/// Loads and stores are coalesced, at any alignment, and keep to the start of their slice, which may be shorter than a tile.
///
/// All but the striped ones go through shared memory of one tile's size. Those with the same `N` have it in common, if their `T` is the
/// same, or has the same size and that divides 16. With such a size, they are fastest if a thread's items are a multiple of 16 bytes
/// and the slice starts at one.
impl<const THREADS: usize> Block<THREADS> {
    /// Where this thread's `nth` item is in a *striped* tile. Each warp has a part of the tile, which it deals out among its lanes
    /// one item at a time. That is how memory is best read and written.
    #[inline(always)]
    pub fn striped<const N: usize>(self, nth: usize) -> usize {
        (self.me() / 32 * (32 * N as u32) + self.me() % 32) as usize + 32 * nth
    }

    /// How many of this thread's items are among the first `len` of a tile.
    #[inline(always)]
    pub fn count<const N: usize>(self, len: usize) -> u32 {
        Self::left_of::<N>(len, self.thread() * N).clamp(0, N as i32) as u32
    }

    /// As [`count`](Self::count), for a striped tile.
    #[inline(always)]
    pub fn count_striped<const N: usize>(self, len: usize) -> u32 {
        ((Self::left_of::<N>(len, self.striped::<N>(0)) + 31) >> 5).clamp(0, N as i32) as u32
    }

    /// LLVM would compare an unsigned difference in 64 bits, for each item.
    #[inline(always)]
    fn left_of<const N: usize>(len: usize, first: usize) -> i32 {
        const { assert!(N > 0 && N <= 1 << 16, "a thread has 1 to 65,536 items") };
        len.min(THREADS * N) as i32 - first as i32
    }

    /// Loads a tile. Items past the end of `from` are `fill`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn load<T: Pod, const N: usize>(self, from: &[impl Get<T>], fill: T) -> [T; N] {
        if N == 1 {
            return self.load_striped(from, fill);
        }
        let tile = SharedTile::of(self).within_warp(
            #[inline(always)]
            |tile| match Self::as_wides::<T, _, N>(from) {
                Some(from) => tile.copy_from(from),
                None => tile.write_striped(self.load_striped(from, fill)),
            },
        );
        tile.read()
    }

    /// Stores a tile, as far as `to` has room.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store<T: Pod, const N: usize>(self, items: [T; N], to: &[Cell<T>]) {
        if N == 1 {
            return self.store_striped(items, to);
        }
        let tile = SharedTile::of(self).within_warp(|tile| tile.write(items));
        match Self::as_wides::<T, _, N>(to) {
            Some(to) => tile.copy_to(to),
            None => self.store_striped(tile.read_striped(), to),
        }
    }

    /// As [`load`](Self::load), and leaves the tile striped.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn load_striped<T: Pod, const N: usize>(self, from: &[impl Get<T>], fill: T) -> [T; N] {
        let (mut items, count) = ([fill; N], self.count_striped::<N>(from.len()));
        for nth in 0..N {
            if (nth as u32) < count {
                // SAFETY: that many are within the length.
                items[nth] = unsafe { from.get_unchecked(self.striped::<N>(nth)) }.value();
            }
        }
        items
    }

    /// As [`store`](Self::store), for a striped tile.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store_striped<T: Pod, const N: usize>(self, items: [T; N], to: &[Cell<T>]) {
        let count = self.count_striped::<N>(to.len());
        for nth in 0..N {
            if (nth as u32) < count {
                // SAFETY: that many are within the length.
                unsafe { to.get_unchecked(self.striped::<N>(nth)) }.set(items[nth]);
            }
        }
    }

    /// Moves each item to its place in a new tile, and returns that, striped. Each place must be given once in the block, or
    /// threads race, and the tile has wrong values.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn scatter<T: Pod, const N: usize>(self, items: [T; N], places: [u32; N]) -> [T; N] {
        let tile = SharedTile::of(self).across_block(|tile| (0..N).for_each(|nth| tile.set(places[nth], items[nth])));
        tile.read_striped()
    }

    /// The same tile, striped.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn stripe<T: Pod, const N: usize>(self, items: [T; N]) -> [T; N] {
        if N == 1 { items } else { SharedTile::of(self).within_warp(|tile| tile.write(items)).read_striped() }
    }

    /// Undoes [`stripe`](Self::stripe).
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn unstripe<T: Pod, const N: usize>(self, items: [T; N]) -> [T; N] {
        if N == 1 { items } else { SharedTile::of(self).within_warp(|tile| tile.write_striped(items)).read() }
    }

    /// The first tile of `elements`, if it is whole and can move 16 bytes at a time.
    #[inline(always)]
    fn as_wides<T: Pod, E: Get<T>, const N: usize>(elements: &[E]) -> Option<&[E::Wide]> {
        let (start, len) = (elements.as_ptr(), THREADS * SharedTile::<T, THREADS, N>::WIDES);
        let is_possible = len > 0 && elements.len() >= THREADS * N && start.addr().is_multiple_of(16);
        // SAFETY: those bytes are in the slice and aligned, any bytes are numbers, and the view has the slice's kind of access.
        is_possible.then(|| unsafe { core::slice::from_raw_parts(start.cast(), len) })
    }
}
