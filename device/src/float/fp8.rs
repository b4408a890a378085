//! Floats of 8 bits.

use core::fmt;

use bytemuck::{Pod, Zeroable};

macro_rules! fp8 {
    ($($(#[$doc:meta])* $name:ident: $fraction_bits:literal, $max:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        #[expect(non_camel_case_types, reason = "it stands beside `f16` and `bf16`")]
        pub struct $name(u8);

        // SAFETY: it is a `u8`, and any bits are a number or a NaN.
        unsafe impl Zeroable for $name {}
        // SAFETY: likewise.
        unsafe impl Pod for $name {}

        impl $name {
            /// The greatest finite value.
            pub const MAX: Self = Self($max);

            const ENCODING: Encoding = Encoding { fraction_bits: $fraction_bits, max: $max };

            /// The number with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest finite value to `x`, and on a tie the even one. NaN stays NaN.
            #[inline]
            pub fn from_f32(x: f32) -> Self {
                Self(Self::ENCODING.encode(x))
            }

            /// The same number as an `f32`.
            #[inline]
            pub fn to_f32(self) -> f32 {
                Self::ENCODING.decode(self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    )*};
}

fp8! {
    /// A float with 4 bits of exponent and 3 of fraction, as PyTorch's `float8_e4m3fn`. It reaches 448, and has no infinity.
    ///
    /// ```
    /// use tidegate_device::f8e4m3;
    ///
    /// assert_eq!([1.1, 1e9].map(|x| f8e4m3::from_f32(x).to_f32()), [1.125, 448.0]);
    /// ```
    f8e4m3: 3, 0x7e;
    /// A float with 5 bits of exponent and 2 of fraction, as PyTorch's `float8_e5m2`. It reaches 57,344.
    ///
    /// ```
    /// use tidegate_device::f8e5m2;
    ///
    /// assert_eq!([1.1, 1e9].map(|x| f8e5m2::from_f32(x).to_f32()), [1.0, 57_344.0]);
    /// ```
    f8e5m2: 2, 0x7b;
}

const NAN: u8 = 0x7f;

struct Encoding {
    fraction_bits: u32,
    /// The bits of the greatest finite value. The next are an infinity, unless they are those of `NAN`.
    max: u8,
}

impl Encoding {
    /// The exponent of the least normal number, as an `f32` stores it.
    #[inline(always)]
    fn least_exponent(&self) -> u32 {
        127 + 2 - (1 << (6 - self.fraction_bits))
    }

    /// The distance between neighbours that have this exponent.
    #[inline(always)]
    fn spacing(&self, exponent: u32) -> f32 {
        f32::from_bits((exponent - self.fraction_bits) << 23)
    }

    #[inline(always)]
    fn encode(&self, x: f32) -> u8 {
        let magnitude = x.abs().min(self.decode(self.max));
        let exponent = (magnitude.to_bits() >> 23).max(self.least_exponent());
        // The leading one, and a carry out of the fraction, each add one to the exponent's bits.
        let significand = (magnitude / self.spacing(exponent)).round_ties_even() as u32;
        let bits = ((exponent - self.least_exponent()) << self.fraction_bits) + significand;
        if x.is_nan() { NAN } else { u8::from(x.is_sign_negative()) << 7 | bits as u8 }
    }

    #[inline(always)]
    fn decode(&self, bits: u8) -> f32 {
        let unsigned = bits & 0x7f;
        let doublings = u32::from(unsigned >> self.fraction_bits).saturating_sub(1);
        let significand = u32::from(unsigned) - (doublings << self.fraction_bits);
        let magnitude = match unsigned {
            _ if unsigned <= self.max => significand as f32 * self.spacing(self.least_exponent() + doublings),
            _ if unsigned == self.max + 1 && unsigned != NAN => f32::INFINITY,
            _ => f32::NAN,
        };
        if bits == unsigned { magnitude } else { -magnitude }
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn e5m2_is_the_upper_byte_of_an_f16() {
        for bits in 0..=u8::MAX {
            let (ours, theirs) = (f8e5m2(bits).to_f32(), f16::from_bits(u16::from(bits) << 8).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn each_number_rounds_to_the_nearest_and_a_tie_to_the_even_one() {
        assert_eq!([1, 8, 0x38, 0xfe].map(|bits| f8e4m3(bits).to_f32()), [1.0 / 512.0, 1.0 / 64.0, 1.0, -448.0]);
        for encoding in [f8e4m3::ENCODING, f8e5m2::ENCODING] {
            for low in 0..encoding.max {
                let tie = (encoding.decode(low) + encoding.decode(low + 1)) / 2.0;
                let rounded = [encoding.decode(low), tie.next_down(), tie, tie.next_up()].map(|x| encoding.encode(-x));
                assert_eq!(rounded, [low, low, low + low % 2, low + 1].map(|bits| bits | 0x80));
            }
            assert_eq!([f32::INFINITY, f32::NAN].map(|x| encoding.encode(x)), [encoding.max, NAN]);
            assert!(encoding.decode(NAN).is_nan());
        }
    }
}
