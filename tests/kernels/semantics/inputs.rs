//! The operands that each operation is tried on: every pair of awkward numbers, and 2,000 random pairs.

use test_kernels::semantics::operation::{Kind, Operation};
use tidegate::{bf16, f16};

fn awkward(kind: Kind) -> Vec<u128> {
    let floats = [
        0.0,
        1.0,
        0.1,
        0.3,
        0.5,
        1.5,
        2.5,
        3.0,
        0.49999997,
        0.49999999999999994,
        127.5,
        255.9,
        256.0,
        360.0,
        65504.0,
        65520.0,
        6e-8,
        2.9802322387695312e-8,
        1.00048828125,
        1.0004882812500002,
        8388609.0,
        16777217.0,
        2147483648.0,
        4294967296.0,
        4503599627370497.0,
        1e10,
        9.223372036854776e18,
        1.8446744073709552e19,
        1.7014118346046923e38,
        3.4028234e38,
        1e300,
        f64::MAX,
        1e-40,
        1e-45,
        5e-324,
        std::f64::consts::PI,
        88.7,
        709.7,
        f64::INFINITY,
        f64::NAN,
    ];
    let floats = floats.into_iter().flat_map(|x| [x, -x]);
    match kind {
        Kind::None => vec![0],
        Kind::F32 => floats.map(|x| (x as f32).to_bits().into()).chain([0x7f80_0001]).collect(),
        Kind::F64 => floats.map(|x| x.to_bits().into()).chain([0x7ff0_0000_0000_0001]).collect(),
        Kind::F16 => floats.map(|x| f16::from_f64(x).to_bits().into()).collect(),
        Kind::Bf16 => floats.map(|x| bf16::from_f64(x).to_bits().into()).collect(),
        Kind::Signed(width) | Kind::Unsigned(width) => {
            let powers = [3, 5, 6, 7, 8, 15, 24, 31, 32, 53, 63, 64, 127].into_iter().filter(|&it| it < width);
            let near = powers.flat_map(|power| [(1u128 << power) - 1, 1 << power, (1 << power) + 1]);
            (0..4).chain([10, 100]).chain(near).flat_map(|x| [x, x.wrapping_neg()]).collect()
        }
    }
}

pub fn pairs(Operation { kinds: [a, b, _], .. }: &Operation) -> Vec<[u128; 2]> {
    let mut state = 1u128;
    let mut random = |kind| {
        state = state.wrapping_mul(0x2360ed051fc65da44385df649fccf645).wrapping_add(1);
        let (bits, choice) = (state ^ state >> 64, (state >> 120) as u32);
        let moderate = bits as i64 as f64 / 2f64.powi(53 + choice as i32 / 16);
        match kind {
            Kind::F32 if choice.is_multiple_of(2) => (moderate as f32).to_bits().into(),
            Kind::F64 if choice.is_multiple_of(2) => moderate.to_bits().into(),
            Kind::F32 => bits as u32 as u128,
            Kind::F64 => bits as u64 as u128,
            Kind::Signed(_) | Kind::Unsigned(_) => (bits as i128 >> (choice % 128)) as u128,
            _ => bits as u16 as u128,
        }
    };
    let seconds = awkward(*b);
    let mut all = Vec::from_iter(awkward(*a).into_iter().flat_map(|x| seconds.iter().map(move |&y| [x, y])));
    all.extend((0..2000).map(|_| [random(*a), random(*b)]));
    all
}
