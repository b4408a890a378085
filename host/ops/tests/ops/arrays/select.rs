//! Selections and partitions of scalars.

use std::ops::Bound;

use proptest::prelude::*;
use tidegate::Result;
use tidegate_ops::Keep;

use super::numbers::{Array, Number, assert_holds};
use crate::setting::{Setting, in_one_form};

/// What follows the items in each output must be left alone.
fn check_both<T: Number>(
    Setting { ops, stream, .. }: &Setting,
    keep: Keep<'_, T>,
    items: &[T],
    keeps: impl Fn(usize) -> bool,
) -> Result<()> {
    let (before, uploaded) = (vec![T::of(77); items.len() + 1], stream.upload(items)?);
    let expected = |is_kept| (0..items.len()).filter(|&i| keeps(i) == is_kept).map(|i| items[i]).collect::<Vec<_>>();
    let padded = |is_kept| expected(is_kept).into_iter().chain(before.iter().copied()).take(before.len());
    for has_rest in [false, true] {
        let (mut kept, mut rest, mut count) = (stream.upload(&before)?, stream.upload(&before)?, stream.alloc(1)?);
        if has_rest {
            ops.partition(keep, &uploaded, &mut kept, &mut rest, &mut count)?.run(stream)?;
            assert_holds(stream, &rest, padded(false))?;
        } else {
            ops.select(keep, &uploaded, &mut kept, &mut count)?.run(stream)?;
        }
        assert_holds(stream, &kept, padded(true))?;
        assert_holds(stream, &count, [expected(true).len() as u64])?;
    }
    Ok(())
}

#[test]
fn selections_by_a_range_agree() {
    fn check<T: Number>(setting: &Setting) {
        setting.check(6, (Array::any(setting.is_simulated), any::<[Bound<usize>; 2]>()), |(array, bounds)| {
            let items = array.items::<T>();
            let [start, end] = bounds
                .map(|bound| bound.map(|index| items.get(index % items.len().max(1)).copied().unwrap_or(T::of(1))));
            let allows = |bound: Bound<T>, i: usize, inside| match bound {
                Bound::Included(bound) => items[i].compare(&bound) == inside || items[i].compare(&bound).is_eq(),
                Bound::Excluded(bound) => items[i].compare(&bound) == inside,
                Bound::Unbounded => true,
            };
            let keeps = |i| allows(start, i, std::cmp::Ordering::Greater) && allows(end, i, std::cmp::Ordering::Less);
            check_both(setting, Keep::Within(start, end), &items, keeps)
        });
    }
    for_each_scalar!(check);
}

#[test]
fn nothing_is_beyond_the_ends_of_a_type() {
    in_one_form(|setting| {
        check_both(setting, Keep::Within(Bound::Excluded(i8::MAX), Bound::Unbounded), &[i8::MIN, 0, i8::MAX], |_| {
            false
        })?;
        check_both(setting, Keep::within(..0), &[0, u64::MAX], |_| false)?;
        check_both(setting, Keep::within(..), &[0, u64::MAX], |_| true)?;
        check_both(setting, Keep::within(0.0..), &[-0.0, 0.0, f32::NAN, -f32::NAN], |i| i == 1 || i == 2)
    });
}

#[test]
fn selections_by_flags_agree() {
    fn check<T: Number>(setting: &Setting) {
        setting.check(2, Array::any(setting.is_simulated), |array| {
            let flags = Vec::from_iter(array.segments().into_iter().map(|number| 127 * number as u8));
            let uploaded = setting.stream.upload(&flags)?;
            check_both(setting, Keep::Flagged(uploaded.view(..)?), &array.items::<T>(), |i| flags[i] != 0)
        });
    }
    for_each_scalar!(check);
}
