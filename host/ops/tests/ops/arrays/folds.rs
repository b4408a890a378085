//! Reductions and scans of scalars.

use std::cmp::{max_by, min_by};

use fastrand::Rng;
use proptest::prelude::*;
use tidegate::{Result, Simulation, SimulationOptions, Stream, bf16, f16};
use tidegate_ops::{Ops, Reduction, Scan};

use super::numbers::{Array, Number, assert_holds, scans};
use crate::setting::{Setting, in_each_form, in_one_form};

/// Checks the reduction and the four scans. `expected` gives the inclusive and the exclusive scan, by any segments.
fn check_all<T: Number>(
    Setting { ops, stream, .. }: &Setting,
    reduction: Reduction,
    (array, items): (Array, &[T]),
    identity: T,
    expected: impl Fn(Option<&[u32]>) -> [Vec<T>; 2],
) -> Result<()> {
    let (segments, whole) = (array.segments(), expected(None));
    // Items that start at a multiple of 16 bytes move in another way.
    let [from, to] = [1, 2].map(|bit| usize::from(array.seed >> bit & 1 == 1));
    let (uploaded, mut out) = (stream.upload(&[&[identity][..from], items].concat())?, stream.alloc(to + items.len())?);
    let (uploaded, mut out) = (uploaded.view(from..)?, out.view_mut(to..)?);
    let (numbers, mut total) = (stream.upload(&segments)?, stream.alloc(1)?);
    ops.reduce(reduction, &uploaded, &mut total)?.run(stream)?;
    assert_holds(stream, &total, [*whole[0].last().unwrap_or(&identity)])?;
    for ((kind, whole), by_segments) in
        [Scan::Inclusive, Scan::Exclusive].into_iter().zip(whole).zip(expected(Some(&segments)))
    {
        ops.scan(kind, reduction, &uploaded, &mut out)?.run(stream)?;
        assert_holds(stream, &out, whole)?;
        ops.scan_segments(kind, reduction, &numbers, &uploaded, &mut out)?.run(stream)?;
        assert_holds(stream, &out, by_segments)?;
    }
    Ok(())
}

#[test]
fn sums_agree() {
    fn check<T: Number>(setting: &Setting) {
        setting.check(5, Array::any(setting.is_simulated), |array| {
            let items: Vec<T> = if T::zeroed().integer().is_some() { array.items() } else { array.small() };
            let exact = Vec::from_iter(items.iter().map(|item| item.integer().unwrap_or(item.to_f64() as i128)));
            check_all(setting, Reduction::Sum, (array, &items), T::zeroed(), |segments| {
                scans(&exact, segments, 0, |a, b| a + b).map(|sums| sums.into_iter().map(T::of).collect())
            })
        });
    }
    for_each_scalar!(check);
}

#[test]
fn minima_and_maxima_agree() {
    fn check<T: Number>(setting: &Setting) {
        // The ends of every order are among these.
        let ends = Array { len: 999, distinct: 999, seed: 0 }.items::<T>();
        setting.check(4, (Array::any(setting.is_simulated), any::<bool>()), |(array, is_min)| {
            let pick = |is_min| move |a, b| if is_min { min_by(a, b, T::compare) } else { max_by(a, b, T::compare) };
            let reduction = if is_min { Reduction::Min } else { Reduction::Max };
            let (items, identity) = (array.items::<T>(), ends.iter().copied().reduce(pick(!is_min)).unwrap());
            check_all(setting, reduction, (array, &items), identity, |segments| {
                scans(&items, segments, identity, pick(is_min))
            })
        });
    }
    for_each_scalar!(check);
}

/// The bits of the sum and of two scans of floats that no grouping sums exactly, with subnormals, and infinities of both signs near the end.
/// They begin at `offset` in their buffer.
fn float_bits<T: Number>(
    ops: &Ops,
    stream: &Stream,
    offset: usize,
    of: fn(f64) -> T,
    least: f64,
) -> Result<Vec<Vec<u8>>> {
    let (array, mut random) = (Array { len: 320_000, distinct: 9_000, seed: 7 }, Rng::with_seed(7));
    let mut items =
        Vec::from_iter((0..array.len).map(|i| of((random.f64() - 0.5) * if i < 99 { 9.0 * least } else { 1.0 })));
    items[array.len - 9..][..2].copy_from_slice(&[of(f64::INFINITY), of(f64::NEG_INFINITY)]);
    let (items, segments) =
        (stream.upload(&[vec![T::zeroed(); offset], items].concat())?, stream.upload(&array.segments())?);
    let items = items.view(offset..)?;
    let mut outs = [stream.alloc(1)?, stream.alloc(array.len)?, stream.alloc(array.len)?];
    ops.reduce(Reduction::Sum, &items.view(..array.len - 9)?, &mut outs[0])?.run(stream)?;
    ops.scan(Scan::Inclusive, Reduction::Sum, &items, &mut outs[1])?.run(stream)?;
    ops.scan_segments(Scan::Exclusive, Reduction::Sum, &segments, &items, &mut outs[2])?.run(stream)?;
    outs.iter().map(|out| stream.download(&out.view(..)?.cast::<u8>()?)).collect()
}

#[test]
fn floats_have_the_same_bits_on_every_run_and_device_and_at_any_address() {
    let all = |ops: &Ops, stream: &Stream, offset| -> Result<_> {
        Ok([
            float_bits(ops, stream, offset, f16::from_f64, 6e-8)?,
            float_bits(ops, stream, offset, bf16::from_f64, 1e-40)?,
            float_bits(ops, stream, offset, |number| number as f32, 1e-44)?,
            float_bits(ops, stream, offset, f64::from, 1e-323)?,
        ])
    };
    in_each_form(move |Setting { ops, stream, is_simulated }| {
        let options = SimulationOptions::new().multiprocessors(1).seed(fastrand::u64(..)).kernel_checker(false);
        let other = &Simulation::new(options)?.devices()[0].clone();
        let expected = all(&Ops::load(other)?, &other.stream()?, 0)?;
        for offset in 1..=if *is_simulated { 1 } else { 20 } {
            assert!(all(ops, stream, offset)? == expected);
        }
        Ok(())
    });
}

#[test]
fn a_sum_of_floats_keeps_its_digits() {
    in_one_form(|Setting { ops, stream, .. }| {
        // One after another, these would stop growing at 2,048 in `f16`, and be a part in 7,000 off in `f32`.
        let (halves, mut half_sum) = (stream.upload(&[f16::ONE; 60_000])?, stream.alloc(1)?);
        ops.reduce(Reduction::Sum, &halves, &mut half_sum)?.run(stream)?;
        assert_holds(stream, &half_sum, [f16::from_f32(60_000.0)])?;

        let (tenths, mut sums) = (stream.upload(&vec![0.1f32; 100_000])?, stream.alloc(100_000)?);
        ops.scan(Scan::Inclusive, Reduction::Sum, &tenths, &mut sums)?.run(stream)?;
        for (count, sum) in (1..).zip(stream.download(&sums)?) {
            assert!((f64::from(sum) / (f64::from(count) * f64::from(0.1f32)) - 1.0).abs() < 1e-6, "{count}: {sum}");
        }
        Ok(())
    });
}
