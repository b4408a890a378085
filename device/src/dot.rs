//! Dot products of four bytes.

/// `c` plus the products of `a` and `b`, place by place, in one instruction. It is CUDA's `__dp4a`.
///
/// Each of `a` and `b` is of `u8` or `i8`. The sum is a `u32` if both are unsigned, and otherwise an `i32`. It wraps.
///
/// An array of bytes is loaded a byte at a time. So load [`Wide`](crate::Wide)s, or cast from a `u32`.
///
/// ```
/// use tidegate_device::{dp4a, prelude::*};
///
/// /// The dot product of each 16 weights with their inputs.
/// #[kernel]
/// pub fn dots(weights: &[i8], x: &[u8], out: PerThread<i32>) {
///     for (i, out) in out {
///         let (weights, x) = (weights.as_wide()[i].get(), x.as_wide()[i].get());
///         *out = (0..4).fold(0, |sum, k| dp4a(weights.as_chunks().0[k], x.as_chunks().0[k], sum));
///     }
/// }
///
/// assert_eq!(dp4a([1i8, -2, 3, -4], [255u8, 1, 1, 1], 10), 262);
/// ```
#[inline(always)]
pub fn dp4a<A: DotWith<B>, B>(a: [A; 4], b: [B; 4], c: A::Sum) -> A::Sum {
    A::dp4a(a, b, c)
}

/// A byte that [`dp4a`] multiplies by a `B`. Each of the two is `u8` or `i8`.
pub trait DotWith<B>: sealed::Sealed<B> {
    /// What the products are added to.
    type Sum;

    #[doc(hidden)]
    fn dp4a(a: [Self; 4], b: [B; 4], c: Self::Sum) -> Self::Sum;
}

mod sealed {
    pub trait Sealed<B>: Sized {}
}

macro_rules! dots {
    ($($a:ty, $b:ty => $sum:ty, $instruction:literal;)*) => {$(
        impl sealed::Sealed<$b> for $a {}
        impl DotWith<$b> for $a {
            type Sum = $sum;

            #[inline(always)]
            fn dp4a(a: [$a; 4], b: [$b; 4], c: $sum) -> $sum {
                #[cfg(not(target_arch = "nvptx64"))]
                return (0..4).fold(c, |sum, i| sum.wrapping_add(<$sum>::from(a[i]) * <$sum>::from(b[i])));
                #[cfg(target_arch = "nvptx64")]
                return crate::backend::compute!(
                    concat!($instruction, " {}, {}, {}, {};"),
                    reg32 <- reg32 bytemuck::cast::<_, u32>(a), bytemuck::cast::<_, u32>(b), c
                );
            }
        }
    )*};
}

dots! {
    u8, u8 => u32, "dp4a.u32.u32";
    u8, i8 => i32, "dp4a.u32.s32";
    i8, u8 => i32, "dp4a.s32.u32";
    i8, i8 => i32, "dp4a.s32.s32";
}
