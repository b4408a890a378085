//! Sorts and top-k of scalars.

use std::fmt::Debug;

use proptest::prelude::*;
use tidegate::{Pod, Result};
use tidegate_ops::Direction;

use super::numbers::{Array, Number, assert_holds, direction, sorted_indices};
use crate::setting::Setting;

fn rows() -> impl Strategy<Value = usize> {
    prop_oneof![3 => Just(1), 1 => 2..4usize]
}

/// The indices among all the rows, with each row's first `kept` in the order of a stable sort.
fn sorted_by_rows<T: Number>(items: &[T], row_len: usize, kept: usize, direction: Direction) -> Vec<usize> {
    let of_row =
        |(row, items)| sorted_indices(items, direction).into_iter().take(kept).map(move |index| row * row_len + index);
    items.chunks(row_len.max(1)).enumerate().flat_map(of_row).collect()
}

#[test]
fn sorts_of_keys_agree() {
    fn check<T: Number>(setting @ Setting { ops, stream, .. }: &Setting) {
        setting.check(4, (Array::any(setting.is_simulated), rows(), direction()), |(row, rows, direction)| {
            let keys = Array { len: rows * row.len, ..row }.items::<T>();
            let mut sorted = stream.upload(&keys)?;
            ops.sort_rows(direction, rows, &mut sorted)?.run(stream)?;
            assert_holds(
                stream,
                &sorted,
                sorted_by_rows(&keys, row.len, row.len, direction).into_iter().map(|i| keys[i]),
            )
        });
    }
    for_each_scalar!(check);
}

/// The buffers begin one element into their allocations.
fn check_pairs<K: Number, V: Pod + Debug>(
    Setting { ops, stream, .. }: &Setting,
    (row, rows, direction): (Array, usize, Direction),
) -> Result<()> {
    let all = Array { len: 1 + rows * row.len, ..row };
    let (keys, values) = (all.items::<K>(), Array { distinct: all.len, seed: !all.seed, ..all }.items::<V>());
    let (mut sorted_keys, mut sorted_values) = (stream.upload(&keys)?, stream.upload(&values)?);
    ops.sort_pairs_rows(direction, rows, &mut sorted_keys.view_mut(1..)?, &mut sorted_values.view_mut(1..)?)?
        .run(stream)?;
    let sorted = sorted_by_rows(&keys[1..], row.len, row.len, direction);
    let indices = || [0].into_iter().chain(sorted.iter().map(|index| index + 1));
    assert_holds(stream, &sorted_keys, indices().map(|i| keys[i]))?;
    assert_holds(stream, &sorted_values, indices().map(|i| values[i]))
}

#[test]
fn sorts_of_pairs_are_stable() {
    fn check<K: Number>(setting: &Setting) {
        setting.check(
            4,
            ((Array::any(setting.is_simulated), rows(), direction()), 0..5),
            |(case, value)| match value {
                0 => check_pairs::<K, u16>(setting, case),
                1 => check_pairs::<K, [u8; 3]>(setting, case),
                2 => check_pairs::<K, u64>(setting, case),
                _ => check_pairs::<K, f32>(setting, case),
            },
        );
    }
    for_each_scalar!(check);
}

#[test]
fn top_k_is_the_start_of_a_stable_sort() {
    fn check<T: Number>(setting @ Setting { ops, stream, .. }: &Setting) {
        let k = prop_oneof![3 => 0..200usize, 1 => 200..20_000usize, 1 => Just(usize::MAX)];
        setting.check(5, (Array::any(setting.is_simulated), rows(), k, direction()), |(row, rows, k, direction)| {
            let (items, k) = (Array { len: rows * row.len, ..row }.items::<T>(), k.min(row.len));
            let (mut found, mut indices) = (stream.alloc(rows * k)?, stream.alloc(rows * k)?);
            ops.top_k_rows(direction, rows, &stream.upload(&items)?, &mut found, &mut indices)?.run(stream)?;
            let expected = sorted_by_rows(&items, row.len, k, direction);
            assert_holds(stream, &indices, expected.iter().map(|index| (index % row.len) as u64))?;
            assert_holds(stream, &found, expected.iter().map(|&index| items[index]))
        });
    }
    for_each_scalar!(check);
}
