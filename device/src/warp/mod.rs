//! Warps: the groups of 32 threads, or *lanes*, that exchange values with no memory and no barrier.
//!
//! [`Lanes`] is the safe way. The `unsafe` functions are rust-cuda's.

// A new warp intrinsic is a method of `Lanes` over a function of the same name in each back end. `CONTRIBUTING.md`
// has the steps for adding one.

mod rust_cuda;
mod shuffled;

use core::ops::{Add, BitAnd, BitOr, Not};

use bytemuck::Pod;
pub use rust_cuda::*;
pub use shuffled::Shuffled;

use crate::operations::Shuffle;
use crate::{backend, thread};

/// This thread's number within its warp.
#[inline(always)]
pub fn lane_id() -> u32 {
    backend::lane()
}

/// Some lanes of this thread's warp, and what they can do together.
///
/// Every one of them must make the same call, and no other lane may. Otherwise a GPU may hang or give wrong values,
/// and the simulated device reports it. Only [`sync`](Self::sync) orders their accesses to memory.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn sum(x: &[f32], total: &Atomic<f32>) {
///     // A thread that has no element still takes part.
///     let sum = Lanes::present().sum(x.get(thread::global_index()).copied().unwrap_or(0.0));
///     if lane_id() == 0 {
///         total.fetch_add(sum, Ordering::Relaxed);
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lanes(u32);

/// Gives each method the attributes that let the simulated device report its caller's line.
macro_rules! collective {
    ($($item:item)*) => {$(
        #[inline(always)]
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        $item
    )*};
}

impl Lanes {
    /// All 32.
    pub const ALL: Self = Self(u32::MAX);

    /// The lanes whose bits are set.
    pub const fn from_mask(mask: u32) -> Self {
        Self(mask)
    }

    /// A bit for each lane.
    pub const fn mask(self) -> u32 {
        self.0
    }

    /// How many there are.
    pub const fn count(self) -> u32 {
        self.0.count_ones()
    }

    /// The lanes that this warp has: all, except in the last warp of a block whose size is no multiple of 32.
    #[inline(always)]
    pub fn present() -> Self {
        let from_here = thread::block_dim().element_product() - thread::index_in_block() as u32 / 32 * 32;
        Self(u32::MAX >> 32u32.saturating_sub(from_here))
    }

    /// The lanes below this one. Those of a [`ballot`](Self::ballot) among them [count](Self::count) this lane's place in it.
    #[inline(always)]
    pub fn below() -> Self {
        Self((1 << lane_id()) - 1)
    }

    collective! {
        /// Waits for the lanes, and orders their accesses before it with those after it.
        pub fn sync(self) {
            backend::sync_warp(self.0);
        }

        /// The lanes whose `predicate` is true.
        pub fn ballot(self, predicate: bool) -> Self {
            Self(backend::ballot(self.0, predicate))
        }

        /// Whether any lane's `predicate` is true.
        pub fn any(self, predicate: bool) -> bool {
            self.ballot(predicate).0 != 0
        }

        /// Whether every lane's `predicate` is true.
        pub fn all(self, predicate: bool) -> bool {
            !self.any(!predicate)
        }

        /// The lanes whose `key` is the same as this one's.
        pub fn matching(self, key: u64) -> Self {
            Self(backend::match_any(self.0, key))
        }

        /// The `value` of lane `from`. In this and the other shuffles, a lane that is not among these gives an
        /// arbitrary value.
        pub fn shuffle<T: Shuffled<C>, C>(self, value: T, from: u32) -> T {
            value.exchanged(self, Shuffle::Idx, from)
        }

        /// The `value` of the lane `distance` below this one, or this one's own if there is none.
        pub fn shuffle_up<T: Shuffled<C>, C>(self, value: T, distance: u32) -> T {
            value.exchanged(self, Shuffle::Up, distance)
        }

        /// The `value` of the lane `distance` above this one, or this one's own if that is past lane 31.
        pub fn shuffle_down<T: Shuffled<C>, C>(self, value: T, distance: u32) -> T {
            value.exchanged(self, Shuffle::Down, distance)
        }

        /// The `value` of the lane whose number is this one's XOR `bits`.
        pub fn shuffle_xor<T: Shuffled<C>, C>(self, value: T, bits: u32) -> T {
            value.exchanged(self, Shuffle::Xor, bits)
        }

        /// Combines all the lanes' values, and gives each the result.
        ///
        /// Here and in the scans, `combine` must be associative, or nearly so as for floats. It need not be commutative: its first
        /// argument comes from the lower lanes. They take five steps for [`ALL`](Self::ALL), and otherwise one for each lane.
        pub fn reduce<T: Shuffled<C>, C>(self, mut value: T, combine: impl Fn(T, T) -> T) -> T {
            if self != Self::ALL {
                return self.combine_in_turn(value, 31, combine);
            }
            for step in 0..5 {
                let theirs = self.shuffle_xor(value, 1 << step);
                let (lower, upper) = if lane_id() >> step & 1 == 0 { (value, theirs) } else { (theirs, value) };
                value = combine(lower, upper);
            }
            value
        }

        /// Combines the values of the lanes up to this one, with its own.
        pub fn inclusive_scan<T: Shuffled<C>, C>(self, mut value: T, combine: impl Fn(T, T) -> T) -> T {
            if self != Self::ALL {
                return self.combine_in_turn(value, lane_id(), combine);
            }
            for step in 0..5 {
                let lower = self.shuffle_up(value, 1 << step);
                if lane_id() >= 1 << step {
                    value = combine(lower, value);
                }
            }
            value
        }

        /// Combines the values of the lanes below this one. The lowest gets `identity`.
        pub fn exclusive_scan<T: Shuffled<C>, C>(self, value: T, identity: T, combine: impl Fn(T, T) -> T) -> T {
            let previous = (self & Self::below()).0.checked_ilog2();
            let before = self.shuffle(self.inclusive_scan(value, combine), previous.unwrap_or(lane_id()));
            if previous.is_some() { before } else { identity }
        }

        /// Combines the values of the lanes up to `last`, one after another.
        fn combine_in_turn<T: Shuffled<C>, C>(self, value: T, last: u32, combine: impl Fn(T, T) -> T) -> T {
            let (mut result, mut rest) = (self.shuffle(value, self.0.trailing_zeros()), self.0 & (self.0 - 1));
            while rest != 0 {
                let next = self.shuffle(value, rest.trailing_zeros());
                if rest.trailing_zeros() <= last {
                    result = combine(result, next);
                }
                rest &= rest - 1;
            }
            result
        }

        /// The sum of the lanes' values.
        pub fn sum<T: Pod + Add<Output = T>>(self, value: T) -> T {
            self.reduce(value, T::add)
        }

        /// The least of the lanes' values. For floats that may be NaN, use `reduce(value, f32::min)`.
        pub fn min<T: Pod + PartialOrd>(self, value: T) -> T {
            self.reduce(value, |a, b| if b < a { b } else { a })
        }

        /// The greatest of the lanes' values. For floats that may be NaN, use `reduce(value, f32::max)`.
        pub fn max<T: Pod + PartialOrd>(self, value: T) -> T {
            self.reduce(value, |a, b| if b > a { b } else { a })
        }

        /// A shuffle moves four bytes, so a larger value takes several.
        fn exchange<T: Pod>(self, shuffle: Shuffle, mut value: T, operand: u32, width: u32) -> T {
            for piece in bytemuck::bytes_of_mut(&mut value).chunks_mut(4) {
                let mut word = [0; 4];
                word[..piece.len()].copy_from_slice(piece);
                let theirs = backend::shuffle(shuffle, self.0, u32::from_le_bytes(word), operand, width);
                piece.copy_from_slice(&theirs.to_le_bytes()[..piece.len()]);
            }
            value
        }
    }
}

impl BitAnd for Lanes {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Lanes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for Lanes {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}
