//! Integers and floats.

use tidegate_device::prelude::*;

macro_rules! integers {
    ($($group:ident: $T:ident $U:ident;)*) => {$(group! { $group, a, b;
        ($T, $T) -> $T = a.checked_div(b).unwrap_or(77);
        ($T, $T) -> $T = a.checked_rem(b).unwrap_or(77);
        ($T, $T) -> $T = a.checked_rem_euclid(b).unwrap_or(77);
        ($T, ()) -> $T = (a / 7) ^ (a % 10);
        ($T, $T) -> $T = a.wrapping_shl(b as u32);
        ($T, $T) -> $T = a.wrapping_shr(b as u32);
        ($T, $T) -> $T = a.unbounded_shr(b as u32) ^ a.unbounded_shl(b as u32);
        ($T, $T) -> $T = a.rotate_left(b as u32);
        ($T, $T) -> $T = a.checked_mul(b).unwrap_or(77);
        ($T, $T) -> $T = a.saturating_mul(b);
        ($T, $T) -> $T = a.saturating_add(b) ^ a.saturating_sub(b).rotate_left(1);
        ($T, $T) -> $U = a.abs_diff(b);
        ($T, $T) -> $T = a.midpoint(b);
        ($T, $T) -> $T = a.wrapping_pow(b as u8 as u32);
        ($T, $T) -> i8 = a.cmp(&b) as i8;
        ($T, ()) -> u32 = a.leading_zeros() << 16 | a.trailing_zeros() << 8 | a.count_ones();
        ($T, ()) -> $T = a.reverse_bits() ^ a.swap_bytes();
        ($T, ()) -> u32 = a.checked_ilog10().unwrap_or(77);
        ($T, ()) -> $U = (a as $U).isqrt();
        ($T, $T) -> $T = a.checked_div_euclid(b).unwrap_or(77);
        ($T, $T) -> $T = a.min(b) ^ a.max(b).rotate_right(3);
        ($T, $T) -> bool = a.overflowing_add(b).1 ^ a.overflowing_sub(b).1 ^ a.overflowing_neg().1;
        ($T, $T) -> $U = (a as $U).carrying_mul(b as $U, 1).1;
        ($T, $T) -> $U = (a as $U).checked_next_multiple_of(b as $U).unwrap_or(77) ^ (a as $U).checked_next_power_of_two().unwrap_or(0);
        ($T, ()) -> f32 = a as f32;
        ($T, ()) -> f64 = a as f64;
    })*};
}
integers!(of_i8: i8 u8; of_u16: u16 u16; of_i32: i32 u32; of_u32: u32 u32; of_i64: i64 u64; of_u64: u64 u64;);
integers!(of_u8: u8 u8; of_i16: i16 u16; of_i128: i128 u128; of_u128: u128 u128;);

macro_rules! floats {
    ($($group:ident: $F:ident $Other:ident;)*) => {$(group! { $group, a, b;
        ($F, ()) -> i8 = a as i8;
        ($F, ()) -> u8 = a as u8;
        ($F, ()) -> i16 = a as i16;
        ($F, ()) -> i32 = a as i32;
        ($F, ()) -> u32 = a as u32;
        ($F, ()) -> i64 = a as i64;
        ($F, ()) -> u64 = a as u64;
        ($F, ()) -> i128 = a as i128;
        ($F, ()) -> u128 = a as u128;
        ($F, ()) -> $Other = a as $Other;
        ($F, $F) -> $F = a + b;
        ($F, $F) -> $F = a * b;
        ($F, $F) -> $F = a / b;
        ($F, $F) -> $F = a % b;
        ($F, ()) -> $F = a % 360.0;
        ($F, ()) -> $F = a % 0.5;
        ($F, ()) -> $F = 1e10 % a;
        ($F, $F) -> $F = { let mut all = [a, b, -a, -b]; all.iter_mut().for_each(|x| *x %= b + 1.5); all[a.to_bits() as usize % 4] };
        ($F, ()) -> $F = a.to_radians();
        ($F, $F) -> $F = a.rem_euclid(b);
        ($F, $F) -> $F = a.div_euclid(b);
        // Either product may be fused with the difference.
        ($F, $F) -> bool = {
            let (found, [aa, bb]) = (a * a - b * b, core::hint::black_box([a * a, b * b]));
            found.is_nan() || [aa - bb, a.mul_add(a, -bb), (-b).mul_add(b, aa)].contains(&found)
        };
        ($F, $F) -> $F = a.mul_add(b, -1.0);
        ($F, $F) -> $F = a.min(b) + 0.0;
        ($F, $F) -> $F = a.max(b) + 0.0;
        ($F, ()) -> $F = a.clamp(0.0, 1.0);
        ($F, $F) -> $F = if a < b { a } else { b };
        ($F, $F) -> $F = a.midpoint(b);
        ($F, $F) -> bool = a.copysign(b).is_sign_negative();
        ($F, ()) -> bool = (-a).is_sign_negative();
        ($F, ()) -> bool = a.abs().is_sign_negative();
        ($F, $F) -> i8 = a.total_cmp(&b) as i8;
        ($F, $F) -> i8 = a.partial_cmp(&b).map_or(9, |it| it as i8);
        ($F, ()) -> u8 = a.classify() as u8;
        ($F, ()) -> $F = a.signum();
        ($F, ()) -> $F = a.next_up();
        ($F, ()) -> $F = a.round();
        ($F, ()) -> $F = a.round_ties_even();
        ($F, ()) -> $F = a.floor();
        ($F, ()) -> $F = a.ceil();
        ($F, ()) -> $F = a.trunc();
        ($F, ()) -> $F = a.fract();
        ($F, ()) -> $F = a.sqrt();
        ($F, ()) -> $F = a.recip();
        ($F, ()) -> $F = 1.0 / a.sqrt();
        ($F, i8) -> $F = a.powi(b.into());
        ($F, $F) -> $F, within 4 = a.powf(b);
        ($F, ()) -> $F, within 4 = a.exp();
        ($F, ()) -> $F, within 4 = a.exp2();
        ($F, ()) -> $F, within 4 = a.exp_m1();
        ($F, ()) -> $F, within 4 = a.ln();
        ($F, ()) -> $F, within 4 = a.log2();
        ($F, ()) -> $F, within 4 = a.log10();
        ($F, ()) -> $F, within 4 = a.ln_1p();
        ($F, ()) -> $F, within 4 = a.sin();
        ($F, ()) -> $F, within 4 = a.cos();
        ($F, ()) -> $F, within 4 = a.tan();
        ($F, ()) -> $F, within 4 = a.tanh();
        ($F, ()) -> $F, within 4 = a.asin();
        ($F, ()) -> $F, within 4 = a.acos();
        ($F, ()) -> $F, within 4 = a.atan();
        ($F, ()) -> $F, within 4 = a.sinh();
        ($F, ()) -> $F, within 4 = a.cosh();
        ($F, ()) -> $F, within 4 = a.asinh();
        ($F, ()) -> $F, within 4 = a.acosh();
        ($F, ()) -> $F, within 4 = a.atanh();
        ($F, ()) -> $F, within 4 = a.sin_cos().1;
        ($F, $F) -> $F, within 4 = a.log(b);
        ($F, ()) -> $F, within 4 = a.cbrt();
        ($F, $F) -> $F, within 4 = a.atan2(b);
        ($F, $F) -> $F, within 4 = a.hypot(b);
    })*};
}
floats!(of_f32: f32 f64; of_f64: f64 f32;);

group! { halves, a, b;
    (f32, ()) -> f16 = f16::narrow(a);
    (f32, ()) -> f16 = f16::from_f32(a);
    (f64, ()) -> f16 = f16::from_f64(a);
    (f32, ()) -> bf16 = bf16::narrow(a);
    (f64, ()) -> bf16 = bf16::from_f64(a);
    (f16, ()) -> f32 = a.widen();
    (f16, ()) -> f32 = a.to_f32();
    (bf16, ()) -> f32 = a.widen();
    (f16, f16) -> f16 = a * b + a;
    (f16, f16) -> f16 = a % b;
    (bf16, bf16) -> bf16 = a / b;
}
