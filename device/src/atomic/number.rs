//! The numbers that can be atomic, and which operation each needs.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::backend::AtomicWord;
use crate::float::{greater, lesser};
use crate::operations::Update;

/// What an [`Atomic`](super::Atomic) can hold: an integer or a float, of 16, 32 or 64 bits.
///
/// For 16 bits, a GPU has instructions only to load, to store, to compare and exchange, and to add floats, which for `bf16`
/// takes compute capability 9.0. The other operations compare and exchange in a loop, which is slow where many threads meet.
pub trait Number: Pod + Arithmetic {}

pub trait Arithmetic {
    type Word: AtomicWord;
    const ADD: Update<Self::Word>;
    /// None for floats.
    const MIN_AND_MAX: Option<[Update<Self::Word>; 2]>;

    fn negated(self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($number:ty: $word:ty, $add:ident, $min_and_max:expr, $negate:expr, $lesser:expr, $greater:expr;)*) => {$(
        impl Number for $number {}
        impl Arithmetic for $number {
            type Word = $word;
            const ADD: Update<$word> = Update::$add;
            const MIN_AND_MAX: Option<[Update<$word>; 2]> = $min_and_max;

            #[inline(always)]
            fn negated(self) -> Self {
                $negate(self)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                $lesser(self, other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                $greater(self, other)
            }
        }
    )*};
}

numbers! {
    u16: u16, Add, Some([Update::Min, Update::Max]), u16::wrapping_neg, Ord::min, Ord::max;
    u32: u32, Add, Some([Update::Min, Update::Max]), u32::wrapping_neg, Ord::min, Ord::max;
    u64: u64, Add, Some([Update::Min, Update::Max]), u64::wrapping_neg, Ord::min, Ord::max;
    i16: u16, Add, Some([Update::MinSigned, Update::MaxSigned]), i16::wrapping_neg, Ord::min, Ord::max;
    i32: u32, Add, Some([Update::MinSigned, Update::MaxSigned]), i32::wrapping_neg, Ord::min, Ord::max;
    i64: u64, Add, Some([Update::MinSigned, Update::MaxSigned]), i64::wrapping_neg, Ord::min, Ord::max;
    f16: u16, AddFloat, None, core::ops::Neg::neg, lesser, greater;
    bf16: u16, AddBf16, None, core::ops::Neg::neg, lesser, greater;
    f32: u32, AddFloat, None, core::ops::Neg::neg, f32::min, f32::max;
    f64: u64, AddFloat, None, core::ops::Neg::neg, f64::min, f64::max;
}
