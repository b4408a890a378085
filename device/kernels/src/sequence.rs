//! Kernels that write an arithmetic sequence, and that check memory against one.

use tidegate_device::Packed;
use tidegate_device::prelude::*;

use crate::share::{for_share_of, for_share_of_ends, my_warp};

/// Sets element `i` to `start + i * step`.
#[kernel(instances(<u8>, <u16>, <u32>, <u64>, <f16>, <bf16>, <f32>, <f64>))]
pub fn write_sequence<T: Term>(elements: &[Cell<T>], start: T, step: T) {
    let (head, wide, tail) = elements.split_wide();
    for_share_of(wide.len(), |index| wide[index].set(terms(start, step, head.len() + index * Wide::<T>::LEN)));
    for_share_of_ends(elements, head, tail, |index, element| element.set(T::nth(start, step, index)));
}

/// Adds to `tally[0]` the number of elements whose bits differ from the sequence's, and raises `tally[1]` to the
/// complement of the first one's index, so that both start at zero.
#[kernel(instances(<u8>, <u16>, <u32>, <u64>, <f16>, <bf16>, <f32>, <f64>))]
pub fn verify<T: Term>(elements: &[T], start: T, step: T, tally: &[Atomic<u64>]) {
    let (mut count, mut first) = (0u64, u64::MAX);
    let mut note = |index: usize| (count, first) = (count + 1, first.min(index as u64));

    let (head, wide, tail) = elements.split_wide();
    for_share_of(wide.len(), |index| {
        let (at, bits) = (head.len() + index * Wide::<T>::LEN, 8 * size_of::<T>() as u32);
        let mut wrong = bytemuck::cast::<_, u128>(wide[index]) ^ bytemuck::cast::<_, u128>(terms(start, step, at));
        // A loop over the wrong elements alone is never unrolled, so it costs the usual case no registers.
        while wrong != 0 {
            let position = wrong.trailing_zeros() / bits;
            note(at + position as usize);
            wrong &= u128::MAX << (position * bits) << bits;
        }
    });
    for_share_of_ends(elements, head, tail, |index, element| {
        if element.bits() != T::nth(start, step, index).bits() {
            note(index);
        }
    });

    // The tally is in host memory, where atomics are slow, so a warp reports once.
    let warp = my_warp();
    if warp.any(count > 0) {
        let (count, first) = (warp.sum(count), warp.min(first));
        if lane_id() == 0 {
            // Relaxed: the host reads the tally only after the launch has finished.
            tally[0].fetch_add(count, Ordering::Relaxed);
            tally[1].fetch_max(!first, Ordering::Relaxed);
        }
    }
}

/// The sixteen bytes of the sequence that begin at element `first`.
#[inline(always)]
fn terms<T: Term>(start: T, step: T, first: usize) -> Wide<T> {
    Wide::from_fn(|position| T::nth(start, step, first + position))
}

/// The type of a sequence's elements. Integers wrap, so their sign does not matter.
pub trait Term: Packed + Send {
    /// `start + index * step`.
    fn nth(start: Self, step: Self, index: usize) -> Self;
    /// What is compared.
    fn bits(self) -> u64;
}

macro_rules! terms {
    ($($($type:ty),*: $nth:expr, $bits:expr;)*) => {$($(
        impl Term for $type {
            #[inline(always)]
            fn nth(start: Self, step: Self, index: usize) -> Self {
                $nth(start, step, index)
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                $bits(self).into()
            }
        }
    )*)*};
}

terms! {
    u8, u16, u32, u64: |start: Self, step, index| start.wrapping_add((index as Self).wrapping_mul(step)), Self::from;
    f32, f64: |start, step, index| start + index as Self * step, Self::to_bits;
    f16, bf16: |start: Self, step: Self, index| Self::narrow(f32::nth(start.widen(), step.widen(), index)), Self::to_bits;
}
