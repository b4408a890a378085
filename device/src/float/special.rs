//! Special functions, under rust-cuda's names. Those that `libm` lacks are computed in `f64`.

use core::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use libm::Libm;

macro_rules! float_ext {
    ($($(#[$doc:meta])* $name:ident($x:ident $(, $n:ident)?) -> $output:ty = $body:expr;)*) => {
        /// Special functions of `f32` and `f64`.
        pub trait FloatExt: Sized + super::sealed::Sealed {
            $($(#[$doc])* fn $name(self $(, $n: i32)?) -> $output;)*
        }
        float_ext!(@for f32: $($name($x $(, $n)?) -> $output = $body;)*);
        float_ext!(@for f64: $($name($x $(, $n)?) -> $output = $body;)*);
    };
    (@for $float:ty: $($name:ident($x:ident $(, $n:ident)?) -> $output:ty = $body:expr;)*) => {
        #[allow(clippy::useless_conversion, reason = "`f32` needs it")]
        impl FloatExt for $float {$(
            #[inline]
            fn $name(self $(, $n: i32)?) -> $output {
                let $x = self;
                $body
            }
        )*}
    };
}

float_ext! {
    /// The sine of π times this.
    sinpi(x) -> Self = x.sincospi().0;
    /// The cosine of π times this.
    cospi(x) -> Self = x.sincospi().1;
    /// The sine and the cosine of π times this.
    sincospi(x) -> (Self, Self) = sin_cos_pi(x.into()).map(|it| it as Self).into();
    /// erf.
    error_function(x) -> Self = Libm::<Self>::erf(x);
    /// erfc, which is 1 - erf.
    complementary_error_function(x) -> Self = Libm::<Self>::erfc(x);
    /// The inverse of erfc.
    inv_complementary_error_function(x) -> Self = inverse_erfc(x.into()) as Self;
    /// erfc times e to the power of this squared.
    scaled_complementary_error_function(x) -> Self = scaled_erfc(x.into()) as Self;
    /// The chance that a standard normal variable is below this.
    norm_cdf(x) -> Self = (0.5 * libm::erfc(-f64::from(x) / SQRT_2)) as Self;
    /// The inverse of [`norm_cdf`](Self::norm_cdf).
    inv_norm_cdf(x) -> Self = (-SQRT_2 * inverse_erfc(2.0 * f64::from(x))) as Self;
    /// The gamma function.
    gamma(x) -> Self = Libm::<Self>::tgamma(x);
    /// The natural logarithm of the gamma function's magnitude.
    log_gamma(x) -> Self = Libm::<Self>::lgamma(x);
    /// The natural logarithm of one more than this.
    log1p(x) -> Self = Libm::<Self>::log1p(x);
    /// One over the cube root.
    rcbrt(x) -> Self = Libm::<Self>::cbrt(x).recip();
    /// The nearest number from 0 to 1. A NaN gives 0.
    saturate(x) -> Self = if x > 0.0 { x.min(1.0) } else { 0.0 };
    /// A fraction of magnitude 0.5 up to 1, and the power of two that makes it this.
    frexp(x) -> (Self, i32) = Libm::<Self>::frexp(x);
    /// The exponent.
    unbiased_exp(x) -> i32 = Libm::<Self>::ilogb(x);
    /// This times 2 to the power `exp`.
    ldexp(x, exp) -> Self = Libm::<Self>::ldexp(x, exp);
    /// The same as [`ldexp`](Self::ldexp).
    scale_by_n(x, exp) -> Self = x.ldexp(exp);
    /// The Bessel function of the first kind, of order 0.
    j0(x) -> Self = Libm::<Self>::j0(x);
    /// The Bessel function of the first kind, of order 1.
    j1(x) -> Self = Libm::<Self>::j1(x);
    /// The Bessel function of the first kind.
    jn(x, order) -> Self = Libm::<Self>::jn(order, x);
    /// The Bessel function of the second kind, of order 0.
    y0(x) -> Self = Libm::<Self>::y0(x);
    /// The Bessel function of the second kind, of order 1.
    y1(x) -> Self = Libm::<Self>::y1(x);
    /// The Bessel function of the second kind.
    yn(x, order) -> Self = Libm::<Self>::yn(order, x);
}

/// Whole quarter turns are taken out before π comes in, so they are exact.
fn sin_cos_pi(x: f64) -> [f64; 2] {
    let quarters = (2.0 * libm::fmod(x, 2.0)).round();
    let (sin, cos) = libm::sincos(PI * (libm::fmod(x, 2.0) - 0.5 * quarters));
    match quarters as i32 & 3 {
        0 => [sin, cos],
        1 => [cos, -sin],
        2 => [-sin, -cos],
        _ => [-cos, sin],
    }
}

fn scaled_erfc(x: f64) -> f64 {
    if x < 8.0 {
        return libm::exp(x * x) * libm::erfc(x);
    }
    // Laplace's continued fraction, since the product's factors would overflow and underflow.
    0.5 * FRAC_2_SQRT_PI / (1..=24).rev().fold(x, |tail, term| x + 0.5 * f64::from(term) / tail)
}

/// Newton's method on the logarithm of erfc, which is concave, so the steps close in from one side.
fn inverse_erfc(y: f64) -> f64 {
    let (sign, y) = if y > 1.0 { (-1.0, 2.0 - y) } else { (1.0, y) };
    if y == 0.0 {
        return sign * f64::INFINITY;
    }
    let step = |x: f64, _| {
        let scaled = scaled_erfc(x);
        x + (libm::log(scaled) - x * x - libm::log(y)) * scaled / FRAC_2_SQRT_PI
    };
    sign * (0..8).fold((-libm::log(y)).sqrt(), step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_that_libm_lacks_agree_with_those_that_it_has() {
        let near = |a: f64, b: f64| assert!((a - b).abs() <= 1e-12 * b.abs().max(1e-3), "{a} is not {b}");
        for x in (-30..260).map(|tenths| f64::from(tenths) / 10.0) {
            near(libm::erfc(x).inv_complementary_error_function().max(-2.0), x.max(-2.0));
            near(x.scaled_complementary_error_function(), libm::exp(x * x) * libm::erfc(x));
            near((-x.abs()).norm_cdf().inv_norm_cdf(), -x.abs());
            assert!((x.sinpi() - (PI * x).sin()).abs() + (x.cospi() - (PI * x).cos()).abs() < 1e-13);
        }
        assert_eq!([1e15.sinpi(), 2.5.cospi()], [0.0, 0.0]);
        assert_eq!([0.0, 2.0].map(f64::inv_complementary_error_function), [f64::INFINITY, f64::NEG_INFINITY]);
    }
}
