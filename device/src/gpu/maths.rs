//! The methods that `std` gives `f32` and `f64`, added in the way that `std` adds them.

use core::any::TypeId;
use core::intrinsics;

use libm::Libm;

use crate::float::Half;

/// One instruction that computes a register from others.
macro_rules! compute {
    ($instruction:expr, $output:ident <- $input:ident $($value:expr),*) => {{
        let result;
        // SAFETY: the instruction touches only its registers.
        unsafe { core::arch::asm!($instruction, out($output) result, $(in($input) $value,)* options(pure, nomem)) };
        result
    }};
}
pub(crate) use compute;

#[inline(always)]
pub fn is_f16<T: Half>() -> bool {
    TypeId::of::<T>() == TypeId::of::<half::f16>()
}

/// `a * b + c` if an `f32` can hold it, and otherwise whichever of its two neighbours is odd.
#[inline(always)]
pub fn mul_add_to_odd(a: f32, b: f32, c: f32) -> f32 {
    let below: f32 = compute!("fma.rm.f32 {}, {}, {}, {};", reg32 <- reg32 a, b, c);
    let above: f32 = compute!("fma.rp.f32 {}, {}, {}, {};", reg32 <- reg32 a, b, c);
    // Terms that cancel give -0 when they are rounded down, so an exact result is taken from above.
    if below.to_bits() % 2 == 1 { below } else { above }
}

macro_rules! methods {
    ($($name:ident($x:ident $(, $parameter:ident: $type:ty)*) -> $output:ty = $body:expr;)*) => {$(
        #[doc = "As in `std`."]
        #[inline]
        #[must_use]
        #[rustc_allow_incoherent_impl]
        pub fn $name(self $(, $parameter: $type)*) -> $output {
            let $x = self;
            $body
        }
    )*};
}

/// Whether it is a NaN whose quiet bit is clear.
macro_rules! signals {
    ($x:ident) => {
        $x.is_nan() && $x.to_bits() & 1 << (Self::MANTISSA_DIGITS - 2) == 0
    };
}

macro_rules! maths {
    ($($float:ident)*) => {$(
        pastey::paste! { impl $float { methods! {
            floor(x) -> Self = intrinsics::[<floor $float>](x);
            ceil(x) -> Self = intrinsics::[<ceil $float>](x);
            round(x) -> Self = intrinsics::[<round $float>](x);
            round_ties_even(x) -> Self = intrinsics::[<round_ties_even_ $float>](x);
            trunc(x) -> Self = intrinsics::[<trunc $float>](x);
            sqrt(x) -> Self = intrinsics::[<sqrt $float>](x);
            mul_add(x, a: Self, b: Self) -> Self = intrinsics::[<fma $float>](x, a, b);
            fract(x) -> Self = x - x.trunc();
            log(x, base: Self) -> Self = x.ln() / base.ln();
            powi(x, n: i32) -> Self = {
                let (mut power, mut square, mut rest) = (1.0, x, n.unsigned_abs());
                while rest > 0 {
                    (power, square, rest) = (if rest % 2 == 1 { power * square } else { power }, square * square, rest / 2);
                }
                if n < 0 { 1.0 / power } else { power }
            };
            rem_euclid(x, divisor: Self) -> Self = {
                let rest = x % divisor;
                if rest < 0.0 { rest + divisor.abs() } else { rest }
            };
            div_euclid(x, divisor: Self) -> Self = (x / divisor).trunc() - if x % divisor < 0.0 { divisor.signum() } else { 0.0 };
            // These three are `std`'s formulas, since its results at the ends of their ranges are not `libm`'s.
            asinh(x) -> Self = (x.abs() + x.abs() / (Self::hypot(1.0, x.abs().recip()) + x.abs().recip())).ln_1p().copysign(x);
            acosh(x) -> Self = if x < 1.0 { Self::NAN } else { (x + (x - 1.0).sqrt() * (x + 1.0).sqrt()).ln() };
            atanh(x) -> Self = 0.5 * (2.0 * x / (1.0 - x)).ln_1p();
            // These two can pass over a quiet NaN, but on the host not over one that signals.
            powf(x, y: Self) -> Self = if signals!(x) | signals!(y) { x + y } else { Libm::<Self>::pow(x, y) };
            hypot(x, y: Self) -> Self = if signals!(x) | signals!(y) { x + y } else { Libm::<Self>::hypot(x, y) };
            atan2(y, x: Self) -> Self = Libm::<Self>::atan2(y, x);
            sin_cos(x) -> (Self, Self) = Libm::<Self>::sincos(x);
            ln(x) -> Self = Libm::<Self>::log(x);
            ln_1p(x) -> Self = Libm::<Self>::log1p(x);
            exp_m1(x) -> Self = Libm::<Self>::expm1(x);
        }}}
        maths!(@same $float: cbrt exp exp2 log2 log10 sin cos tan asin acos atan sinh cosh tanh);
    )*};
    (@same $float:ident: $($name:ident)*) => {
        impl $float {
            methods!($($name(x) -> Self = Libm::<Self>::$name(x);)*);
        }
    };
}
maths!(f32 f64);
