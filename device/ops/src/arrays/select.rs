//! A selection in one pass, with a block for each tile. A warp votes on 32 items at a time, and writes those that it keeps side by side.

use tidegate_device::prelude::*;

use super::look_back::Tree;
use super::shares::{THREADS, for_first, from_tile, with_items_per_thread};

/// Says which items to keep. Its value is passed to the kernel, so it can have fields.
///
/// ```
/// use bytemuck::{Pod, Zeroable};
/// use tidegate_ops_device::arrays::Predicate;
///
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[repr(C)]
/// pub struct MultipleOf(pub u32);
///
/// impl Predicate for MultipleOf {
///     type Item = u32;
///
///     fn holds(self, item: u32) -> bool {
///         item.is_multiple_of(self.0)
///     }
/// }
///
/// tidegate_ops_device::select_kernel!(MultipleOf);
/// ```
pub trait Predicate: Pod + Send {
    /// What is selected.
    type Item: Pod + Send;

    /// Whether to keep it.
    fn holds(self, item: Self::Item) -> bool;
}

/// Writes the items that it `keeps`, given each one's index, and the others to `rest` unless that is empty.
#[inline(always)]
pub fn select<T: Pod>(
    keeps: impl Fn(usize, T) -> bool,
    items: &[T],
    tree: &[Atomic<u64>],
    kept: &[Cell<T>],
    rest: &[Cell<T>],
    count: &Cell<u64>,
) {
    let (block, tree) = (Block::<THREADS>::along_x(), Tree::of_grid(tree));
    let is_last = tree.nth == tree.blocks - 1 && block.thread() == THREADS - 1;
    with_items_per_thread!(size_of::<T>(), N => {
        let (first, tile) = (tree.nth * THREADS * N, Tile::<T, N>::load(block, from_tile::<_, N>(items, tree.nth)));
        let chosen = tile.choose(|index, item| keeps(first + index, item));
        let before = tree.exclusive_scan(block, chosen.count(), 0, u64::wrapping_add);
        if is_last {
            count.set(before + chosen.count());
        }
        let before_warp = Lanes::ALL.shuffle(before, 0) as usize;
        chosen.write(&tile.items, kept, before_warp);
        if !rest.is_empty() {
            tile.others_than(chosen).write(&tile.items, rest, first + block.warp() * 32 * N - before_warp);
        }
    });
}

/// A thread's items of a striped tile, which may be short.
pub(super) struct Tile<T, const N: usize> {
    block: Block<THREADS>,
    pub items: [T; N],
    /// How many of those are real.
    pub count: u32,
}

/// A bit for each of a thread's items.
#[derive(Clone, Copy)]
pub(super) struct Chosen<const N: usize>(u32);

impl<T: Pod, const N: usize> Tile<T, N> {
    /// The first of `items`.
    #[inline(always)]
    pub fn load(block: Block<THREADS>, items: &[T]) -> Self {
        Self { block, items: block.load_striped(items, T::zeroed()), count: block.count_striped::<N>(items.len()) }
    }

    /// `chooses` is given an item's index in the tile.
    #[inline(always)]
    pub fn choose(&self, chooses: impl Fn(usize, T) -> bool) -> Chosen<N> {
        let mut bits = 0;
        for_first::<N>(self.count, |nth| {
            bits |= u32::from(chooses(self.block.striped::<N>(nth), self.items[nth])) << nth
        });
        Chosen(bits)
    }

    #[inline(always)]
    fn others_than(&self, chosen: Chosen<N>) -> Chosen<N> {
        Chosen(((1 << self.count) - 1) & !chosen.0)
    }
}

impl<const N: usize> Chosen<N> {
    #[inline(always)]
    pub fn count(self) -> u64 {
        self.0.count_ones().into()
    }

    /// The warp writes what its lanes have chosen of `items`, in the tile's order, from `start` on and as far as there is room.
    #[inline(always)]
    pub fn write<T: Pod>(self, items: &[T; N], to: &[Cell<T>], start: usize) {
        let (to, mut written) = (to.get(start..).unwrap_or_default(), 0);
        for nth in 0..N {
            let is_chosen = self.0 & 1 << nth != 0;
            let chosen = Lanes::ALL.ballot(is_chosen);
            let place = (written + (chosen & Lanes::below()).count()) as usize;
            if is_chosen & (place < to.len()) {
                to[place].set(items[nth]);
            }
            written += chosen.count();
        }
    }
}
