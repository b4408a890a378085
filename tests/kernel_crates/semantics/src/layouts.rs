//! Parameters that are awkward to pass, and some whose types differ between the two builds.

use bytemuck::Zeroable;
use tidegate_device::glam::{Mat2, Vec2, Vec4};
use tidegate_device::prelude::*;

macro_rules! differing {
    ($($name:ident: $on_host:ty, $on_gpu:ty;)*) => {$(
        pub mod $name {
            use super::*;

            #[cfg(not(target_arch = "nvptx64"))]
            type Parameter<'a> = $on_host;
            #[cfg(target_arch = "nvptx64")]
            type Parameter<'a> = $on_gpu;

            #[kernel]
            pub fn $name(_first: u8, _second: Parameter) {}
        }
    )*};
}

differing! {
    other_size: PerThread<'a, u32>, PerThread<'a, u64>;
    other_alignment: &'a [[u8; 4]], &'a [u32];
    other_value: [u32; 2], u64;
    other_access: &'a [u32], &'a [Cell<u32>];
    not_plain: u64, Option<&'a u32>;
    not_late: Late<&'a [u32]>, &'a [u32];
}

/// glam aligns its types by its features.
#[kernel]
pub fn vectors(x: &[Vec2], matrix: Mat2, shift: Vec4, out: PerThread<Vec2>) {
    out.for_each(|(i, out)| *out = matrix * x[i] + Vec2::new(shift.z, shift.w));
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct Line(pub [f32; 8]);

#[kernel]
pub fn overaligned(byte: u8, lines: [Line; 2], more: &[Line], out: &Cell<f32>) {
    out.set(f32::from(byte) + lines[1].0[usize::from(byte)] + core::hint::black_box(&lines)[0].0[1] + more[1].0[2]);
}

/// More than the 4 KiB that older versions of PTX allow.
#[kernel]
pub fn large_parameter(index: usize, table: [u128; 300], out: &Cell<u128>) {
    out.set(table[index]);
}

pub mod schrödinger {
    use super::*;

    #[kernel]
    pub fn évolue(psi: &Cell<f32>) {
        psi.update(|psi| psi + 1.0);
    }

    /// The heap has a function of this name.
    #[kernel]
    pub fn free(x: &Cell<f32>) {
        x.set(*core::hint::black_box(Box::new(x.get() * 2.0)));
    }
}
