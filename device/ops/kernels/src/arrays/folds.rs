//! Sums, minima and maxima.

use bytemuck::{Pod, Zeroable};
use tidegate_device::{Order, bf16, f16};
use tidegate_ops_device::arrays::Fold;
use tidegate_ops_device::arrays::sort::Bits;

use super::{Float, Of};

/// It wraps, so it serves signed integers too.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sum;

/// The sum of floats.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FloatSum;

/// The first item in this order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct First(pub Order);

impl<T: Bits> Fold for Of<Sum, T> {
    type Item = T;
    type Total = T;
    type Output = T;

    #[inline(always)]
    fn empty(self) -> T {
        T::zeroed()
    }

    #[inline(always)]
    fn of(self, item: T) -> T {
        item
    }

    #[inline(always)]
    fn join(self, earlier: T, later: T) -> T {
        T::truncate(u64::wrapping_add(earlier.into(), later.into()))
    }

    #[inline(always)]
    fn output(self, total: T) -> T {
        total
    }
}

impl<T: Float<Wide: core::ops::Add<Output = T::Wide>>> Fold for Of<FloatSum, T> {
    type Item = T;
    type Total = T::Wide;
    type Output = T;

    #[inline(always)]
    fn empty(self) -> T::Wide {
        Zeroable::zeroed()
    }

    #[inline(always)]
    fn of(self, item: T) -> T::Wide {
        item.wide()
    }

    #[inline(always)]
    fn join(self, earlier: T::Wide, later: T::Wide) -> T::Wide {
        earlier + later
    }

    #[inline(always)]
    fn output(self, total: T::Wide) -> T {
        T::nearest(total)
    }
}

/// Its totals are keys.
impl<T: Bits> Fold for Of<First, T> {
    type Item = T;
    type Total = T;
    type Output = T;

    #[inline(always)]
    fn empty(self) -> T {
        T::truncate(u64::MAX)
    }

    #[inline(always)]
    fn of(self, item: T) -> T {
        T::truncate(self.0.0.key(item))
    }

    #[inline(always)]
    fn join(self, earlier: T, later: T) -> T {
        earlier.min(later)
    }

    #[inline(always)]
    fn output(self, total: T) -> T {
        self.0.0.number(total.into())
    }
}

tidegate_ops_device::fold_kernels!(
    Of<Sum, u8>, Of<Sum, u16>, Of<Sum, u32>, Of<Sum, u64>,
    Of<FloatSum, f16>, Of<FloatSum, bf16>, Of<FloatSum, f32>, Of<FloatSum, f64>,
    Of<First, u8>, Of<First, u16>, Of<First, u32>, Of<First, u64>,
);
