//! Sorting. Each launch moves the pairs between the caller's buffers and a spare copy in the scratch.

use std::mem::swap;

use tidegate::{Pod, Result, Scalar, Stream, View, ViewMut, Writable};
use tidegate_device::Order;
use tidegate_ops_device::arrays::histogram;
use tidegate_ops_device::arrays::shares::{Shares, THREADS};
use tidegate_ops_device::arrays::sort::{Bits, DIGITS, Pass, SHORT_SHAPES, Short, keys_per_thread};

use super::kernels::{Sorter, by_size};
use super::{ArrayOp, check_len, grid, row_len, zeroed};
use crate::Ops;

/// Which end of the order comes first. Floats are in the order of `total_cmp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The least.
    Ascending,
    /// The greatest.
    Descending,
}

impl Direction {
    pub(super) fn order<T: Scalar>(self) -> Order {
        if self == Self::Ascending { T::ASCENDING } else { T::ASCENDING.reversed() }
    }
}

/// # Sorting
///
/// These are stable in either direction, and in place. The scratch is a little more than the size of what is sorted.
impl Ops {
    /// Sorts `keys`. [`ArrayOp`] has an example.
    pub fn sort<'a, K: Scalar>(&'a self, direction: Direction, keys: &'a mut impl Writable<K>) -> Result<ArrayOp<'a>> {
        self.sort_rows(direction, 1, keys)
    }

    /// Sorts `keys`, and moves the value at each one's index with it.
    ///
    /// ```
    /// use tidegate_ops::{Direction, Ops};
    ///
    /// let device = tidegate::Device::simulated()?;
    /// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
    /// let (mut scores, mut names) = (stream.upload(&[0.5, 2.0, 0.5])?, stream.upload(b"abc")?);
    /// ops.sort_pairs(Direction::Descending, &mut scores, &mut names)?.run(&stream)?;
    /// assert_eq!(stream.download(&names)?, b"bac");
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn sort_pairs<'a, K: Scalar, V: Pod>(
        &'a self,
        direction: Direction,
        keys: &'a mut impl Writable<K>,
        values: &'a mut impl Writable<V>,
    ) -> Result<ArrayOp<'a>> {
        self.sort_pairs_rows(direction, 1, keys, values)
    }

    /// As [`sort`](Self::sort), for each of so many `rows` of equal length.
    pub fn sort_rows<'a, K: Scalar>(
        &'a self,
        direction: Direction,
        rows: usize,
        keys: &'a mut impl Writable<K>,
    ) -> Result<ArrayOp<'a>> {
        let (order, keys) = (direction.order::<K>(), keys.view_mut(..)?);
        let row_len = row_len("keys", keys.len(), rows)?;
        let (nothing, keys) = keys.split_at(0)?;
        Ok(by_size!(self, K, kernels => {
            let sort = Sort { kernels: &kernels.sorts.by_bytes, order, rows, row_len, pieces: 0 };
            sort.in_place(Pairs { keys: keys.cast()?, values: nothing.cast()? })
        }))
    }

    /// As [`sort_pairs`](Self::sort_pairs), for each of so many `rows` of equal length.
    pub fn sort_pairs_rows<'a, K: Scalar, V: Pod>(
        &'a self,
        direction: Direction,
        rows: usize,
        keys: &'a mut impl Writable<K>,
        values: &'a mut impl Writable<V>,
    ) -> Result<ArrayOp<'a>> {
        let (order, keys, values) = (direction.order::<K>(), keys.view_mut(..)?, values.view_mut(..)?);
        check_len("values", values.len(), keys.len())?;
        let row_len = row_len("keys", keys.len(), rows)?;
        Ok(by_size!(self, K, kernels => if align_of::<V>() >= 4 {
            let sort = Sort { kernels: &kernels.sorts.by_words, order, rows, row_len, pieces: size_of::<V>() / 4 };
            sort.in_place(Pairs { keys: keys.cast()?, values: values.cast()? })
        } else {
            let sort = Sort { kernels: &kernels.sorts.by_bytes, order, rows, row_len, pieces: size_of::<V>() };
            sort.in_place(Pairs { keys: keys.cast()?, values: values.cast()? })
        }))
    }
}

pub(super) struct Pairs<'a, K, P> {
    pub keys: ViewMut<'a, K>,
    pub values: ViewMut<'a, P>,
}

impl<K: Pod, P: Pod> Pairs<'_, K, P> {
    fn reborrow(&mut self) -> Result<Pairs<'_, K, P>> {
        Ok(Pairs { keys: self.keys.view_mut(..)?, values: self.values.view_mut(..)? })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sort<'a, K: Bits, P: Bits> {
    pub kernels: &'a Sorter<K, P>,
    pub order: Order,
    pub rows: usize,
    pub row_len: usize,
    /// Of each value.
    pub pieces: usize,
}

impl<'a, K: Bits, P: Bits> Sort<'a, K, P> {
    fn in_place(self, mut pairs: Pairs<'a, K, P>) -> ArrayOp<'a> {
        ArrayOp::with_parts(self.parts(), move |stream, parts| {
            self.queue(stream, pairs.reborrow()?, parts, |first, others| match others {
                Some(pairs) => stream
                    .copy(&pairs.keys, &mut first.keys)
                    .and_then(|()| stream.copy(&pairs.values, &mut first.values)),
                None => Ok(()),
            })
        })
    }

    /// The first of the short shapes that holds a row.
    pub fn short_shape(self) -> Option<usize> {
        SHORT_SHAPES.iter().position(|[threads, keys]| self.row_len <= threads * keys)
    }

    fn tiles(self) -> Shares {
        Shares::of_one_tile(self.row_len, THREADS * keys_per_thread(size_of::<K>()))
    }

    /// The words of the counts of digits, and of the blocks' states.
    fn words(self) -> [usize; 2] {
        let of_row = if self.short_shape().is_some() { [0; 2] } else { [size_of::<K>(), self.tiles().per_row] };
        of_row.map(|count| self.rows * count * DIGITS)
    }

    /// The bytes of the spare keys, of the spare values and of the words.
    pub fn parts(self) -> [usize; 3] {
        let ([counts, states], len) = (self.words(), self.rows * self.row_len);
        [len * size_of::<K>(), len * self.pieces * size_of::<P>(), (counts + states) * size_of::<u64>()]
    }

    /// Leaves the sorted pairs in `out`. First `provide` puts them where the sort begins. That is `out` itself, or after an odd number of moves
    /// the spare copy, and then it is given `out` too.
    pub fn queue(
        self,
        stream: &Stream,
        mut out: Pairs<'_, K, P>,
        [keys, values, words]: [ViewMut<'_, u8>; 3],
        provide: impl FnOnce(&mut Pairs<'_, K, P>, Option<&Pairs<'_, K, P>>) -> Result<()>,
    ) -> Result<()> {
        if out.keys.is_empty() {
            return Ok(());
        }
        let mut spare = Pairs {
            keys: keys.cast()?.split_at(out.keys.len())?.0,
            values: values.cast()?.split_at(out.values.len())?.0,
        };
        let (mut from, mut to) = (out.reborrow()?, spare.reborrow()?);
        if self.short_shape().is_some() || size_of::<K>() == 1 {
            swap(&mut from, &mut to);
            provide(&mut from, Some(&to))?;
        } else {
            provide(&mut from, None)?;
        }
        if let Some(shape) = self.short_shape() {
            return self.queue_short(stream, shape, from.keys.view(..)?, from.values.view(..)?, to);
        }

        let (Self { kernels, order, rows, row_len, .. }, [counts, states]) = (self, self.words());
        let (mut counts, mut states) = zeroed(stream, words, counts + states)?.split_at(counts)?;
        let (shares, tiles) = (histogram::shares(rows, row_len), self.tiles());
        stream.launch(
            &kernels.count_digits,
            grid(rows * shares.per_row, THREADS),
            (order, shares, &from.keys, &mut counts),
        )?;
        let kernel = if self.pieces == kernels.special_pass.0 { &kernels.special_pass.1 } else { &kernels.pass };
        for byte in 0..size_of::<K>() as u32 {
            let pass = Pass { order, shares: tiles, byte, pieces: self.pieces as u32 };
            let arguments = (pass, &from.keys, &from.values, &counts, &mut states, &mut to.keys, &mut to.values);
            stream.launch(kernel, grid(rows * tiles.per_row, THREADS), arguments)?;
            swap(&mut from, &mut to);
        }
        Ok(())
    }

    /// Writes as many of each row's first as `to` has room for. With no `values`, each is its key's index in the row.
    pub fn queue_short(
        self,
        stream: &Stream,
        shape: usize,
        keys: View<'_, K>,
        values: View<'_, P>,
        mut to: Pairs<'_, K, P>,
    ) -> Result<()> {
        let (row_len, kept) = (self.row_len as u32, (to.keys.len() / self.rows) as u32);
        let short = Short { order: self.order, row_len, kept, pieces: self.pieces as u64 };
        let config = grid(self.rows, SHORT_SHAPES[shape][0]);
        stream.launch(&self.kernels.short[shape], config, (short, &keys, &values, &mut to.keys, &mut to.values))
    }
}
