//! The element types that tidegate's own kernels are built for.

use tidegate_device::{SortKey, bf16, f16};
use tidegate_kernels::sequence::Term;

/// An element type that tidegate's own kernels know: an integer of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], `f32`
/// or `f64`.
pub trait Scalar: SortKey + sealed::Known {}

mod sealed {
    pub trait Known {
        /// The type of the same size that the kernels count in.
        type KernelTerm: super::Term;
        /// The integer of the same size.
        type KernelBits: super::Scalar;
    }
}

macro_rules! scalars {
    ($($type:ty: $term:ident $bits:ident),*) => {$(
        impl sealed::Known for $type {
            type KernelTerm = $term;
            type KernelBits = $bits;
        }
        impl Scalar for $type {}
    )*};
}
scalars!(u8: u8 u8, i8: u8 u8, u16: u16 u16, i16: u16 u16, u32: u32 u32, i32: u32 u32, u64: u64 u64, i64: u64 u64);
scalars!(f16: f16 u16, bf16: bf16 u16, f32: f32 u32, f64: f64 u64);
