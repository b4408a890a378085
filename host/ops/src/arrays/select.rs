//! Selecting and partitioning.

use std::ops::{Bound, RangeBounds};

use tidegate::{
    Error, In, Kernel, LaunchConfig, Out, OutPtr, Pod, Readable, Result, Scalar, Stream, View, ViewMut, Writable,
};
use tidegate_ops_device::arrays::Predicate;
use tidegate_ops_device::arrays::shares::{Shares, THREADS, tile_len};
use tidegate_ops_kernels::arrays::select::Within;

use super::kernels::by_size;
use super::{ArrayOp, check_len, grid};
use crate::Ops;

/// An instance of the `select` that [`select_kernel!`](tidegate_ops_device::select_kernel) defines.
pub type SelectKernel<P> = Kernel<(P, In<Item<P>>, Out<u64>, Out<Item<P>>, Out<Item<P>>, OutPtr<u64>)>;

type Item<P> = <P as Predicate>::Item;

/// Which items [`Ops::select`] keeps. That has an example.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Keep<'a, T> {
    /// Those whose flag is not zero. There is one for each item.
    Flagged(View<'a, u8>),
    /// Those between two bounds. Floats are in the order of `total_cmp`, so `0.0..` has the positive NaNs, and lacks `-0.0`.
    Within(Bound<T>, Bound<T>),
}

impl<T: Scalar> Keep<'_, T> {
    /// Those in `range`.
    pub fn within(range: impl RangeBounds<T>) -> Self {
        Self::Within(range.start_bound().cloned(), range.end_bound().cloned())
    }
}

/// # Selecting
///
/// The items stay in their order. An output has room for all of them, and what follows those that it gets is left as it was.
impl Ops {
    /// Copies some of `items` to `kept`, and writes how many to the one element of `count`.
    ///
    /// ```
    /// use tidegate_ops::{Keep, Ops};
    ///
    /// let device = tidegate::Device::simulated()?;
    /// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
    /// let (x, mut kept, mut count) = (stream.upload(&[5, -1, 9, 2])?, stream.alloc(4)?, stream.alloc(1)?);
    /// ops.select(Keep::within(0..9), &x, &mut kept, &mut count)?.run(&stream)?;
    /// let count = stream.download(&count)?[0] as usize;
    /// assert_eq!(stream.download(&kept.view(..count)?)?, [5, 2]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn select<'a, T: Scalar>(
        &'a self,
        keep: Keep<'a, T>,
        items: &'a impl Readable<T>,
        kept: &'a mut impl Writable<T>,
        count: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        self.select_scalars(keep, Selection::new(items, kept, None, count)?)
    }

    /// As [`select`](Self::select), and copies the other items to `rest`.
    pub fn partition<'a, T: Scalar>(
        &'a self,
        keep: Keep<'a, T>,
        items: &'a impl Readable<T>,
        kept: &'a mut impl Writable<T>,
        rest: &'a mut impl Writable<T>,
        count: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        self.select_scalars(keep, Selection::new(items, kept, Some(rest.view_mut(..)?), count)?)
    }

    /// As [`select`](Self::select), by a [`Predicate`] of your own.
    pub fn select_with<'a, P: Predicate>(
        &self,
        kernel: &'a SelectKernel<P>,
        predicate: P,
        items: &'a impl Readable<P::Item>,
        kept: &'a mut impl Writable<P::Item>,
        count: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        Ok(Selection::new(items, kept, None, count)?.by(kernel, predicate))
    }

    /// As [`partition`](Self::partition), by a predicate of your own.
    pub fn partition_with<'a, P: Predicate>(
        &self,
        kernel: &'a SelectKernel<P>,
        predicate: P,
        items: &'a impl Readable<P::Item>,
        kept: &'a mut impl Writable<P::Item>,
        rest: &'a mut impl Writable<P::Item>,
        count: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        Ok(Selection::new(items, kept, Some(rest.view_mut(..)?), count)?.by(kernel, predicate))
    }

    fn select_scalars<'a, T: Scalar>(&'a self, keep: Keep<'a, T>, selection: Selection<'a, T>) -> Result<ArrayOp<'a>> {
        Ok(match keep {
            Keep::Within(start, end) => {
                by_size!(self, T, kernels => selection.cast()?.by(&kernels.within, within(start, end).into()))
            }
            Keep::Flagged(flags) => {
                check_len("flags", flags.len(), selection.items.len())?;
                by_size!(self, T, kernels => selection.cast()?.op(move |stream, config, tree, it| {
                    stream.launch(&kernels.flagged, config, (&flags, &it.items, tree, &mut it.kept, &mut it.rest, &mut it.count))
                }))
            }
        })
    }
}

fn within<T: Scalar>(start: Bound<T>, end: Bound<T>) -> Within {
    let (order, greatest) = (T::ASCENDING, u64::MAX >> (64 - 8 * size_of::<T>()));
    let first = match start.map(|number| order.key(number)) {
        Bound::Included(key) => Some(key),
        Bound::Excluded(key) => (key < greatest).then(|| key + 1),
        Bound::Unbounded => Some(0),
    };
    let last = match end.map(|number| order.key(number)) {
        Bound::Included(key) => Some(key),
        Bound::Excluded(key) => key.checked_sub(1),
        Bound::Unbounded => Some(greatest),
    };
    let (first, last) = first.zip(last).unwrap_or((1, 0));
    Within { order, first, last }
}

struct Selection<'a, T> {
    items: View<'a, T>,
    kept: ViewMut<'a, T>,
    /// Empty unless it is a partition.
    rest: ViewMut<'a, T>,
    count: ViewMut<'a, u64>,
}

impl<'a, T: Pod> Selection<'a, T> {
    fn new(
        items: &'a impl Readable<T>,
        kept: &'a mut impl Writable<T>,
        rest: Option<ViewMut<'a, T>>,
        count: &'a mut impl Writable<u64>,
    ) -> Result<Self> {
        check_len("count", count.len(), 1)?;
        for (name, room) in [("kept", Some(kept.len())), ("rest", rest.as_ref().map(ViewMut::len))] {
            if let Some(room) = room.filter(|&room| room < items.len()) {
                let len = items.len();
                return Err(Error::invalid(format!(
                    "`{name}` has {room} elements, and needs room for all {len} items"
                )));
            }
        }
        let (nothing, kept) = kept.view_mut(..)?.split_at(0)?;
        Ok(Self { items: items.view(..)?, kept, rest: rest.unwrap_or(nothing), count: count.view_mut(..)? })
    }

    fn cast<U: Pod>(self) -> Result<Selection<'a, U>> {
        Ok(Selection { items: self.items.cast()?, kept: self.kept.cast()?, rest: self.rest.cast()?, count: self.count })
    }

    fn by<P: Predicate<Item = T>>(self, kernel: &'a SelectKernel<P>, predicate: P) -> ArrayOp<'a> {
        self.op(move |stream, config, tree, it| {
            stream.launch(kernel, config, (predicate, &it.items, tree, &mut it.kept, &mut it.rest, &mut it.count))
        })
    }

    fn op(
        mut self,
        launch: impl FnOnce(&Stream, LaunchConfig, &mut ViewMut<'_, u64>, &mut Self) -> Result<()> + 'a,
    ) -> ArrayOp<'a> {
        // With no items, one block still writes the count.
        let tiles = Shares::of_one_tile(self.items.len(), tile_len(size_of::<T>())).per_row;
        ArrayOp::with_tree::<u64>(tiles, move |stream, mut tree| {
            launch(stream, grid(tiles, THREADS), &mut tree, &mut self)
        })
    }
}
