//! The values that lanes can exchange.

use bytemuck::Pod;

use super::Lanes;
use crate::operations::Shuffle;
use crate::parameter::Class;

/// What [`Lanes`] can shuffle and reduce: any `Pod`, or a tuple of two to four.
///
/// `C` only keeps those two apart, and is inferred. Where a call names `T`, it gives `_` for `C`.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// /// The greatest of one warp's elements, and the last place that has it.
/// #[kernel]
/// pub fn greatest(x: &[u64], value: &Cell<u64>, place: &Cell<u32>) {
///     let best = Lanes::ALL.reduce((x[lane_id() as usize], lane_id()), Ord::max);
///     if lane_id() == 0 {
///         value.set(best.0);
///         place.set(best.1);
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "lanes cannot exchange `{Self}`",
    note = "a value must be `Pod`, or a tuple of two to four that are"
)]
pub trait Shuffled<C>: Copy + Pieces<C> {}

pub trait Pieces<C> {
    /// Exchanges each `Pod` in it.
    fn exchanged(self, lanes: Lanes, shuffle: Shuffle, operand: u32) -> Self;
}

impl<T: Pod> Shuffled<Class<true>> for T {}
impl<T: Pod> Pieces<Class<true>> for T {
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn exchanged(self, lanes: Lanes, shuffle: Shuffle, operand: u32) -> Self {
        lanes.exchange(shuffle, self, operand, 32)
    }
}

macro_rules! tuples {
    ($($($field:tt $type:ident),*;)*) => {$(
        impl<$($type: Pod),*> Shuffled<Class<false>> for ($($type),*) {}
        impl<$($type: Pod),*> Pieces<Class<false>> for ($($type),*) {
            #[inline(always)]
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            fn exchanged(self, lanes: Lanes, shuffle: Shuffle, operand: u32) -> Self {
                ($(lanes.exchange(shuffle, self.$field, operand, 32)),*)
            }
        }
    )*};
}
tuples!(0 T, 1 U; 0 T, 1 U, 2 V; 0 T, 1 U, 2 V, 3 W;);
