//! rust-cuda's warp functions. Each is one method of [`Lanes`], and is `unsafe` only because theirs is.

#![expect(clippy::missing_safety_doc, reason = "each has the rules of `Lanes`, which is safe")]

use bytemuck::Pod;
use half::{bf16, f16};

use super::{Lanes, lane_id};
use crate::backend;
#[doc(hidden)]
pub use crate::operations::Shuffle as WarpShuffleMode;

/// How [`warp_reduce`] combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[expect(missing_docs, reason = "each is the operation that it names")]
pub enum WarpReductionOp {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// What [`warp_reduce`] takes.
pub trait WarpReduceValue: Sized {
    /// As [`warp_reduce`].
    unsafe fn reduce(mask: u32, value: Self, op: WarpReductionOp) -> Self;
}

/// What [`warp_match_any`] and [`warp_match_all`] take. Values match if their bits do.
pub trait WarpMatchValue: Sized {
    /// As [`warp_match_any`].
    unsafe fn match_any(mask: u32, value: Self) -> u32;
    /// As [`warp_match_all`].
    unsafe fn match_all(mask: u32, value: Self) -> Option<u32>;
}

/// What the shuffles take.
pub trait WarpShuffleValue: Sized {
    /// The shuffle that `mode` names.
    unsafe fn shuffle(mode: WarpShuffleMode, mask: u32, value: Self, b: u32, width: u32) -> (Self, bool);
}

macro_rules! implement {
    ($trait:ident for $($type:ty),* => $items:tt) => {$(
        impl $trait for $type $items
    )*};
}

implement!(WarpReduceValue for i32, u32 => {
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    unsafe fn reduce(mask: u32, value: Self, op: WarpReductionOp) -> Self {
        Lanes(mask).reduce(value, |a, b| match op {
            WarpReductionOp::Add => a.wrapping_add(b),
            WarpReductionOp::Min => a.min(b),
            WarpReductionOp::Max => a.max(b),
            WarpReductionOp::And => a & b,
            WarpReductionOp::Or => a | b,
            WarpReductionOp::Xor => a ^ b,
        })
    }
});

implement!(WarpMatchValue for i32, i64, u32, u64, f32, f64 => {
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    unsafe fn match_any(mask: u32, value: Self) -> u32 {
        Lanes(mask).matching(bits(value)).0
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    unsafe fn match_all(mask: u32, value: Self) -> Option<u32> {
        (Lanes(mask).matching(bits(value)) == Lanes(mask).ballot(true)).then_some(mask)
    }
});

implement!(WarpShuffleValue for i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f16, bf16, f32, f64 => {
    #[inline(always)]
    #[track_caller]
    unsafe fn shuffle(mode: WarpShuffleMode, mask: u32, value: Self, b: u32, width: u32) -> (Self, bool) {
        assert!(width.is_power_of_two() && width <= 32, "a shuffle's width is a power of two, up to 32");
        (Lanes(mask).exchange(mode, value, b, width), mode.source(lane_id(), b, width).is_some())
    }
});

#[inline(always)]
fn bits<T: Pod>(value: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(bytes)
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident $(<$bound:ident>)? ($($parameter:tt)*) -> $output:ty = $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[track_caller]
        #[allow(unused_unsafe, reason = "only some call a trait")]
        pub unsafe fn $name $(<T: $bound>)? ($($parameter)*) -> $output {
            // SAFETY: the contract is the same.
            unsafe { $body }
        }
    )*};
}

functions! {
    /// As [`Lanes::sync`].
    sync_warp(mask: u32) -> () = Lanes(mask).sync();
    /// As [`Lanes::all`].
    warp_vote_all(mask: u32, predicate: bool) -> bool = Lanes(mask).all(predicate);
    /// As [`Lanes::any`].
    warp_vote_any(mask: u32, predicate: bool) -> bool = Lanes(mask).any(predicate);
    /// As [`Lanes::ballot`].
    warp_vote_ballot(mask: u32, predicate: bool) -> u32 = Lanes(mask).ballot(predicate).0;
    /// As [`Lanes::reduce`].
    warp_reduce<WarpReduceValue>(mask: u32, value: T, op: WarpReductionOp) -> T = T::reduce(mask, value, op);
    /// As [`Lanes::matching`].
    warp_match_any<WarpMatchValue>(mask: u32, value: T) -> u32 = T::match_any(mask, value);
    /// `mask`, if all its lanes have the same `value`.
    warp_match_all<WarpMatchValue>(mask: u32, value: T) -> Option<u32> = T::match_all(mask, value);
    /// As [`Lanes::shuffle`], within each `width` lanes. The flag says whether there was a lane to read.
    warp_shuffle_idx<WarpShuffleValue>(mask: u32, value: T, idx: u32, width: u32) -> (T, bool) =
        T::shuffle(WarpShuffleMode::Idx, mask, value, idx, width);
    /// As [`Lanes::shuffle_up`], within each `width` lanes. The flag says whether there was a lane to read.
    warp_shuffle_up<WarpShuffleValue>(mask: u32, value: T, delta: u32, width: u32) -> (T, bool) =
        T::shuffle(WarpShuffleMode::Up, mask, value, delta, width);
    /// As [`Lanes::shuffle_down`], within each `width` lanes. The flag says whether there was a lane to read.
    warp_shuffle_down<WarpShuffleValue>(mask: u32, value: T, delta: u32, width: u32) -> (T, bool) =
        T::shuffle(WarpShuffleMode::Down, mask, value, delta, width);
    /// As [`Lanes::shuffle_xor`], within each `width` lanes. The flag says whether there was a lane to read.
    warp_shuffle_xor<WarpShuffleValue>(mask: u32, value: T, lane_mask: u32, width: u32) -> (T, bool) =
        T::shuffle(WarpShuffleMode::Xor, mask, value, lane_mask, width);
}

/// The lanes that happen to be at this call together. A GPU promises only this one; the simulated device gives all
/// that get here before the warp can do anything else.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn activemask() -> u32 {
    backend::active_lanes()
}
