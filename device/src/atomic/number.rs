//! The numbers that can be atomic, and which operation each needs.

use bytemuck::Pod;

use crate::backend::AtomicWord;
use crate::operations::Update;

/// What an [`Atomic`](super::Atomic) can hold: an integer or a float, of 32 or 64 bits.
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
    ($($number:ty: $word:ty, $add:ident, $min_and_max:expr, $negate:expr;)*) => {$(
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
                self.min(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

numbers! {
    u32: u32, Add, Some([Update::Min, Update::Max]), u32::wrapping_neg;
    u64: u64, Add, Some([Update::Min, Update::Max]), u64::wrapping_neg;
    i32: u32, Add, Some([Update::MinSigned, Update::MaxSigned]), i32::wrapping_neg;
    i64: u64, Add, Some([Update::MinSigned, Update::MaxSigned]), i64::wrapping_neg;
    f32: u32, AddFloat, None, core::ops::Neg::neg;
    f64: u64, AddFloat, None, core::ops::Neg::neg;
}
