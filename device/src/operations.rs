//! The operations that the public modules ask a back end for.

use bytemuck::Pod;

/// Which lane a shuffle reads from, given this lane and an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    /// The lane with that number.
    Idx,
    /// So many lanes below.
    Up,
    /// So many lanes above.
    Down,
    /// This lane's number XOR the operand.
    Xor,
}

impl Shuffle {
    /// The lane that `lane` reads in a warp that is cut into segments of `width`. With none, it keeps its own value.
    #[inline(always)]
    pub(crate) fn source(self, lane: u32, operand: u32, width: u32) -> Option<u32> {
        let (first, last, operand) = (lane & !(width - 1), lane | (width - 1), operand % 32);
        match self {
            Self::Idx => Some(first | operand & (width - 1)),
            Self::Up => lane.checked_sub(operand).filter(|&source| source >= first),
            Self::Down => Some(lane + operand).filter(|&source| source <= last),
            Self::Xor => Some(lane ^ operand).filter(|&source| source <= last),
        }
    }
}

/// The threads among which an operation is atomic, or a fence orders accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// Those of one block.
    Block,
    /// Those of one GPU.
    Device,
    /// Those of every GPU, and the host.
    System,
}

/// One relaxed atomic operation, on the bits of a word and of an operand. Orderings are fences around one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update<W> {
    Load,
    Store,
    Swap,
    SwapIfEqualTo(W),
    Add,
    AddFloat,
    And,
    Or,
    Xor,
    Min,
    Max,
    MinSigned,
    MaxSigned,
}

/// `u32` or `u64`.
pub trait Word: Pod + Eq {
    /// What `update` leaves in a word that held `self`. Unless the word `is_shared`, adding `f32`s flushes subnormal
    /// operands and sums to zero, as `atom.add.f32` does.
    fn updated(self, update: Update<Self>, operand: Self, is_shared: impl Fn() -> bool) -> Self;
}

macro_rules! words {
    ($($word:ty: $signed:ty, $float:ty;)*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn updated(self, update: Update<Self>, operand: Self, is_shared: impl Fn() -> bool) -> Self {
                let flush = |number: $float| {
                    let is_flushed = Self::BITS == 32 && number.is_subnormal() && !is_shared();
                    if is_flushed { <$float>::copysign(0.0, number) } else { number }
                };
                match update {
                    Update::Load => self,
                    Update::Store | Update::Swap => operand,
                    Update::SwapIfEqualTo(expected) => if self == expected { operand } else { self },
                    Update::Add => self.wrapping_add(operand),
                    Update::AddFloat => flush(flush(<$float>::from_bits(self)) + flush(<$float>::from_bits(operand))).to_bits(),
                    Update::And => self & operand,
                    Update::Or => self | operand,
                    Update::Xor => self ^ operand,
                    Update::Min => self.min(operand),
                    Update::Max => self.max(operand),
                    Update::MinSigned => (self as $signed).min(operand as $signed) as Self,
                    Update::MaxSigned => (self as $signed).max(operand as $signed) as Self,
                }
            }
        }
    )*};
}
words!(u32: i32, f32; u64: i64, f64;);
