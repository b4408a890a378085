//! The shared memory that a tile moves through, and where each item lies in it.
//!
//! A warp only ever reads its own part. So before it writes there it need wait only for its own lanes, and whatever writes to other
//! warps' parts has a barrier on each side.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::{Block, Get};
use crate::{Cell, Lanes, Wide, thread};

pub(super) type Bytes16 = Wide<u32>;

pub(super) struct SharedTile<T: 'static, const THREADS: usize, const N: usize> {
    block: Block<THREADS>,
    cells: &'static [Cell<T>],
}

impl<T: Pod, const THREADS: usize, const N: usize> SharedTile<T, THREADS, N> {
    /// How many times 16 bytes a thread's items are. It is zero if they cannot move so.
    pub const WIDES: usize = {
        let bytes = N * size_of::<T>();
        if 16usize.is_multiple_of(size_of::<T>()) && bytes.is_multiple_of(16) { bytes / 16 } else { 0 }
    };

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn of(block: Block<THREADS>) -> Self {
        let cells = match size_of::<T>() {
            1 => Self::memory_of::<u8>(),
            2 => Self::memory_of::<u16>(),
            4 => Self::memory_of::<u32>(),
            8 => Self::memory_of::<u64>(),
            16 => Self::memory_of::<Bytes16>(),
            _ => Self::memory_of::<T>(),
        };
        Self { block, cells }
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn memory_of<Alike: Pod>() -> &'static [Cell<T>] {
        assert!(size_of::<Alike>() == size_of::<T>() && align_of::<Alike>() >= align_of::<T>());
        // SAFETY: the cells are of that size and alignment, and any bytes are a `T`.
        unsafe { core::slice::from_raw_parts(crate::shared![Alike; THREADS, N].as_ptr().cast(), THREADS * N) }
    }

    /// Each warp writes its own part, which its lanes can then read.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn within_warp(self, write: impl FnOnce(&Self)) -> Self {
        Lanes::ALL.sync();
        write(&self);
        Lanes::ALL.sync();
        self
    }

    /// Any thread writes anywhere, and then each can read its warp's part.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn across_block(self, write: impl FnOnce(&Self)) -> Self {
        thread::sync_threads();
        write(&self);
        thread::sync_threads();
        self
    }

    /// A place past the end is taken for the last.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn set(&self, place: u32, item: T) {
        Self::swizzled(self.cells, place.min((THREADS * N - 1) as u32) as usize).set(item);
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn write_striped(&self, items: [T; N]) {
        for nth in 0..N {
            self.cell(self.block.lane() + 32 * nth).set(items[nth]);
        }
    }

    #[inline(always)]
    pub fn read_striped(&self) -> [T; N] {
        from_fn(|nth| self.cell(self.block.lane() + 32 * nth).get())
    }

    /// Writes this thread's items side by side.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn write(&self, items: [T; N]) {
        if Self::WIDES == 0 {
            return (0..N).for_each(|nth| self.cell(self.block.lane() * N + nth).set(items[nth]));
        }
        for nth in 0..Self::WIDES {
            let bytes = &cast_slice::<T, u8>(&items)[16 * nth..][..16];
            self.wide(self.block.lane() * Self::WIDES + nth).set(pod_read_unaligned(bytes));
        }
    }

    /// Reads what [`write`](Self::write) would have written.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn read(&self) -> [T; N] {
        if Self::WIDES == 0 {
            return from_fn(|nth| self.cell(self.block.lane() * N + nth).get());
        }
        let mut items = [T::zeroed(); N];
        for nth in 0..Self::WIDES {
            let wide = self.wide(self.block.lane() * Self::WIDES + nth).get();
            cast_slice_mut::<T, u8>(&mut items)[16 * nth..][..16].copy_from_slice(bytes_of(&wide));
        }
        items
    }

    /// The warp copies its part from a whole tile.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn copy_from(&self, from: &[impl Get<Bytes16>]) {
        // All the loads come first, so that they are under way at once.
        let (from, mut wides) = (self.part_of(from, Self::WIDES), [Bytes16::zeroed(); N]);
        for nth in 0..Self::WIDES {
            wides[nth] = from[self.block.lane() + 32 * nth].value();
        }
        for nth in 0..Self::WIDES {
            self.wide(self.block.lane() + 32 * nth).set(wides[nth]);
        }
    }

    /// It copies its part to one.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn copy_to(&self, to: &[Cell<Bytes16>]) {
        let to = self.part_of(to, Self::WIDES);
        for nth in 0..Self::WIDES {
            to[self.block.lane() + 32 * nth].set(self.wide(self.block.lane() + 32 * nth).get());
        }
        // A striped load or store may follow, in which other lanes have these elements.
        Lanes::ALL.sync();
    }

    /// Here and in `wide`, a `place` is within the warp's part.
    #[inline(always)]
    fn cell(&self, place: usize) -> &Cell<T> {
        Self::swizzled(self.part_of(self.cells, N), place)
    }

    #[inline(always)]
    fn wide(&self, place: usize) -> &Cell<Bytes16> {
        // SAFETY: shared memory starts at a multiple of 16 bytes, and any bytes are numbers.
        let wides = unsafe { core::slice::from_raw_parts(self.cells.as_ptr().cast(), THREADS * Self::WIDES) };
        Self::swizzled(self.part_of(wides, Self::WIDES), place)
    }

    #[inline(always)]
    fn part_of<'a, E>(&self, tile: &'a [E], per_thread: usize) -> &'a [E] {
        &tile[(self.block.me() / 32 * (32 * per_thread as u32)) as usize..][..32 * per_thread]
    }

    /// If lanes were a multiple of 64 bytes apart, four or more would share banks. So then the pieces of 16 bytes in each 128 are in another order.
    #[inline(always)]
    fn swizzled<C>(cells: &[C], place: usize) -> &C {
        assert!(place < cells.len());
        let mut place = place as u32;
        if Self::WIDES > 0 && Self::WIDES.is_multiple_of(4) {
            let together = (16 / size_of::<C>()) as u32;
            place ^= place / (8 * together) % 8 * together;
        }
        // SAFETY: the cells are a multiple of 128 bytes, and the XOR stays among the same 128.
        unsafe { cells.get_unchecked(place as usize) }
    }
}
