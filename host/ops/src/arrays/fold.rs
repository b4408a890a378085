//! Reductions and scans.

use tidegate::{Bool, In, Kernel, Out, OutPtr, Readable, Result, Scalar, View, ViewMut, Writable, bf16, f16};
use tidegate_ops_device::arrays::Fold;
use tidegate_ops_device::arrays::reduce::shares;
use tidegate_ops_device::arrays::scan::{SegmentTotal, item_bytes};
use tidegate_ops_device::arrays::shares::{Shares, THREADS, tile_len};
use tidegate_ops_kernels::arrays::folds::{First, FloatSum, Sum};

use super::kernels::{by_float, by_size};
use super::{ArrayOp, check_len, grid};
use crate::Ops;
use crate::scratch::Needs;

/// An instance of the `reduce` that [`fold_kernels!`](tidegate_ops_device::fold_kernels) defines.
pub type ReduceKernel<F> = Kernel<(F, Shares, In<<F as Fold>::Item>, Out<u64>, OutPtr<<F as Fold>::Output>)>;

/// An instance of its `scan`.
pub type ScanKernel<F> = Kernel<(F, Bool, In<<F as Fold>::Item>, Out<u64>, Out<<F as Fold>::Output>)>;

/// An instance of its `scan_segments`.
pub type SegmentsKernel<F> = Kernel<(F, Bool, In<u32>, In<<F as Fold>::Item>, Out<u64>, Out<<F as Fold>::Output>)>;

/// What [`Ops::reduce`] and [`Ops::scan`] make of scalars.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap. `f16` and `bf16` are summed as `f32`, and each result is rounded once.
    Sum,
    /// The least. Floats are in the order of `total_cmp`, so a NaN is beyond an infinity of its sign. Of no items it is the greatest value
    /// there is, which for floats is a NaN.
    Min,
    /// The greatest, likewise.
    Max,
}

/// Whether an item counts towards its own place in a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// The sums of `[1, 2, 3]` are `[1, 3, 6]`.
    Inclusive,
    /// They are `[0, 1, 3]`.
    Exclusive,
}

/// Evaluates `$work` with the kernels for a [`Reduction`] of `$T`, and the fold to pass them.
macro_rules! by_fold {
    ($ops:ident, $T:ty, $reduction:ident, $kernels:ident, $fold:ident => $work:expr) => {
        match $reduction {
            Reduction::Sum => by_float!($ops, $T, floats => {
                let ($kernels, $fold) = (&floats.sum, FloatSum.into());
                $work
            }, else by_size!($ops, $T, of_size => {
                let ($kernels, $fold) = (&of_size.integers.sum, Sum.into());
                $work
            })),
            Reduction::Min | Reduction::Max => by_size!($ops, $T, of_size => {
                let order = if $reduction == Reduction::Min { <$T>::ASCENDING } else { <$T>::ASCENDING.reversed() };
                let ($kernels, $fold) = (&of_size.first, First(order).into());
                $work
            }),
        }
    };
}

/// # Reducing and scanning
///
/// Floats are grouped by their positions alone. So the same items give the same bits on every run, every card and the simulated device.
impl Ops {
    /// Writes the sum, the least or the greatest of `items` to the one element of `out`.
    ///
    /// ```
    /// use tidegate_ops::{Ops, Reduction};
    ///
    /// let device = tidegate::Device::simulated()?;
    /// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
    /// let (x, mut least) = (stream.upload(&[2.0, -7.0, 3.0])?, stream.alloc(1)?);
    /// ops.reduce(Reduction::Min, &x, &mut least)?.run(&stream)?;
    /// assert_eq!(stream.download(&least)?, [-7.0]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn reduce<'a, T: Scalar>(
        &'a self,
        reduction: Reduction,
        items: &'a impl Readable<T>,
        out: &'a mut impl Writable<T>,
    ) -> Result<ArrayOp<'a>> {
        let (items, out) = (items.view(..)?, out.view_mut(..)?);
        by_fold!(self, T, reduction, kernels, fold => reduce(&kernels.reduce, fold, items.cast()?, out.cast()?))
    }

    /// Writes the running sum, minimum or maximum of `items` to `out`, which is as long.
    pub fn scan<'a, T: Scalar>(
        &'a self,
        kind: Scan,
        reduction: Reduction,
        items: &'a impl Readable<T>,
        out: &'a mut impl Writable<T>,
    ) -> Result<ArrayOp<'a>> {
        let (items, out) = (items.view(..)?, out.view_mut(..)?);
        by_fold!(self, T, reduction, kernels, fold => scan(kind, &kernels.scan, fold, items.cast()?, out.cast()?))
    }

    /// As [`scan`](Self::scan), and begins again with each segment. `segments` has a number for each item, and a segment is a run of equal ones.
    pub fn scan_segments<'a, T: Scalar>(
        &'a self,
        kind: Scan,
        reduction: Reduction,
        segments: &'a impl Readable<u32>,
        items: &'a impl Readable<T>,
        out: &'a mut impl Writable<T>,
    ) -> Result<ArrayOp<'a>> {
        let (segments, items, out) = (segments.view(..)?, items.view(..)?, out.view_mut(..)?);
        by_fold!(self, T, reduction, kernels, fold => {
            scan_segments(kind, &kernels.segments, fold, segments, items.cast()?, out.cast()?)
        })
    }

    /// As [`reduce`](Self::reduce), by an [operation of your own](tidegate_ops_device::arrays).
    pub fn reduce_with<'a, F: Fold>(
        &self,
        kernel: &'a ReduceKernel<F>,
        fold: F,
        items: &'a impl Readable<F::Item>,
        out: &'a mut impl Writable<F::Output>,
    ) -> Result<ArrayOp<'a>> {
        reduce(kernel, fold, items.view(..)?, out.view_mut(..)?)
    }

    /// As [`scan`](Self::scan), by an operation of your own.
    pub fn scan_with<'a, F: Fold>(
        &self,
        kind: Scan,
        kernel: &'a ScanKernel<F>,
        fold: F,
        items: &'a impl Readable<F::Item>,
        out: &'a mut impl Writable<F::Output>,
    ) -> Result<ArrayOp<'a>> {
        scan(kind, kernel, fold, items.view(..)?, out.view_mut(..)?)
    }

    /// As [`scan_segments`](Self::scan_segments), by an operation of your own.
    pub fn scan_segments_with<'a, F: Fold>(
        &self,
        kind: Scan,
        kernel: &'a SegmentsKernel<F>,
        fold: F,
        segments: &'a impl Readable<u32>,
        items: &'a impl Readable<F::Item>,
        out: &'a mut impl Writable<F::Output>,
    ) -> Result<ArrayOp<'a>> {
        scan_segments(kind, kernel, fold, segments.view(..)?, items.view(..)?, out.view_mut(..)?)
    }
}

fn reduce<'a, F: Fold>(
    kernel: &'a ReduceKernel<F>,
    fold: F,
    items: View<'a, F::Item>,
    mut out: ViewMut<'a, F::Output>,
) -> Result<ArrayOp<'a>> {
    check_len("out", out.len(), 1)?;
    let (kernel, shares) = (kernel.clone().overlapping(), shares::<F>(items.len()));
    Ok(ArrayOp::new(Needs { parts: [], has_counters: true }, move |stream, counters, []| {
        let arguments = (fold, shares, &items, &mut counters.cast()?, &mut out);
        stream.launch(&kernel, grid(shares.per_row + 1, THREADS), arguments)
    }))
}

fn scan<'a, F: Fold>(
    kind: Scan,
    kernel: &'a ScanKernel<F>,
    fold: F,
    items: View<'a, F::Item>,
    mut out: ViewMut<'a, F::Output>,
) -> Result<ArrayOp<'a>> {
    check_len("out", out.len(), items.len())?;
    let tiles = items.len().div_ceil(tile_len(item_bytes::<F>(false)));
    Ok(ArrayOp::with_tree::<F::Total>(tiles, move |stream, mut tree| {
        stream.launch(kernel, grid(tiles, THREADS), (fold, kind == Scan::Inclusive, &items, &mut tree, &mut out))
    }))
}

fn scan_segments<'a, F: Fold>(
    kind: Scan,
    kernel: &'a SegmentsKernel<F>,
    fold: F,
    segments: View<'a, u32>,
    items: View<'a, F::Item>,
    mut out: ViewMut<'a, F::Output>,
) -> Result<ArrayOp<'a>> {
    check_len("segments", segments.len(), items.len())?;
    check_len("out", out.len(), items.len())?;
    let tiles = items.len().div_ceil(tile_len(item_bytes::<F>(true)));
    Ok(ArrayOp::with_tree::<SegmentTotal<F::Total>>(tiles, move |stream, mut tree| {
        stream.launch(
            kernel,
            grid(tiles, THREADS),
            (fold, kind == Scan::Inclusive, &segments, &items, &mut tree, &mut out),
        )
    }))
}
