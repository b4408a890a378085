//! The operations that the public modules ask a back end for.

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use crate::float::Half;
use crate::tile::At;
use crate::tile::map::Map;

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
    /// Of the IEEE float that is as wide as the word.
    AddFloat,
    /// Only for 16 bits.
    AddBf16,
    /// Counts up to the operand, and then from zero.
    Increment,
    /// Counts down to zero, and then from the operand.
    Decrement,
    And,
    Or,
    Xor,
    Min,
    Max,
    MinSigned,
    MaxSigned,
}

/// `u16`, `u32` or `u64`.
pub trait Word: Pod + Eq {
    /// What `update` leaves in a word that held `self`. Unless the word `is_shared`, adding `f32`s flushes subnormal
    /// operands and sums to zero, as `atom.add.f32` does.
    fn updated(self, update: Update<Self>, operand: Self, is_shared: impl Fn() -> bool) -> Self;
}

macro_rules! words {
    ($($word:ty: $signed:ty, $add_floats:expr;)*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn updated(self, update: Update<Self>, operand: Self, is_shared: impl Fn() -> bool) -> Self {
                match update {
                    Update::Load => self,
                    Update::Store | Update::Swap => operand,
                    Update::SwapIfEqualTo(expected) => if self == expected { operand } else { self },
                    Update::Add => self.wrapping_add(operand),
                    Update::AddFloat => $add_floats(self, operand, is_shared),
                    Update::AddBf16 => add_halves::<bf16>(self as u16, operand as u16).into(),
                    Update::Increment => if self >= operand { 0 } else { self + 1 },
                    Update::Decrement => if self == 0 || self > operand { operand } else { self - 1 },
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

words! {
    u16: i16, |a, b, _| add_halves::<f16>(a, b);
    u32: i32, add_singles;
    u64: i64, |a, b, _| (f64::from_bits(a) + f64::from_bits(b)).to_bits();
}

#[inline(always)]
fn add_halves<T: Half>(a: u16, b: u16) -> u16 {
    cast(T::narrow(cast::<_, T>(a).widen() + cast::<_, T>(b).widen()))
}

#[inline(always)]
fn add_singles(a: u32, b: u32, is_shared: impl Fn() -> bool) -> u32 {
    let flush = |number: f32| if number.is_subnormal() && !is_shared() { f32::copysign(0.0, number) } else { number };
    flush(flush(f32::from_bits(a)) + flush(f32::from_bits(b))).to_bits()
}

/// What a kernel can need that not every card has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Compute capability 8.0.
    Tiles,
    /// This and the next take Hopper.
    Wgmma,
    Fp8,
}

/// How many mbarriers a block has.
pub const MBARRIERS: u32 = 128;

/// What a panel of a tile in shared memory has of each row.
pub const PANEL_ROW_BYTES: u32 = 128;

/// The swizzle repeats after 8 rows of a panel, so tiles are aligned to that.
pub const TILE_ALIGNMENT: u32 = 8 * PANEL_ROW_BYTES;

/// Where the 128-byte swizzle moves an address in shared memory.
#[inline(always)]
pub fn swizzle(address: u32) -> u32 {
    address ^ (address / PANEL_ROW_BYTES % 8 * 16)
}

/// The type of a product's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    F16,
    E4m3,
    E5m2,
}

impl Format {
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }

    /// How many terms of each sum one `wgmma` has.
    pub const fn depth(self) -> u32 {
        if self.is_fp8() { 32 } else { 16 }
    }
}

/// The lower half of `wgmma`'s description of an operand: its address, and the distance between its panels, in units of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor(pub u32);

impl Descriptor {
    #[inline(always)]
    pub fn new(address: u32, panel_bytes: u32) -> Self {
        Self((address / 16 % (1 << 14)) | (panel_bytes / 16) << 16)
    }

    #[inline(always)]
    pub fn after(self, bytes: u32) -> Self {
        Self(self.0 + bytes / 16)
    }
}

/// The left operand of one `wgmma`.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    all(target_arch = "nvptx64", not(target_feature = "compute_90a")),
    expect(dead_code, reason = "only Hopper reads it")
)]
pub enum Left {
    Shared(Descriptor),
    /// As for `mma`.
    Registers([u32; 4]),
}

/// A load that all the blocks of a cluster make.
#[derive(Clone, Copy)]
#[cfg_attr(target_arch = "nvptx64", expect(dead_code, reason = "only the simulated device compares them"))]
pub struct Multicast<'a> {
    pub map: &'a Map,
    pub at: At,
    /// Its number in the block, its address and its size.
    pub stage: u32,
    pub address: u32,
    pub bytes: u32,
}
