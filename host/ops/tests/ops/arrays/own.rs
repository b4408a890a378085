//! A user's own operations, predicates and binnings.

use std::fmt::Debug;

use proptest::prelude::*;
use test_kernels::arrays::{self as kernels, Compose, Divides, Hash, KERNELS, Multiply};
use tidegate::Result;
use tidegate_ops::Scan;
use tidegate_ops_device::arrays::{Binning, Fold, Predicate};

use super::numbers::{Array, assert_holds, scans};
use crate::setting::{Setting, in_one_form};

/// `make` turns any bits into an item.
fn check_fold<F: Fold<Output: Debug>>(
    setting @ Setting { ops, stream, .. }: &Setting,
    fold: F,
    make: fn(F::Item) -> F::Item,
) -> Result<()> {
    let module = stream.device().load_kernels(KERNELS)?;
    let (reduce, scan) = (module.get(kernels::reduce::<F>)?, module.get(kernels::scan::<F>)?);
    let scan_segments = module.get(kernels::scan_segments::<F>)?;
    setting.check(4, (Array::any(setting.is_simulated), any::<bool>()), |(array, is_exclusive)| {
        let (items, segments) = (Vec::from_iter(array.items().into_iter().map(make)), array.segments());
        let totals = Vec::from_iter(items.iter().map(|&item| fold.of(item)));
        let expected = |segments| {
            let both = scans(&totals, segments, fold.empty(), |earlier, later| fold.join(earlier, later));
            Vec::from_iter(both[usize::from(is_exclusive)].iter().map(|&total| fold.output(total)))
        };
        let (items, mut out, mut total) = (stream.upload(&items)?, stream.alloc(array.len)?, stream.alloc(1)?);
        ops.reduce_with(&reduce, fold, &items, &mut total)?.run(stream)?;
        assert_holds(
            stream,
            &total,
            [fold.output(totals.iter().fold(fold.empty(), |all, &total| fold.join(all, total)))],
        )?;

        let kind = if is_exclusive { Scan::Exclusive } else { Scan::Inclusive };
        ops.scan_with(kind, &scan, fold, &items, &mut out)?.run(stream)?;
        assert_holds(stream, &out, expected(None))?;
        ops.scan_segments_with(kind, &scan_segments, fold, &stream.upload(&segments)?, &items, &mut out)?
            .run(stream)?;
        assert_holds(stream, &out, expected(Some(&segments)))
    });
    Ok(())
}

#[test]
fn operations_that_do_not_commute_keep_their_order() {
    // Items are made invertible, or a long product would forget its first factors.
    in_one_form(|setting| {
        check_fold(setting, Compose, |[a, b]| [a | 1, b])?;
        check_fold(setting, Hash(0x9e37_79b9_7f4a_7c15), |pixel| pixel)?;
        check_fold(setting, Multiply, |mut matrix| {
            (0..16).for_each(|i| matrix[i / 4][i % 4] = matrix[i / 4][i % 4] << 1 | u32::from(i / 4 == i % 4));
            matrix
        })
    });
}

#[test]
fn a_predicate_and_a_binning_see_only_the_items() {
    in_one_form(|setting @ Setting { ops, stream, .. }| {
        let (module, rule) = (stream.device().load_kernels(KERNELS)?, Divides(60));
        let (select, histogram) = (module.get(kernels::select::<Divides>)?, module.get(kernels::histogram::<Divides>)?);
        setting.check(6, Array::any(setting.is_simulated), |array| {
            let points = Vec::from_iter(array.items().into_iter().map(|[x, y, z]: [u32; 3]| [1 + x % 12, y % 9, z]));
            let (uploaded, mut count, mut counts) = (stream.upload(&points)?, stream.alloc(1)?, stream.alloc(7)?);
            let (mut kept, mut rest) = (stream.alloc(array.len)?, stream.alloc(array.len)?);
            let (expected, others): (Vec<_>, Vec<_>) = points.iter().partition(|&&point| rule.holds(point));

            ops.select_with(&select, rule, &uploaded, &mut kept, &mut count)?.run(stream)?;
            assert_holds(stream, &kept.view(..expected.len())?, expected.clone())?;
            ops.partition_with(&select, rule, &uploaded, &mut kept, &mut rest, &mut count)?.run(stream)?;
            assert_holds(stream, &rest.view(..others.len())?, others)?;
            assert_holds(stream, &count, [expected.len() as u64])?;

            ops.histogram_with(&histogram, rule, &uploaded, &mut counts)?.run(stream)?;
            assert_holds(
                stream,
                &counts,
                (0..7).map(|bin| points.iter().filter(|&&point| rule.bin(point) == Some(bin)).count() as u64),
            )
        });
        Ok(())
    });
}
