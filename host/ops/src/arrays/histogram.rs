//! Histograms.

use bytemuck::cast;
use tidegate::{Error, In, Kernel, Out, Readable, Result, Scalar, View, ViewMut, Writable, bf16, f16};
use tidegate_ops_device::arrays::Binning;
use tidegate_ops_device::arrays::histogram::shares;
use tidegate_ops_device::arrays::shares::{Shares, THREADS};
use tidegate_ops_kernels::arrays::histogram::{Bins, FloatBins};
use tidegate_ops_kernels::arrays::{Float, Of};

use super::kernels::{by_float, by_size};
use super::{ArrayOp, grid};
use crate::Ops;

/// An instance of the `histogram` that [`histogram_kernel!`](tidegate_ops_device::histogram_kernel) defines.
pub type HistogramKernel<B> = Kernel<(B, Shares, In<<B as Binning>::Item>, Out<u64>)>;

/// # Histograms
impl Ops {
    /// Writes to `counts` how many of `items` are in each bin. The first bin begins at `start`, and each has this `width`. Items in none, and
    /// NaNs, are not counted.
    ///
    /// An item's bin is `(item - start) / width`, rounded down. That is exact for integers. For floats it is computed in `f32`, or for `f64` in that.
    ///
    /// ```
    /// let device = tidegate::Device::simulated()?;
    /// let (ops, stream) = (tidegate_ops::Ops::load(&device)?, device.stream()?);
    /// let (ages, mut decades) = (stream.upload(&[7u8, 12, 19, 35, 80])?, stream.alloc(4)?);
    /// ops.histogram(0, 10, &ages, &mut decades)?.run(&stream)?;
    /// assert_eq!(stream.download(&decades)?, [1, 2, 0, 1]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn histogram<'a, T: Scalar>(
        &'a self,
        start: T,
        width: T,
        items: &'a impl Readable<T>,
        counts: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        let (items, counts, order) = (items.view(..)?, counts.view_mut(..)?, T::ASCENDING);
        let width_or_zero = order.key(width).saturating_sub(order.key(T::zeroed()));
        if width_or_zero == 0 {
            return Err(Error::invalid("a histogram's bins must have a width above zero"));
        }
        Ok(by_float!(self, T, kernels => {
            histogram(&kernels.histogram, float_bins(cast(start), cast(width))?, items.cast()?, counts)
        }, else by_size!(self, T, kernels => {
            let bins = Bins { order, start: order.key(start), width: width_or_zero };
            histogram(&kernels.integers.histogram, bins.into(), items.cast()?, counts)
        })))
    }

    /// As [`histogram`](Self::histogram), by a [`Binning`] of your own.
    pub fn histogram_with<'a, B: Binning>(
        &self,
        kernel: &'a HistogramKernel<B>,
        binning: B,
        items: &'a impl Readable<B::Item>,
        counts: &'a mut impl Writable<u64>,
    ) -> Result<ArrayOp<'a>> {
        Ok(histogram(kernel, binning, items.view(..)?, counts.view_mut(..)?))
    }
}

fn float_bins<T: Float<Wide: Into<f64>>>(start: T, width: T) -> Result<Of<FloatBins, T>> {
    let [start, width]: [f64; 2] = [start, width].map(|number| number.wide().into());
    if start.is_finite() && width.is_finite() {
        return Ok(FloatBins { start, width }.into());
    }
    Err(Error::invalid(format!("a histogram's start and width must be finite, and not {start} and {width}")))
}

fn histogram<'a, B: Binning>(
    kernel: &'a HistogramKernel<B>,
    binning: B,
    items: View<'a, B::Item>,
    mut counts: ViewMut<'a, u64>,
) -> ArrayOp<'a> {
    let shares = shares(1, items.len());
    ArrayOp::with_parts([], move |stream, []| {
        stream.fill(&mut counts, 0)?;
        stream.launch(kernel, grid(shares.per_row, THREADS), (binning, shares, &items, &mut counts))
    })
}
