//! The first few items in some order, with their indices.

use tidegate::{Error, Readable, Result, Scalar, View, Writable};
use tidegate_ops_device::arrays::histogram;
use tidegate_ops_device::arrays::look_back::tree_len;
use tidegate_ops_device::arrays::shares::{Shares, THREADS, tile_len};
use tidegate_ops_device::arrays::sort::{Bits, DIGITS};
use tidegate_ops_device::arrays::top_k::{Cutoff, Search};

use super::kernels::{Sorts, by_size};
use super::sort::{Pairs, Sort};
use super::{ArrayOp, Direction, check_len, grid, row_len, zeroed};
use crate::Ops;

/// # Top-k
impl Ops {
    /// Fills `found` with the items that a stable sort would put first, in that order, and `indices` with where each is in `items`. So
    /// [`Direction::Descending`] finds the greatest, and among equals, the lowest indices.
    ///
    /// ```
    /// use tidegate_ops::{Direction, Ops};
    ///
    /// let device = tidegate::Device::simulated()?;
    /// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
    /// let (scores, mut best, mut indices) = (stream.upload(&[0.1, 0.7, 0.2, 0.9])?, stream.alloc(2)?, stream.alloc(2)?);
    /// ops.top_k(Direction::Descending, &scores, &mut best, &mut indices)?.run(&stream)?;
    /// assert_eq!((stream.download(&best)?, stream.download(&indices)?), (vec![0.9, 0.7], vec![3, 1]));
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn top_k<'a, T: Scalar>(
        &'a self,
        direction: Direction,
        items: &'a impl Readable<T>,
        found: &'a mut impl Writable<T>,
        indices: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        self.top_k_rows(direction, 1, items, found, indices)
    }

    /// As [`top_k`](Self::top_k), for each of so many `rows`, which all three buffers have. An index counts from the start of its row.
    pub fn top_k_rows<'a, T: Scalar>(
        &'a self,
        direction: Direction,
        rows: usize,
        items: &'a impl Readable<T>,
        found: &'a mut impl Writable<T>,
        indices: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        let (items, found, indices) = (items.view(..)?, found.view_mut(..)?, indices.view_mut(..)?);
        check_len("indices", indices.len(), found.len())?;
        let (k, row_len) = (row_len("found", found.len(), rows)?, row_len("items", items.len(), rows)?);
        if k > row_len {
            return Err(Error::invalid(format!("`found` asks for the first {k} of only {row_len} items")));
        }
        if k == 0 {
            return Ok(ArrayOp::with_parts([], |_, []| Ok(())));
        }
        Ok(by_size!(self, T, kernels => {
            let of_all = Sort { kernels: &kernels.sorts.by_words, order: direction.order::<T>(), rows, row_len, pieces: 2 };
            top_k(&kernels.sorts, of_all, k, items.cast()?, Pairs { keys: found.cast()?, values: indices.cast()? })
        }))
    }
}

/// `of_all` would sort every item with its index.
fn top_k<'a, K: Bits>(
    kernels: &'a Sorts<K>,
    of_all: Sort<'a, K, u32>,
    k: usize,
    items: View<'a, K>,
    out: Pairs<'a, K, u32>,
) -> ArrayOp<'a> {
    if let Some(shape) = of_all.short_shape() {
        return ArrayOp::with_parts([0], move |stream, [nothing]| {
            of_all.queue_short(stream, shape, items, nothing.view(..)?.cast()?, out)
        });
    }

    let (Sort { order, rows, row_len, .. }, sort, bytes) = (of_all, Sort { row_len: k, ..of_all }, size_of::<K>());
    let (shares, tiles) = (histogram::shares(rows, row_len), Shares::of_one_tile(row_len, tile_len(bytes)));
    let (counts, trees) = (rows * bytes * DIGITS, rows * tree_len::<[u64; 2]>(tiles.per_row));
    let [keys, values, words] = sort.parts();
    let parts = [keys, values, words, (counts + trees) * size_of::<u64>(), rows * bytes * size_of::<Cutoff>()];
    ArrayOp::with_parts(parts, move |stream, [keys, values, words, to_clear, cutoffs]| {
        let (mut counts, mut trees) = zeroed(stream, to_clear, counts + trees)?.split_at(counts)?;
        let mut cutoffs = cutoffs.cast()?;
        for counted in 0..bytes {
            let arguments = (Search { order, shares, k, counted }, &items, &mut counts, &mut cutoffs);
            stream.launch(&kernels.top_k_count, grid(rows * shares.per_row, THREADS), arguments)?;
        }
        sort.queue(stream, out, [keys, values, words], |to, _| {
            let (search, mut indices) =
                (Search { order, shares: tiles, k, counted: bytes }, to.values.view_mut(..)?.cast()?);
            let arguments = (search, &items, &mut counts, &mut cutoffs, &mut trees, &mut to.keys, &mut indices);
            stream.launch(&kernels.top_k_gather, grid(rows * tiles.per_row, THREADS), arguments)
        })
    })
}
