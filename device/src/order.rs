//! The order of numbers, as unsigned keys that a radix sort can take apart.

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use half::{bf16, f16};

/// An integer of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], `f32` or `f64`.
pub trait SortKey: Pod + sealed::Sealed {
    /// From the least to the greatest. Floats are in the order of `total_cmp`.
    const ASCENDING: Order;
}

mod sealed {
    pub trait Sealed {}
}

/// Turns the numbers of one type into unsigned keys of as many bits, which compare as the numbers do.
///
/// It sees only their bits, so one kernel over `u32` can sort `u32`, `i32` and `f32`, in either direction.
///
/// ```
/// use tidegate_device::SortKey;
///
/// let order = f32::ASCENDING;
/// assert!(order.key(-2.0f32) < order.key(-0.0f32) && order.key(-0.0f32) < order.key(0.0f32));
/// assert_eq!(order.number::<f32>(order.key(1.5f32.to_bits())), 1.5);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Order {
    /// The bits to flip in every number.
    always: u64,
    /// Those to flip as well if its top bit is set, which is not among them.
    if_negative: u64,
}

// SAFETY: it is two `u64`s.
unsafe impl Zeroable for Order {}
// SAFETY: likewise.
unsafe impl Pod for Order {}

impl Order {
    /// The opposite order.
    #[must_use]
    pub const fn reversed(self) -> Self {
        Self { always: !self.always, ..self }
    }

    /// The key of `number`, which has the type that this order is for, or another of its size.
    #[inline(always)]
    pub fn key<T: SortKey>(self, number: T) -> u64 {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytes_of(&number));
        (self.flip_if_negative::<T>(u64::from_le_bytes(bytes)) ^ self.always) & (sign::<T>() | (sign::<T>() - 1))
    }

    /// The number that has `key`. Bits beyond its size are ignored, so `u64::MAX` gives the last.
    #[inline(always)]
    pub fn number<T: SortKey>(self, key: u64) -> T {
        let (mut number, bytes) = (T::zeroed(), self.flip_if_negative::<T>(key ^ self.always).to_le_bytes());
        bytes_of_mut(&mut number).copy_from_slice(&bytes[..size_of::<T>()]);
        number
    }

    #[inline(always)]
    fn flip_if_negative<T>(self, bits: u64) -> u64 {
        if bits & sign::<T>() == 0 { bits } else { bits ^ self.if_negative }
    }
}

const fn sign<T>() -> u64 {
    1 << (8 * size_of::<T>() - 1)
}

macro_rules! sort_keys {
    ($($($number:ty),*: $always:expr, $if_negative:expr;)*) => {$($(
        impl sealed::Sealed for $number {}
        impl SortKey for $number {
            const ASCENDING: Order = Order { always: $always, if_negative: $if_negative };
        }
    )*)*};
}

sort_keys! {
    u8, u16, u32, u64: 0, 0;
    i8, i16, i32, i64: sign::<Self>(), 0;
    f16, bf16, f32, f64: sign::<Self>(), sign::<Self>() - 1;
}
