//! The hardware's approximate maths on `f32`: an instruction or two each, as CUDA's `__expf` and its kin.
//!
//! They are right to about 22 bits, and take subnormal numbers for zero. The simulated device computes them exactly.

use core::f32::consts::{LN_2, LOG2_E};

macro_rules! approximate {
    ($($(#[$doc:meta])* $name:ident: $instruction:literal, $exact:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(x: f32) -> f32 {
            #[cfg(not(target_arch = "nvptx64"))]
            return $exact(x);
            #[cfg(target_arch = "nvptx64")]
            return crate::backend::compute!(concat!($instruction, " {}, {};"), reg32 <- reg32 x);
        }
    )*};
}

approximate! {
    /// 2 to the power `x`.
    exp2: "ex2.approx.ftz.f32", f32::exp2;
    /// The logarithm to base 2. Near 1, it is right to 22 bits after the point.
    log2: "lg2.approx.ftz.f32", f32::log2;
    /// The square root.
    sqrt: "sqrt.approx.ftz.f32", f32::sqrt;
    /// One over the square root.
    rsqrt: "rsqrt.approx.ftz.f32", |x: f32| x.sqrt().recip();
    /// One over `x`.
    recip: "rcp.approx.ftz.f32", f32::recip;
    /// The sine. Between -π and π it is right to 20 bits after the point, and beyond them to fewer.
    sin: "sin.approx.ftz.f32", f32::sin;
    /// The cosine, as right as the sine.
    cos: "cos.approx.ftz.f32", f32::cos;
}

/// The hyperbolic tangent, right to 11 bits.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Older cards lack the instruction.
    #[cfg(not(target_feature = "compute_75"))]
    return x.tanh();
    #[cfg(target_feature = "compute_75")]
    return crate::backend::compute!("tanh.approx.f32 {}, {};", reg32 <- reg32 x);
}

/// e to the power `x`. It loses a bit each time `x` doubles.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

/// The natural logarithm.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    log2(x) * LN_2
}

/// `x` to the power `y`, for an `x` above zero.
#[inline(always)]
pub fn powf(x: f32, y: f32) -> f32 {
    exp2(y * log2(x))
}

/// `x` over `y`.
#[inline(always)]
pub fn div(x: f32, y: f32) -> f32 {
    x * recip(y)
}
