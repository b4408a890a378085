//! Histograms of scalars.

use proptest::prelude::*;

use super::numbers::{Array, Number, assert_holds};
use crate::setting::{Setting, in_one_form};

#[test]
fn histograms_agree() {
    fn check<T: Number>(setting @ Setting { ops, stream, .. }: &Setting) {
        let bins = prop_oneof![0..300usize, 4095..4098usize, Just(70_000)];
        setting.check(
            6,
            (Array::any(setting.is_simulated), -120..120i128, 1..40i128, bins),
            |(array, start, width, bins)| {
                // With any bits, most items are in no bin.
                let items = [array.small::<T>(), Array { len: 500, ..array }.items()].concat();
                let (start, width, mut expected) = (T::of(start), T::of(width), vec![0; bins]);
                for item in &items {
                    let [number, first, step] = [*item, start, width].map(T::to_f64);
                    let bin = match [*item, start, width].map(T::integer) {
                        [Some(item), Some(start), Some(width)] => (item - start).div_euclid(width) as f64,
                        _ if size_of::<T>() == 8 => (number - first) / step,
                        _ => ((number as f32 - first as f32) / step as f32).into(),
                    };
                    if number >= first && bin.is_sign_positive() | (bin == 0.0) && bin < bins as f64 {
                        expected[bin as usize] += 1;
                    }
                }
                let mut counts = stream.upload(&vec![9; bins])?;
                ops.histogram(start, width, &stream.upload(&items)?, &mut counts)?.run(stream)?;
                assert_holds(stream, &counts, expected)
            },
        );
    }
    for_each_scalar!(check);
}

#[test]
fn bins_can_span_a_whole_type() {
    in_one_form(|Setting { ops, stream, .. }| {
        let (items, mut counts) = (stream.upload(&[i64::MIN, -2, -1, 0, i64::MAX - 2, i64::MAX])?, stream.alloc(3)?);
        ops.histogram(i64::MIN, i64::MAX, &items, &mut counts)?.run(stream)?;
        assert_holds(stream, &counts, [2, 3, 1])
    });
}
