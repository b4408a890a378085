//! Arithmetic on two floats of 16 bits at once.
//!
//! Each operation is the hardware's where the architecture has it, and otherwise goes by way of `f32`. That has over
//! twice the bits, so a sum or a product that is rounded to it first still narrows to the nearest half.

use core::fmt;
use core::marker::PhantomData;
use core::ops::{Add, AddAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use bytemuck::{Pod, Zeroable, cast};

use super::half::{Half, greater, lesser};
use crate::backend;
use crate::wide::Wide;

/// Two [`f16`](struct@half::f16)s or [`bf16`](half::bf16)s in one register, as CUDA's `half2`. One instruction computes
/// with both, and rounds each result to the nearest, and on a tie to the even one. Subnormals are kept.
///
/// ```
/// use tidegate_device::{Pair, prelude::*};
///
/// #[kernel(instances(<f16>, <bf16>))]
/// pub fn axpy<T: Half>(a: f32, x: &[T], y: &[Cell<T>]) {
///     let (a, i) = (Pair::narrow([a; 2]), thread::global_index());
///     if let Some((x, y)) = x.as_wide().get(i).zip(y.as_wide().get(i)) {
///         let (x, mut sums) = (x.pairs(), y.get().pairs());
///         for k in 0..4 {
///             sums[k] += a * x[k];
///         }
///         y.set(Wide::from_pairs(sums));
///     }
/// }
/// ```
///
/// Every device gives the same bits, with the two exceptions that `f32` has. A NaN's sign and payload may differ, and
/// `a * b + c` may round only once unless it is built with `fuse_multiply_add(false)`.
///
/// A kernel that is built for less than compute capability 8.0 takes several instructions for all arithmetic in `bf16`,
/// and for `min`, `max` and `narrow` in `f16`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pair<T>(u32, PhantomData<T>);

// SAFETY: it is a `u32`.
unsafe impl<T: Half> Zeroable for Pair<T> {}
// SAFETY: likewise.
unsafe impl<T: Half> Pod for Pair<T> {}

/// Returns what an instruction gives, if the architecture has it for `T`. `$f16` is where it has it for that, and for
/// `bf16` it takes 8.0. The instruction is the text before and after the type.
macro_rules! return_from_hardware {
    ($f16:meta, $before:literal, $after:literal, $($operand:expr),*) => {
        #[cfg($f16)]
        if backend::is_f16::<T>() {
            return Self(backend::compute!(concat!($before, "f16x2", $after), reg32 <- reg32 $($operand),*), PhantomData);
        }
        #[cfg(target_feature = "compute_80")]
        if !backend::is_f16::<T>() {
            return Self(backend::compute!(concat!($before, "bf16x2", $after), reg32 <- reg32 $($operand),*), PhantomData);
        }
    };
}

/// The sign of each number.
const SIGNS: u32 = 0x8000_8000;

impl<T: Half> Pair<T> {
    /// These numbers. The first has the lower address.
    #[inline(always)]
    pub fn new(numbers: [T; 2]) -> Self {
        cast(numbers)
    }

    /// This number twice.
    #[inline(always)]
    pub fn splat(number: T) -> Self {
        Self::new([number; 2])
    }

    /// The numbers.
    #[inline(always)]
    pub fn get(self) -> [T; 2] {
        cast(self)
    }

    /// The same numbers as `f32`s.
    #[inline(always)]
    pub fn widen(self) -> [f32; 2] {
        let [low, high] = self.get();
        [low.widen(), high.widen()]
    }

    /// The nearest to each of `numbers`, and on a tie the even one.
    #[inline(always)]
    pub fn narrow(numbers: [f32; 2]) -> Self {
        let [low, high] = numbers;
        return_from_hardware!(target_feature = "compute_80", "cvt.rn.", ".f32 {}, {}, {};", high, low);
        Self::new([T::narrow(low), T::narrow(high)])
    }

    /// `self * a + b`, rounded only once on every device.
    #[inline(always)]
    #[must_use]
    pub fn mul_add(self, a: Self, b: Self) -> Self {
        return_from_hardware!(target_arch = "nvptx64", "fma.rn.", " {}, {}, {}, {};", self.0, a.0, b.0);
        // The nearest `f32` could be a tie between two halves where the exact result is not. An odd one never is.
        let (x, a, b) = (self.widen(), a.widen(), b.widen());
        Self::narrow([backend::mul_add_to_odd(x[0], a[0], b[0]), backend::mul_add_to_odd(x[1], a[1], b[1])])
    }

    /// The lesser in each place. It passes over a NaN, and takes -0 to be less than 0.
    #[inline(always)]
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        return_from_hardware!(target_feature = "compute_80", "min.", " {}, {}, {};", self.0, other.0);
        let (a, b) = (self.get(), other.get());
        Self::new([lesser(a[0], b[0]), lesser(a[1], b[1])])
    }

    /// The greater in each place. It passes over a NaN, and takes 0 to be greater than -0.
    #[inline(always)]
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        return_from_hardware!(target_feature = "compute_80", "max.", " {}, {}, {};", self.0, other.0);
        let (a, b) = (self.get(), other.get());
        Self::new([greater(a[0], b[0]), greater(a[1], b[1])])
    }

    /// The numbers without their signs.
    #[inline(always)]
    #[must_use]
    pub fn abs(self) -> Self {
        return_from_hardware!(target_arch = "nvptx64", "abs.", " {}, {};", self.0);
        Self(self.0 & !SIGNS, PhantomData)
    }
}

impl<T: Half> Neg for Pair<T> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        return_from_hardware!(target_arch = "nvptx64", "neg.", " {}, {};", self.0);
        Self(self.0 ^ SIGNS, PhantomData)
    }
}

/// On a GPU, `tidegate-build` puts LLVM's instruction in the place of each `asm!`. So a product and a sum are fused, or
/// not, as those of `f32` are.
macro_rules! operators {
    ($($trait:ident $name:ident $opcode:literal;)*) => {pastey::paste! {$(
        impl<T: Half> $trait for Pair<T> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                #[cfg(target_arch = "nvptx64")]
                if backend::is_f16::<T>() {
                    return operators!(@marked $opcode, "half", self, other);
                }
                #[cfg(target_feature = "compute_80")]
                if !backend::is_f16::<T>() {
                    return operators!(@marked $opcode, "bfloat", self, other);
                }
                let (a, b) = (self.widen(), other.widen());
                Self::narrow([a[0].$name(b[0]), a[1].$name(b[1])])
            }
        }

        impl<T: Half> [<$trait Assign>] for Pair<T> {
            #[inline(always)]
            fn [<$name _assign>](&mut self, other: Self) {
                *self = self.$name(other);
            }
        }
    )*}};
    (@marked $opcode:literal, $element:literal, $a:ident, $b:ident) => {
        Self(
            backend::compute!(concat!("// tidegate pair ", $opcode, " ", $element, " {} {} {}"), reg32 <- reg32 $a.0, $b.0),
            PhantomData,
        )
    };
}
operators!(Add add "fadd"; Sub sub "fsub"; Mul mul "fmul";);

impl<T: Half + fmt::Debug> fmt::Debug for Pair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

impl<T: Half> Wide<T> {
    /// The numbers as [`Pair`]s, which takes no instruction.
    #[inline(always)]
    pub fn pairs(self) -> [Pair<T>; 4] {
        cast(self)
    }

    /// The numbers of these [`Pair`]s, which takes no instruction.
    #[inline(always)]
    pub fn from_pairs(pairs: [Pair<T>; 4]) -> Self {
        cast(pairs)
    }
}
