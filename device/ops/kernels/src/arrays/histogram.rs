//! Bins of equal width.

use bytemuck::{Pod, Zeroable};
use tidegate_device::{Order, bf16, f16};
use tidegate_ops_device::arrays::Binning;

use super::{Float, Of};

/// For integers. `start` is the key in `order` at which the first bin begins.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the summary says")]
pub struct Bins {
    pub order: Order,
    pub start: u64,
    pub width: u64,
}

/// For floats. The type that they are computed in has both numbers exactly.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the summary says")]
pub struct FloatBins {
    pub start: f64,
    pub width: f64,
}

macro_rules! binnings {
    ($($unsigned:ty),*; $($float:ty),*) => {
        $(impl Binning for Of<Bins, $unsigned> {
            type Item = $unsigned;

            #[inline(always)]
            fn bin(self, item: $unsigned) -> Option<usize> {
                let [key, start, width] = [self.0.order.key(item), self.0.start, self.0.width].map(|it| it as $unsigned);
                Some((key.checked_sub(start)? / width.max(1)) as usize)
            }
        })*

        $(impl Binning for Of<FloatBins, $float> {
            type Item = $float;

            #[inline(always)]
            fn bin(self, item: $float) -> Option<usize> {
                let [start, width] = [self.0.start, self.0.width].map(|it| it as <$float as Float>::Wide);
                (item.wide() >= start).then(|| ((item.wide() - start) / width) as usize)
            }
        })*

        tidegate_ops_device::histogram_kernel!($(Of<Bins, $unsigned>,)* $(Of<FloatBins, $float>),*);
    };
}
binnings!(u8, u16, u32, u64; f16, bf16, f32, f64);
