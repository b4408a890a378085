//! The numbers that a tile can hold.

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use crate::float::{Half, f8e4m3, f8e5m2};
use crate::operations::Format;

/// What a tile or a tensor map can hold: `f32`, or a [`Factor`].
pub trait Element: sealed::Paired + Send + Sync {
    /// The nearest to `x`, and on a tie the even one. The 8-bit floats saturate.
    fn from_f32(x: f32) -> Self;

    /// The same number as an `f32`.
    fn to_f32(self) -> f32;
}

/// What the tensor cores multiply: [`bf16`], [`f16`](struct@f16), and on Hopper [`f8e4m3`] and [`f8e5m2`].
pub trait Factor: Element + sealed::Formatted {}

pub(super) mod sealed {
    use super::{Format, Pod};

    pub trait Paired: Pod {
        /// Two neighbours in a row, as registers hold them.
        type Pair: Pod;

        fn pack(pair: [f32; 2]) -> Self::Pair;

        fn unpack(pair: Self::Pair) -> [f32; 2];
    }

    pub trait Formatted {
        const FORMAT: Format;
    }
}

impl Element for f32 {
    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        x
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

impl sealed::Paired for f32 {
    type Pair = [f32; 2];

    #[inline(always)]
    fn pack(pair: [f32; 2]) -> Self::Pair {
        pair
    }

    #[inline(always)]
    fn unpack(pair: Self::Pair) -> [f32; 2] {
        pair
    }
}

macro_rules! factors {
    ($($type:ident: $format:ident, $from:ident, $to:ident, $pair:ty, $class:ident, $instruction:literal from $feature:literal;)*) => {$(
        impl Factor for $type {}

        impl sealed::Formatted for $type {
            const FORMAT: Format = Format::$format;
        }

        impl Element for $type {
            #[inline(always)]
            fn from_f32(x: f32) -> Self {
                $type::$from(x)
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                $type::$to(self)
            }
        }

        impl sealed::Paired for $type {
            type Pair = $pair;

            #[inline(always)]
            fn pack([low, high]: [f32; 2]) -> $pair {
                #[cfg(not(target_feature = $feature))]
                return cast([$type::$from(low), $type::$from(high)]);
                #[cfg(target_feature = $feature)]
                return crate::backend::compute!(concat!($instruction, " {}, {}, {};"), $class <- reg32 high, low);
            }

            #[inline(always)]
            fn unpack(pair: $pair) -> [f32; 2] {
                let [low, high]: [Self; 2] = cast(pair);
                [$type::$to(low), $type::$to(high)]
            }
        }
    )*};
}

factors! {
    bf16: Bf16, narrow, widen, u32, reg32, "cvt.rn.bf16x2.f32" from "compute_80";
    f16: F16, narrow, widen, u32, reg32, "cvt.rn.f16x2.f32" from "compute_80";
    f8e4m3: E4m3, from_f32, to_f32, u16, reg16, "cvt.rn.satfinite.e4m3x2.f32" from "compute_90";
    f8e5m2: E5m2, from_f32, to_f32, u16, reg16, "cvt.rn.satfinite.e5m2x2.f32" from "compute_90";
}
