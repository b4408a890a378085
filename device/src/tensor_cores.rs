//! Small matrix products that a warp does together.

use crate::float::Half;

/// `a · b + c`, on the tensor cores, for an `a` of 16 × 16, a `b` of 16 × 8 and a `c` of 16 × 8. It is PTX's
/// `mma.m16n8k16`. All 32 lanes must make this same call, and each holds these elements, where `g` is its number over 4
/// and `t` is twice the remainder:
///
/// | Of | Its elements, as (row, column) |
/// |---|---|
/// | `a` | (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1); then the same four, 8 columns on |
/// | `b` | (t, g), (t + 1, g), (t + 8, g), (t + 9, g) |
/// | `c` and the result | (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1) |
///
/// Products are exact. They are summed as `f32`, in an order and with a rounding that differ between devices.
///
/// A kernel that is built for less than compute capability 8.0 does this with shuffles, and is many times slower.
///
/// ```
/// use tidegate_device::{mma, prelude::*};
///
/// /// One warp multiplies `a` by `b`. Each matrix is stored row by row.
/// #[kernel]
/// pub fn product(a: &[bf16], b: &[bf16], out: &[Cell<f32>]) {
///     let (g, t) = (thread::index_in_block() / 4, thread::index_in_block() % 4 * 2);
///     let a = core::array::from_fn(|i| a[(g + i / 2 % 2 * 8) * 16 + t + i / 4 * 8 + i % 2]);
///     let b = core::array::from_fn(|i| b[(t + i / 2 * 8 + i % 2) * 8 + g]);
///     for (i, sum) in mma(a, b, [0.0; 4]).into_iter().enumerate() {
///         out[(g + i / 2 * 8) * 8 + t + i % 2].set(sum);
///     }
/// }
/// ```
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn mma<T: Half>(a: [T; 8], b: [T; 4], c: [f32; 4]) -> [f32; 4] {
    crate::backend::mma(a, b, c)
}
