//! Floats of 16 bits.

use half::{bf16, f16};

use crate::wide::Packed;

/// [`f16`](struct@f16) or [`bf16`], converted by the hardware. Their own `to_f32`, `from_f32` and operators work
/// too, but in software, which takes a dozen instructions or more. [`Pair`](super::Pair) computes in hardware.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel(instances(<f16>, <bf16>))]
/// pub fn halve<T: Half>(numbers: PerThread<T>) {
///     for (_, number) in numbers {
///         *number = T::narrow(number.widen() * 0.5);
///     }
/// }
/// ```
pub trait Half: Packed {
    /// The same number as an `f32`.
    fn widen(self) -> f32;

    /// The nearest to `x`, and on a tie the even one. For `bf16` that is one instruction from compute capability
    /// 8.0 on, if the kernel is built for that.
    fn narrow(x: f32) -> Self;
}

impl Half for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        #[cfg(not(target_arch = "nvptx64"))]
        return self.to_f32();
        #[cfg(target_arch = "nvptx64")]
        return crate::backend::compute!("cvt.f32.f16 {}, {};", reg32 <- reg16 self.to_bits());
    }

    #[inline(always)]
    fn narrow(x: f32) -> Self {
        #[cfg(not(target_arch = "nvptx64"))]
        return Self::from_f32(x);
        #[cfg(target_arch = "nvptx64")]
        return Self::from_bits(crate::backend::compute!("cvt.rn.f16.f32 {}, {};", reg16 <- reg32 x));
    }
}

impl Half for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(x: f32) -> Self {
        // It gives what `from_f32` does, in few enough instructions for a short loop to be unrolled.
        #[cfg(not(target_feature = "compute_80"))]
        {
            let bits = x.to_bits();
            let rounded = if x.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
            Self::from_bits((rounded >> 16) as u16)
        }
        #[cfg(target_feature = "compute_80")]
        return Self::from_bits(crate::backend::compute!("cvt.rn.bf16.f32 {}, {};", reg16 <- reg32 x));
    }
}

/// As PTX's `min`, which passes over a NaN and puts -0 before 0.
#[inline(always)]
pub fn lesser<T: Half>(a: T, b: T) -> T {
    let (x, y) = (a.widen(), b.widen());
    if x.is_nan() | (y < x) | (y == x) & y.is_sign_negative() { b } else { a }
}

/// As PTX's `max`, likewise.
#[inline(always)]
pub fn greater<T: Half>(a: T, b: T) -> T {
    let (x, y) = (a.widen(), b.widen());
    if x.is_nan() | (y > x) | (y == x) & y.is_sign_positive() { b } else { a }
}
