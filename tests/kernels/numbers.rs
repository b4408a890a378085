//! Maths, halves and wide accesses in kernels, beside the host's own.

use test_kernels::features::KERNELS;
use test_kernels::features::numbers::{self as kernels, FUNCTIONS, each_function};
use tidegate::{LaunchConfig, Module, Result, Stream, bf16, f16};
use tidegate_device::Half;

use crate::helpers::{map, on_module, on_stream};

const LEN: usize = 200;

fn fractions() -> Vec<f32> {
    (1..=LEN).map(|i| i as f32 / (LEN as f32 + 1.3)).collect()
}

fn error(found: impl Into<f64>, expected: f64) -> f64 {
    (found.into() - expected).abs() / expected.abs().max(1.0)
}

#[test]
fn exact_functions_are_within_a_few_units_of_the_last_place_and_the_basic_ones_are_equal() {
    on_module(KERNELS, |module, stream| {
        let config = LaunchConfig::new(4, 64);
        let (x, wide_x) = (fractions(), Vec::from_iter(fractions().into_iter().map(f64::from)));
        let singles = map(&stream, module.get(kernels::exact::<f32>)?, config, &x, &[[0.0; FUNCTIONS.0]; LEN])?;
        let doubles = map(&stream, module.get(kernels::exact::<f64>)?, config, &wide_x, &[[0.0; FUNCTIONS.0]; LEN])?;
        for (i, function) in (0..LEN).flat_map(|i| (0..FUNCTIONS.0).map(move |function| (i, function))) {
            let (single, double) = (each_function(x[i])[function], each_function(wide_x[i])[function]);
            let errors = [error(singles[i][function], single.into()), error(doubles[i][function], double)];
            let units = if function < FUNCTIONS.1 { 0.0 } else { 8.0 };
            let is_close = errors[0] <= units * f64::from(f32::EPSILON) && errors[1] <= units * f64::EPSILON;
            assert!(is_close, "function {function} of {}: {errors:?}", x[i]);
        }
        Ok(())
    });
}

#[test]
fn fast_functions_are_close() {
    on_module(KERNELS, |module, stream| {
        let found =
            map(&stream, module.get(kernels::approximate)?, LaunchConfig::new(4, 64), &fractions(), &[[0.0; 12]; LEN])?;
        for (found, x) in found.into_iter().zip(fractions().into_iter().map(f64::from)) {
            let (exp, log) = ([x.exp2(), x.exp()], [x.log2(), x.ln()]);
            let rest = [x.sqrt(), 1.0 / x.sqrt(), 1.0 / x, x.sin(), x.cos(), x.powf(1.5), 1.5 / x, x.tanh()];
            let errors =
                Vec::from_iter(found.into_iter().zip([&exp[..], &log, &rest].concat()).map(|(a, b)| error(a, b)));
            assert!(errors[..11].iter().all(|&error| error < 2e-6) && errors[11] < 1e-3, "of {x}: {errors:?}");
        }
        Ok(())
    });
}

#[test]
fn halves_round_as_they_do_on_the_host() {
    fn check<T: Half + Into<f32>>(module: &Module, stream: &Stream, narrowed: fn(f32) -> T) -> Result<()> {
        // Every sign and exponent, with fractions on, just under and just over a tie.
        let x = (0..1 << 20).map(|i: u32| f32::from_bits((i << 12).wrapping_add(i % 3).wrapping_sub(1)));
        let x = Vec::from_iter(x.step_by(13).filter(|x| !x.is_nan()));
        let (mut narrow, mut wide) = (stream.alloc::<T>(x.len())?, stream.alloc(x.len())?);
        let arguments = (&stream.upload(&x)?, &mut narrow, &mut wide);
        stream.launch(&module.get(kernels::round_trip::<T>)?, LaunchConfig::new(8, 128), arguments)?;
        for ((x, narrow), wide) in x.into_iter().zip(stream.download(&narrow)?).zip(stream.download(&wide)?) {
            assert_eq!([narrow.into(), wide].map(f32::to_bits), [narrowed(x).into().to_bits(); 2], "{x:e}");
        }
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check(&module, &stream, f16::from_f32).and_then(|()| check(&module, &stream, bf16::from_f32))
    });
}

#[test]
fn halves_are_scalars() {
    on_stream(|stream| {
        let (mut x, mut y) = (stream.alloc(1001)?, stream.alloc(1001)?);
        stream.write_sequence(&mut x, f16::ONE, f16::from_f32(0.25))?;
        stream.write_sequence(&mut y, bf16::NEG_ONE, bf16::ONE)?;
        assert!(stream.download(&x)?.into_iter().eq((0..1001u16).map(|i| f16::from_f32(1.0 + f32::from(i) / 4.0))));
        assert!(stream.download(&y)?.into_iter().eq((0..1001u16).map(|i| bf16::from_f32(f32::from(i) - 1.0))));
        assert_eq!(stream.verify_sequence(&y, bf16::NEG_ONE, bf16::ONE)?.wait()?, None);
        assert_eq!(stream.verify_fill(&x, f16::ONE)?.wait()?.map(|wrong| wrong.count), Some(1000));
        Ok(())
    });
}

#[test]
fn wide_read_only_and_streaming_accesses_move_the_right_bytes() {
    on_module(KERNELS, |module, stream| {
        let x = Vec::from_iter(0..1024);
        let found = map(&stream, module.get(kernels::triple)?, LaunchConfig::new(2, 64), &x, &[0; 1024])?;
        assert!(found.into_iter().eq(x.into_iter().map(|x| 3 * x)));
        Ok(())
    });
}

#[test]
#[cfg(feature = "cuda")]
fn they_are_the_instructions_that_they_claim_to_be() {
    let newest = KERNELS.ptx().rsplit(".target ").next().unwrap();
    for (kernel, instructions) in [
        (
            "triple",
            &["ld.global.nc.v4", "ld.global.cs.v4", "st.global.cs.v4", "st.shared.v", "ld.shared.v", ".maxntid 64"][..],
        ),
        ("round_trip_f16", &["cvt.rn.f16.f32", "cvt.f32.f16"]),
        ("round_trip_bf16", &["cvt.rn.bf16.f32"]),
        ("approximate", &["ex2.approx", "rsqrt.approx", "tanh.approx"]),
        ("arithmetic_f32", &["fence.sc.gpu", "fence.acq_rel.cta", "fence.acq_rel.sys", "add.f32"]),
    ] {
        let entry = newest.split(&format!(".entry {kernel}(")).nth(1).unwrap().split("\n}").next().unwrap();
        instructions.iter().for_each(|it| assert!(entry.contains(it), "`{kernel}` has no `{it}`"));
    }
}
