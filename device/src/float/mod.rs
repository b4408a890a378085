//! Maths.
//!
//! On a GPU, this crate gives `f32` and `f64` the methods that `std` gives them on the host, so `x.sqrt()` needs no
//! import. Rounding, `sqrt` and `mul_add` are single, exact instructions. The others are `libm`'s, which are right to
//! about the last bit and take hundreds of instructions; [`fast`](crate::fast) has the hardware's approximations.

mod fp8;
mod half;
mod pair;
mod special;

pub use self::fp8::{f8e4m3, f8e5m2};
pub use self::half::Half;
pub(crate) use self::half::{greater, lesser};
pub use self::pair::Pair;
pub use self::special::FloatExt;

mod sealed {
    pub trait Sealed {}
    impl Sealed for f32 {}
    impl Sealed for f64 {}
}

macro_rules! gpu_float {
    ($([$($name:ident)*] $signature:tt -> $output:ty;)*) => {
        /// The methods of `f32` and `f64` as a trait, for generic code and under rust-cuda's name.
        pub trait GpuFloat: Copy + PartialOrd + sealed::Sealed {
            $($(gpu_float!(@declare $name $signature -> $output);)*)*
        }
        impl GpuFloat for f32 {
            $($(gpu_float!(@forward f32 $name $signature -> $output);)*)*
        }
        impl GpuFloat for f64 {
            $($(gpu_float!(@forward f64 $name $signature -> $output);)*)*
        }
    };
    (@declare $name:ident ($($parameter:ident: $type:ty),*) -> $output:ty) => {
        #[doc = concat!("As `f32::", stringify!($name), "`.")]
        #[must_use]
        fn $name(self, $($parameter: $type),*) -> $output;
    };
    (@forward $float:ident $name:ident ($($parameter:ident: $type:ty),*) -> $output:ty) => {
        #[inline(always)]
        fn $name(self, $($parameter: $type),*) -> $output {
            $float::$name(self, $($parameter),*)
        }
    };
}

gpu_float! {
    [floor ceil round trunc fract abs signum sqrt cbrt exp exp2 exp_m1 ln ln_1p log2 log10] () -> Self;
    [sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh] () -> Self;
    [copysign div_euclid rem_euclid powf log hypot atan2] (other: Self) -> Self;
    [mul_add] (a: Self, b: Self) -> Self;
    [powi] (n: i32) -> Self;
    [sin_cos] () -> (Self, Self);
}
