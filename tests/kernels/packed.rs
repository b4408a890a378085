//! Pairs of halves and dot products of bytes, beside exact arithmetic.

use bytemuck::{Zeroable, cast, cast_slice};
use test_kernels::features::KERNELS;
use test_kernels::features::packed::{self as kernels, OPERATIONS};
use tidegate::{LaunchConfig, Module, Result, Stream, bf16, f16};
use tidegate_device::{Half, Pair};

use crate::halves::{BF16, F16, Format, SIGN};
use crate::helpers::{map, on_module};

fn expected(format: Format, operands: [u16; 3]) -> [u16; OPERATIONS] {
    let ([a, b, c], [bits, other, _]) = (operands.map(|bits| format.value(bits)), operands);
    let [[sum, difference, product], with_c] =
        [b, c].map(|b| [format.sum(a, b), format.sum(a, -b), format.nearest(a * b)]);
    let ([min, max], fused) = (format.extremes(bits, other), format.sum(a * b, c));
    [sum, difference, product, with_c[0], with_c[1], with_c[2], fused, min, max, bits ^ SIGN, bits & !SIGN, product]
}

#[test]
fn each_operation_on_pairs_rounds_the_exact_result_once() {
    fn check<T: Half>(module: &Module, stream: &Stream, format: Format) -> Result<()> {
        let (edges, mut random) = (format.edges(), fastrand::Rng::with_seed(1));
        let mut operands = Vec::from_iter((0..20_000).map(|_| [(); 3].map(|()| random.u16(..))));
        for (&a, &b) in edges.iter().flat_map(|a| edges.iter().map(move |b| (a, b))) {
            operands.extend(edges.iter().map(|&c| [a, b, c]));
        }
        let is_rounded_twice = |&[a, b, c]: &[u16; 3]| {
            let [a, b, c] = [a, b, c].map(|bits| format.value(bits));
            format.nearest(f32::mul_add(a as f32, b as f32, c as f32).into()) != format.sum(a * b, c)
        };
        assert!(operands.iter().any(is_rounded_twice), "a product and sum in `f32` should not pass");

        let pair = |[low, high]: &[[u16; 3]; 2]| [0, 1, 2].map(|k| Pair::<T>::new(cast([low[k], high[k]])));
        let x = Vec::from_iter(operands.as_chunks().0.iter().map(pair));
        let (kernel, out) = (module.get(kernels::pairs::<T>)?, vec![Zeroable::zeroed(); x.len()]);
        let found = map(stream, kernel, LaunchConfig::new(4, 64), &x, &out)?;
        for (i, operands) in operands.into_iter().enumerate() {
            let found = found[i / 2].map(|pair| format.canonical(cast(pair.get()[i % 2])));
            assert_eq!(found, expected(format, operands).map(|bits| format.canonical(bits)), "of {operands:x?}");
        }
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check::<f16>(&module, &stream, F16).and_then(|()| check::<bf16>(&module, &stream, BF16))
    });
}

#[test]
fn the_pairs_of_a_wide_keep_their_places() {
    fn check<T: Half + Send>(module: &Module, stream: &Stream) -> Result<()> {
        let multiples = |factor: f32| Vec::from_iter((0..32u8).map(|i| T::narrow(factor * f32::from(i))));
        let (x, mut y) = (stream.upload(&multiples(2.0))?, stream.upload(&multiples(1.0))?);
        stream.launch(&module.get(kernels::axpy::<T>)?, LaunchConfig::new(1, 4), (T::narrow(3.0), &x, &mut y))?;
        assert_eq!(cast_slice::<T, u16>(&stream.download(&y)?), cast_slice::<T, u16>(&multiples(7.0)));
        assert_eq!((size_of::<Pair<T>>(), align_of::<Pair<T>>()), (4, 4));
        Ok(())
    }
    on_module(KERNELS, |module, stream| check::<f16>(&module, &stream).and_then(|()| check::<bf16>(&module, &stream)));
}

#[test]
fn a_dot_product_takes_each_operand_s_signs_and_wraps() {
    on_module(KERNELS, |module, stream| {
        let words = [0, 0x7f7f_7f7f, 0x8080_8080, 0x0180_ff7f, 0x1234_5678, i32::MAX as u32, 1 << 31, u32::MAX];
        let x = Vec::from_iter((0..512).map(|i| [words[i / 64], words[i / 8 % 8], words[i % 8]]));
        let found = map(&stream, module.get(kernels::dots)?, LaunchConfig::new(2, 64), &x, &[[0; 4]; 512])?;
        let byte = |word: u32, place: u32, is_signed: bool| match i64::from(word >> (8 * place) & 255) {
            byte @ 128.. if is_signed => byte - 256,
            byte => byte,
        };
        for ([a, b, c], found) in x.into_iter().zip(found) {
            let dot = |signs: u32| (0..4).map(|k| byte(a, k, signs / 2 == 1) * byte(b, k, signs % 2 == 1)).sum::<i64>();
            assert_eq!(found, [0, 1, 2, 3].map(|signs| (i64::from(c) + dot(signs)) as u32), "of {:x?}", [a, b, c]);
        }
        Ok(())
    });
}
