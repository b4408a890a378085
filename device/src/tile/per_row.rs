//! Values that go with the rows of a tile in registers. Four lanes share each row.

use super::index_in_group;
use crate::warp::Lanes;

/// The most rows that a thread has a part of.
const MOST_ROWS: usize = 8;

/// A value for each of a [`Tile`](super::Tile)'s rows, such as their sums. That type has an example.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PerRow<V, const ROWS: u32>([V; MOST_ROWS]);

/// For each row, a value of only those elements that this thread has, from [`Tile::reduce_parts`](super::Tile::reduce_parts).
///
/// ```
/// use tidegate_device::tile::{PartPerRow, PerRow, Tile};
///
/// fn sum_rows(tiles: impl Iterator<Item = Tile<f32, 64, 64>>) -> PerRow<f32, 64> {
///     let add = |a, b| a + b;
///     tiles.fold(PartPerRow::splat(0.0), |sums, tile| sums.join(tile.reduce_parts(add), add)).finish(add)
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PartPerRow<V, const ROWS: u32>(pub(super) PerRow<V, ROWS>);

/// Which of a tile's rows is this thread's `nth`.
#[inline(always)]
pub(super) fn row_of(nth: usize) -> u32 {
    let me = index_in_group();
    me / 32 * 16 + me % 32 / 4 + (nth / 2 * 64 + nth % 2 * 8) as u32
}

impl<V: Copy, const ROWS: u32> PerRow<V, ROWS> {
    const OWN: usize = {
        assert!(matches!(ROWS, 64 | 128 | 192 | 256), "a tile in registers has 64, 128, 192 or 256 rows");
        ROWS as usize / 32
    };

    /// What `value` gives for this thread's first row, its second, and so on.
    #[inline(always)]
    pub(super) fn from_own(mut value: impl FnMut(usize) -> V) -> Self {
        let mut values = [value(0); MOST_ROWS];
        (1..Self::OWN).for_each(|nth| values[nth] = value(nth));
        Self(values)
    }

    #[inline(always)]
    pub(super) fn own(&self, nth: usize) -> V {
        self.0[nth]
    }

    /// The same value for every row.
    #[inline(always)]
    pub fn splat(value: V) -> Self {
        Self([value; MOST_ROWS])
    }

    /// What `value` gives for each row. Several threads ask for each.
    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(u32) -> V) -> Self {
        Self::from_own(|nth| value(row_of(nth)))
    }

    /// What `new` makes of each value.
    #[inline(always)]
    pub fn map<W: Copy>(self, mut new: impl FnMut(V) -> W) -> PerRow<W, ROWS> {
        PerRow::from_own(|nth| new(self.0[nth]))
    }

    /// What `new` makes of each value and the same row's in `other`.
    #[inline(always)]
    pub fn zip<W: Copy, X: Copy>(self, other: PerRow<W, ROWS>, mut new: impl FnMut(V, W) -> X) -> PerRow<X, ROWS> {
        PerRow::from_own(|nth| new(self.0[nth], other.0[nth]))
    }

    /// Shows `visit` each row and its value, in one thread for each.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn for_each(self, mut visit: impl FnMut(u32, V)) {
        if index_in_group().is_multiple_of(4) {
            (0..Self::OWN).for_each(|nth| visit(row_of(nth), self.0[nth]));
        }
        // Otherwise ptxas would take the lanes to stay apart, and keep nothing in uniform registers.
        Lanes::ALL.sync();
    }
}

impl<V: Copy, const ROWS: u32> PartPerRow<V, ROWS> {
    /// The same value for every part of every row.
    #[inline(always)]
    pub fn splat(value: V) -> Self {
        Self(PerRow::splat(value))
    }

    /// Combines each part with the same one of `other`.
    #[inline(always)]
    pub fn join(self, other: Self, combine: impl FnMut(V, V) -> V) -> Self {
        Self(self.0.zip(other.0, combine))
    }

    /// What `new` makes of each part and its row's value.
    #[inline(always)]
    pub fn zip<W: Copy, X: Copy>(self, values: PerRow<W, ROWS>, new: impl FnMut(V, W) -> X) -> PartPerRow<X, ROWS> {
        PartPerRow(self.0.zip(values, new))
    }
}

impl<const ROWS: u32> PartPerRow<f32, ROWS> {
    /// Combines the parts of each row.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn finish(self, combine: impl Fn(f32, f32) -> f32) -> PerRow<f32, ROWS> {
        let PerRow(mut values) = self.0;
        for value in &mut values[..PerRow::<f32, ROWS>::OWN] {
            *value = combine(*value, Lanes::ALL.shuffle_xor(*value, 1));
            *value = combine(*value, Lanes::ALL.shuffle_xor(*value, 2));
        }
        PerRow(values)
    }
}

impl<const ROWS: u32> PartPerRow<bool, ROWS> {
    /// Whether it is true anywhere in the rows that this thread's warp has. A branch on the answer may work on tiles in
    /// registers, but not start a product, which takes the whole group.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn any_in_warp(self) -> bool {
        Lanes::ALL.any((0..PerRow::<bool, ROWS>::OWN).fold(false, |any, nth| any | self.0.0[nth]))
    }
}
