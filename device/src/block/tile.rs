//! Moving a tile: between memory and the threads, and among the threads.

use core::array::from_fn;

use bytemuck::Pod;

use super::Block;
use crate::{Cell, Lanes, ReadCell, thread};

/// What a tile can be loaded from: a `T`, or a cell of one.
pub trait Get<T> {
    /// Its value.
    fn value(&self) -> T;
}

macro_rules! get {
    ($($element:ty: $this:ident => $value:expr;)*) => {$(
        impl<T: Pod> Get<T> for $element {
            #[inline(always)]
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            fn value(&$this) -> T {
                $value
            }
        }
    )*};
}
get!(T: self => *self; ReadCell<T>: self => self.get(); Cell<T>: self => self.get(););

/// Loads and stores are coalesced, at any alignment, and keep to the start of their slice, which may be shorter than a tile.
///
/// All but the striped ones go through shared memory of one tile's size, which those with the same `T` and `N` have in common. An odd
/// `N` takes the fewest instructions.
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
        self.unstripe(self.load_striped(from, fill))
    }

    /// Stores a tile, as far as `to` has room.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store<T: Pod, const N: usize>(self, items: [T; N], to: &[Cell<T>]) {
        self.store_striped(self.stripe(items), to);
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
        let tile = SharedTile::<T, THREADS, N>::write(items, |nth| places[nth].min((THREADS * N - 1) as u32) as usize);
        thread::sync_threads();
        tile.read(|nth| self.striped::<N>(nth))
    }

    /// The same tile, striped.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn stripe<T: Pod, const N: usize>(self, items: [T; N]) -> [T; N] {
        self.within_warp(items, |nth| self.thread() * N + nth, |nth| self.striped::<N>(nth))
    }

    /// Undoes [`stripe`](Self::stripe).
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn unstripe<T: Pod, const N: usize>(self, items: [T; N]) -> [T; N] {
        self.within_warp(items, |nth| self.striped::<N>(nth), |nth| self.thread() * N + nth)
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn within_warp<T: Pod, const N: usize>(
        self,
        items: [T; N],
        place_given: impl Fn(usize) -> usize,
        place_taken: impl Fn(usize) -> usize,
    ) -> [T; N] {
        if N == 1 {
            return items;
        }
        let tile = SharedTile::<T, THREADS, N>::write(items, place_given);
        Lanes::ALL.sync();
        tile.read(place_taken)
    }
}

struct SharedTile<T: 'static, const THREADS: usize, const N: usize>(&'static [[Cell<T>; N]; THREADS]);

impl<T: Pod, const THREADS: usize, const N: usize> SharedTile<T, THREADS, N> {
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn write(items: [T; N], place: impl Fn(usize) -> usize) -> Self {
        let tile = Self(crate::shared![T; THREADS, N]);
        thread::sync_threads();
        for nth in 0..N {
            tile.cell(place(nth)).set(items[nth]);
        }
        tile
    }

    #[inline(always)]
    fn read(self, place: impl Fn(usize) -> usize) -> [T; N] {
        from_fn(|nth| self.cell(place(nth)).get())
    }

    /// Lanes that are an even number of cells apart would share banks, so then each 32 cells are in another order.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn cell(&self, place: usize) -> &Cell<T> {
        let cells = self.0.as_flattened();
        assert!(place < cells.len());
        // SAFETY: the cells are a multiple of 32, and the XOR stays among the same 32.
        unsafe { cells.get_unchecked(if N % 2 == 1 { place } else { place ^ (place / 32 % 32) }) }
    }
}
