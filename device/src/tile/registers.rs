//! A tile in a group's registers.
//!
//! Its layout is that of `wgmma`'s sums. Each warp has 16 of every 64 rows, and each of its lanes two of those, 8 apart. In each of
//! its rows a lane has a *pair* of neighbours out of every 8 columns.

use core::fmt;
use core::ops::Range;

use bytemuck::Zeroable;

use super::element::Element;
use super::per_row::{PartPerRow, PerRow, row_of};
use super::{GROUP_THREADS, index_in_group};
use crate::cell::Cell;
use crate::wide::{AsWide, Wide};

/// Stable Rust cannot compute an array's length from a tile's shape. What a smaller tile leaves unused takes no registers.
const MOST_PAIRS: usize = 64;

/// `ROWS` by `COLUMNS` numbers, dealt out among the threads of a group. Each thread runs a closure on the elements that it has.
/// Closures see every element as an `f32`, and count rows and columns from the tile's first.
///
/// `ROWS` is 64, 128, 192 or 256, and `COLUMNS` a multiple of 8. There are 16,384 elements at most.
///
/// ```
/// use tidegate_device::tile::Tile;
/// use tidegate_device::{bf16, fast};
///
/// fn softmax(scores: Tile<f32, 64, 128>) -> Tile<bf16, 64, 128> {
///     let weights = scores.zip_rows(scores.reduce_rows(f32::max), |score, highest| fast::exp(score - highest));
///     weights.zip_rows(weights.reduce_rows(|a, b| a + b), fast::div).convert()
/// }
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Tile<T: Element, const ROWS: u32, const COLUMNS: u32>(pub(crate) [T::Pair; MOST_PAIRS]);

/// The column of this thread's first element.
#[inline(always)]
fn first_column() -> u32 {
    index_in_group() % 4 * 2
}

impl<T: Element, const ROWS: u32, const COLUMNS: u32> Tile<T, ROWS, COLUMNS> {
    /// How many elements it has.
    pub const LEN: usize = {
        assert!(matches!(ROWS, 64 | 128 | 192 | 256), "a tile in registers has 64, 128, 192 or 256 rows");
        assert!(COLUMNS > 0 && COLUMNS.is_multiple_of(8), "a tile in registers has a multiple of 8 columns");
        assert!(ROWS * COLUMNS <= 16_384, "a tile in registers has 16,384 elements at most");
        (ROWS * COLUMNS) as usize
    };

    /// How many pairs a thread has.
    pub(crate) const PAIRS: usize = Self::LEN / 2 / GROUP_THREADS as usize;

    /// The index of the pair in a thread's `nth` row that is `column` columns after its first.
    #[inline(always)]
    pub(crate) fn index(nth: usize, column: u32) -> usize {
        nth / 2 * (COLUMNS as usize / 4) + column as usize / 4 + nth % 2
    }

    /// The reverse of `index`.
    #[inline(always)]
    fn place(index: usize) -> (usize, u32) {
        let (slab, within) = (index / (COLUMNS as usize / 4), index % (COLUMNS as usize / 4));
        (2 * slab + within % 2, within as u32 / 2 * 8)
    }

    /// `pair` is given the arguments of `index`.
    #[inline(always)]
    pub(crate) fn from_pairs(mut pair: impl FnMut(usize, u32) -> T::Pair) -> Self {
        let mut pairs = [T::Pair::zeroed(); MOST_PAIRS];
        for (index, place) in pairs[..Self::PAIRS].iter_mut().enumerate() {
            let (nth, column) = Self::place(index);
            *place = pair(nth, column);
        }
        Self(pairs)
    }

    #[inline(always)]
    pub(crate) fn pair(&self, nth: usize, column: u32) -> T::Pair {
        self.0[Self::index(nth, column)]
    }

    /// As `map`, for a function that also takes the arguments of `index`, with 1 added to the column for a pair's second.
    #[inline(always)]
    fn map_own(self, mut new: impl FnMut(usize, u32, f32) -> f32) -> Self {
        Self::from_pairs(|nth, column| {
            let mut pair = T::unpack(self.pair(nth, column));
            (0..2).for_each(|side| pair[side] = new(nth, column + side as u32, pair[side]));
            T::pack(pair)
        })
    }

    /// All zeros.
    #[inline(always)]
    pub fn zeros() -> Self {
        Self::from_pairs(|_, _| T::Pair::zeroed())
    }

    /// What `element` gives for each row and column.
    #[inline(always)]
    pub fn from_fn(mut element: impl FnMut(u32, u32) -> f32) -> Self {
        Self::zeros().map_at(|row, column, _| element(row, column))
    }

    /// The nearest numbers of another type.
    #[inline(always)]
    pub fn convert<U: Element>(self) -> Tile<U, ROWS, COLUMNS> {
        Tile::from_pairs(|nth, column| U::pack(T::unpack(self.pair(nth, column))))
    }

    /// What `new` makes of each element.
    #[inline(always)]
    pub fn map(self, mut new: impl FnMut(f32) -> f32) -> Self {
        self.map_own(|_, _, x| new(x))
    }

    /// What `new` makes of each row, column and element.
    #[inline(always)]
    pub fn map_at(self, mut new: impl FnMut(u32, u32, f32) -> f32) -> Self {
        self.map_own(|nth, column, x| new(row_of(nth), first_column() + column, x))
    }

    /// What `new` makes of each element and the same one of `other`.
    #[inline(always)]
    pub fn zip<U: Element>(self, other: Tile<U, ROWS, COLUMNS>, mut new: impl FnMut(f32, f32) -> f32) -> Self {
        self.map_own(|nth, column, x| new(x, U::unpack(other.pair(nth, column & !1))[column as usize % 2]))
    }

    /// What `new` makes of each element and its row's value.
    #[inline(always)]
    pub fn zip_rows<V: Copy>(self, values: PerRow<V, ROWS>, mut new: impl FnMut(f32, V) -> f32) -> Self {
        self.map_own(|nth, _, x| new(x, values.own(nth)))
    }

    /// Keeps the first `lengths` elements of each row, and replaces the rest by `filler`.
    #[inline(always)]
    pub fn mask(self, lengths: PerRow<u32, ROWS>, filler: f32) -> Self {
        let own = lengths.map(|length| length.saturating_sub(first_column()));
        self.map_own(|nth, column, x| if column < own.own(nth) { x } else { filler })
    }

    /// What `new` makes of a row's value, each even column, and the elements at that column and the next.
    #[inline(always)]
    pub fn map_pairs<V: Copy>(
        self,
        values: PerRow<V, ROWS>,
        mut new: impl FnMut(V, u32, [f32; 2]) -> [f32; 2],
    ) -> Self {
        Self::from_pairs(|nth, column| {
            T::pack(new(values.own(nth), first_column() + column, T::unpack(self.pair(nth, column))))
        })
    }

    /// Shows `visit` what [`map_pairs`](Self::map_pairs) would. It suits stores through cells.
    #[inline(always)]
    pub fn for_each_pair<V: Copy>(self, values: PerRow<V, ROWS>, mut visit: impl FnMut(V, u32, [f32; 2])) {
        for index in 0..Self::PAIRS {
            let (nth, column) = Self::place(index);
            visit(values.own(nth), first_column() + column, T::unpack(self.0[index]));
        }
    }

    /// Combines the elements of each row. `combine` must be commutative, and nearly associative.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn reduce_rows(self, combine: impl Fn(f32, f32) -> f32) -> PerRow<f32, ROWS> {
        self.reduce_parts(&combine).finish(&combine)
    }

    /// The first half of [`reduce_rows`](Self::reduce_rows), which exchanges nothing between threads. A loop can gather these,
    /// and finish once.
    #[inline(always)]
    pub fn reduce_parts(self, combine: impl Fn(f32, f32) -> f32) -> PartPerRow<f32, ROWS> {
        PartPerRow(PerRow::from_own(|nth| {
            // Two chains keep the pipeline fuller than one.
            let mut chains = T::unpack(self.pair(nth, 0));
            for eighth in 1..COLUMNS / 8 {
                let pair = T::unpack(self.pair(nth, 8 * eighth));
                chains = [combine(chains[0], pair[0]), combine(chains[1], pair[1])];
            }
            combine(chains[0], chains[1])
        }))
    }

    /// The `nth` run of `N` rows. Unless the compiler knows `nth`, the tile leaves its registers.
    #[inline(always)]
    #[track_caller]
    pub fn rows<const N: u32>(self, nth: u32) -> Tile<T, N, COLUMNS> {
        assert!(nth < ROWS / N, "the rows are outside the tile");
        Tile::from_pairs(|row, column| self.pair((nth * N / 32) as usize + row, column))
    }

    /// As [`rows`](Self::rows), for columns.
    #[inline(always)]
    #[track_caller]
    pub fn columns<const N: u32>(self, nth: u32) -> Tile<T, ROWS, N> {
        assert!(nth < COLUMNS / N, "the columns are outside the tile");
        Tile::from_pairs(|row, column| self.pair(row, nth * N + column))
    }

    /// The same tile, with `part` as its `nth` run of `N` [`columns`](Self::columns).
    #[inline(always)]
    #[track_caller]
    pub fn with_columns<const N: u32>(self, nth: u32, part: Tile<T, ROWS, N>) -> Self {
        assert!(nth < COLUMNS / N, "the columns are outside the tile");
        Self::from_pairs(
            |row, column| if column / N == nth { part.pair(row, column % N) } else { self.pair(row, column) },
        )
    }

    /// Deals the columns to two tiles of half the width, 8 at a time. With a matrix whose columns are arranged so, one product
    /// gives both inputs of a gate or a rotation.
    #[inline(always)]
    pub fn deinterleave<const HALF: u32>(self) -> [Tile<T, ROWS, HALF>; 2] {
        const { assert!(2 * HALF == COLUMNS, "each tile has half of the columns") };
        let half = |first: u32| Tile::from_pairs(|nth, column| self.pair(nth, first + 2 * column));
        [half(0), half(8)]
    }
}

/// Sums pass between blocks in the order in which threads hold them, which is the quickest.
impl<const ROWS: u32, const COLUMNS: u32> Tile<f32, ROWS, COLUMNS> {
    /// Keeps at least the first `rows` rows in `cells`, for [`sum_saved`](Self::sum_saved). It panics unless there are
    /// [`LEN`](Self::LEN) cells, aligned to 16 bytes.
    #[inline(always)]
    #[track_caller]
    pub fn save(self, cells: &[Cell<f32>], rows: u32) {
        let cells = cells[..Self::LEN].as_wide();
        for slab in 0..ROWS as usize / 64 {
            if row_of(2 * slab) >= rows {
                continue;
            }
            for index in Self::quads_of(slab) {
                let ([a, b], [c, d]) = (self.0[2 * index], self.0[2 * index + 1]);
                cells[Self::saved_at(index)].set(Wide::new([a, b, c, d]));
            }
        }
    }

    /// Adds up, in order, the tiles of this shape that are [saved](Self::save) one after another in `cells`, each with the same `rows`.
    #[inline(always)]
    #[track_caller]
    pub fn sum_saved(cells: &[Cell<f32>], rows: u32) -> Self {
        let (cells, mut sums) = (cells.as_wide(), Self::zeros());
        for slab in 0..ROWS as usize / 64 {
            if row_of(2 * slab) >= rows {
                continue;
            }
            for cells in cells.chunks_exact(Self::LEN / 4) {
                for index in Self::quads_of(slab) {
                    let quad = cells[Self::saved_at(index)].get().get();
                    (0..4).for_each(|nth| sums.0[2 * index + nth / 2][nth % 2] += quad[nth]);
                }
            }
        }
        sums
    }

    /// The indices of a thread's runs of two pairs, in the `slab`th 64 rows.
    #[inline(always)]
    fn quads_of(slab: usize) -> Range<usize> {
        slab * COLUMNS as usize / 8..(slab + 1) * COLUMNS as usize / 8
    }

    #[inline(always)]
    fn saved_at(quad: usize) -> usize {
        quad * GROUP_THREADS as usize + index_in_group() as usize
    }
}

impl<T: Element, const ROWS: u32, const COLUMNS: u32> fmt::Debug for Tile<T, ROWS, COLUMNS> {
    /// Shows the pairs that this thread has.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut entries = f.debug_map();
        self.for_each_pair(PerRow::from_fn(|row| row), |row, column, pair| _ = entries.entry(&(row, column), &pair));
        entries.finish()
    }
}
