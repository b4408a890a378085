//! A selection in one pass, with a block for each tile. It moves the items that it keeps to the front of the tile, and writes them from there.

use core::array::from_fn;

use bytemuck::Zeroable;
use tidegate_device::prelude::*;

use super::look_back::Tree;
use super::shares::{THREADS, choose, from_tile, with_items_per_thread};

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

/// Writes the items for which `predicate` holds, and the others to `rest` unless that is empty.
#[inline(always)]
pub fn select<P: Predicate>(
    predicate: P,
    items: &[P::Item],
    tree: &[Atomic<u64>],
    kept: &[Cell<P::Item>],
    rest: &[Cell<P::Item>],
    count: &Cell<u64>,
) {
    let (block, tree) = (Block::along_x(), Tree::of_grid(tree));
    with_items_per_thread!(size_of::<P::Item>(), N => {
        let items = from_tile::<_, N>(items, tree.nth);
        let mine: [P::Item; N] = block.load(items, Zeroable::zeroed());
        let chosen = choose::<N>(block, items.len(), |nth| predicate.holds(mine[nth]));
        write(block, tree, (mine, items.len()), chosen, [kept, rest], count);
    });
}

/// As [`select`], for the items whose flags are not zero.
#[inline(always)]
pub fn select_flagged<T: Pod>(
    flags: &[u8],
    items: &[T],
    tree: &[Atomic<u64>],
    kept: &[Cell<T>],
    rest: &[Cell<T>],
    count: &Cell<u64>,
) {
    let (block, tree) = (Block::along_x(), Tree::of_grid(tree));
    with_items_per_thread!(size_of::<T>(), N => {
        let (flags, items) = (from_tile::<_, N>(flags, tree.nth), from_tile::<_, N>(items, tree.nth));
        let flags: [u8; N] = block.load(flags, 0);
        let chosen = (0..N).fold(0, |bits, nth| bits | u64::from(flags[nth] != 0) << nth);
        write::<T, N>(block, tree, (block.load(items, T::zeroed()), items.len()), chosen, [kept, rest], count);
    });
}

/// Of the tile that this thread has `items` of, the first `len` are real. `chosen` has a bit for each item.
#[inline(always)]
fn write<T: Pod, const N: usize>(
    block: Block<THREADS>,
    tree: Tree<'_>,
    (items, len): ([T; N], usize),
    chosen: u64,
    [kept, rest]: [&[Cell<T>]; 2],
    count: &Cell<u64>,
) {
    let (first, is_last) = (tree.nth * THREADS * N, tree.nth == tree.blocks - 1);
    let in_block = block.exclusive_scan(chosen.count_ones(), 0, u32::wrapping_add);
    tree.publish(block, u64::from(in_block.total));

    let (mut next_kept, mut next_other) =
        (in_block.before, in_block.total + (block.thread() * N) as u32 - in_block.before);
    let places = from_fn(|nth| {
        let is_kept = (chosen >> nth) as u32 & 1;
        let place = if is_kept == 1 { next_kept } else { next_other };
        (next_kept, next_other) = (next_kept + is_kept, next_other + 1 - is_kept);
        place
    });
    let items = block.scatter(items, places);

    let (before, total) = (tree.before(block, 0, u64::wrapping_add) as usize, in_block.total as usize);
    if is_last && block.thread() == 0 {
        count.set((before + total) as u64);
    }
    block.store_striped(items, &kept[before..][..total]);
    if !rest.is_empty() {
        let rest = &rest[first - before..][..len.min(THREADS * N) - total];
        for nth in 0..N {
            if let Some(to) = rest.get(block.striped::<N>(nth).wrapping_sub(total)) {
                to.set(items[nth]);
            }
        }
    }
}
