//! The reductions, scans, selections, histograms and sorts of every scalar type.
//!
//! Only float arithmetic needs an instance for each type. The rest see a number's bits and an [`Order`](tidegate_device::Order), so one
//! instance serves all the types of a size.

pub mod folds;
pub mod histogram;
pub mod select;
pub mod sort;
pub mod top_k;

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use tidegate_device::{Half, bf16, f16};

/// The operation, predicate or binning `X`, for items of the type `T`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct Of<X, T>(X, PhantomData<T>);

impl<X, T> From<X> for Of<X, T> {
    fn from(what: X) -> Self {
        Self(what, PhantomData)
    }
}

/// A float, and the type that its arithmetic is done in.
pub trait Float: Pod + Send {
    /// `f32`, or for `f64` that.
    type Wide: Pod + Send;

    /// The same number.
    fn wide(self) -> Self::Wide;

    /// The nearest. Every NaN becomes the same one, since those of a GPU and a host differ.
    fn nearest(wide: Self::Wide) -> Self;
}

macro_rules! floats {
    ($($float:ty: $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Float for $float {
            type Wide = $wide;

            #[inline(always)]
            fn wide(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn nearest(wide: $wide) -> Self {
                if wide.is_nan() { Self::NAN } else { $narrow(wide) }
            }
        }
    )*};
}

floats! {
    f16: f32, Half::widen, Half::narrow;
    bf16: f32, Half::widen, Half::narrow;
    f32: f32, f32::from, f32::from;
    f64: f64, f64::from, f64::from;
}
