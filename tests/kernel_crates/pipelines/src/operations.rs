//! The operations on tiles. Each kernel takes one block, with one group of consumers.

use tidegate_device::pipeline::Block;
use tidegate_device::prelude::*;
use tidegate_device::tile::{At, Element, Factor, PerRow, TensorMap, TensorMapMut, Tile};
use tidegate_device::{f8e4m3, f8e5m2};

/// Stores four tiles of 64 columns, side by side, that are made of the 128 by 64 of `x`. Each row's sum and maximum go to `rows`.
#[kernel]
pub fn in_registers(x: TensorMap<f16>, y: TensorMapMut<f32>, rows: &[Cell<[f32; 2]>]) {
    let mut block = Block::<1>::new();
    let ((mut sender, mut receiver), mut staging) = (block.ring::<f16, 128, 64>(1), block.staging(2));
    block.specialize(
        |producer| sender.load(producer, x, At::new(0, 0)),
        |group| {
            let tile = receiver.receive(group).into_registers().convert::<f32>();
            let (sums, highest) = (tile.reduce_rows(|a, b| a + b), tile.reduce_rows(f32::max));
            sums.zip(highest, |sum, highest| [sum, highest]).for_each(|row, both| rows[row as usize].set(both));

            let places = Tile::<f32, 128, 64>::from_fn(|row, column| (100 * row + column) as f32);
            let [even, odd] = tile.deinterleave::<32>();
            staging.store(
                group,
                tile.zip(places, |x, place| x + place).zip_rows(sums, |x, sum| x - sum),
                y,
                At::new(0, 0),
            );
            staging.store(group, tile.mask(PerRow::from_fn(|row| row / 2), -1.0), y, At::new(0, 64));
            staging.store(group, tile.with_columns(0, even).with_columns(1, odd), y, At::new(0, 128));
            staging.store(
                group,
                tile.map_pairs(highest, |highest, column, [a, b]| [b + highest, a + column as f32]),
                y,
                At::new(0, 192),
            );
        },
    );
}

/// Stores 64 rows of 128 numbers, each a sixteenth of its column less its row, where `at` says.
#[kernel(instances(<f32>, <bf16>, <f16>, <f8e4m3>, <f8e5m2>))]
pub fn store_ramp<T: Element>(y: TensorMapMut<T>, at: [u32; 2]) {
    let mut block = Block::<1>::new();
    let mut staging = block.staging(1);
    let ramp = || Tile::<f32, 64, 128>::from_fn(|row, column| (column as f32 - row as f32) / 16.0);
    block.specialize(|_| {}, |group| staging.store(group, ramp().convert::<T>(), y, At::new(at[0], at[1])));
}

/// Starts the product of each of `x`'s first two tiles with its transpose, and drops it. It stores that of the third.
#[kernel(instances(<bf16>, <f8e4m3>))]
pub fn drop_products<T: Factor>(x: TensorMap<T>, y: TensorMapMut<f32>) {
    let mut block = Block::<1>::new();
    let ((mut send_a, mut a_tiles), (mut send_b, mut b_tiles)) =
        (block.ring::<T, 64, 128>(1), block.ring::<T, 64, 128>(1));
    let mut staging = block.staging(1);
    block.specialize(
        |producer| {
            for tile in 0..3 {
                send_a.load(producer, x, At::new(64 * tile, 0));
                send_b.load(producer, x, At::new(64 * tile, 0));
            }
        },
        |group| {
            let mut start = || a_tiles.receive(group).times(b_tiles.receive(group).transposed()).start();
            (0..2).for_each(|_| drop(start()));
            staging.store(group, start().wait(), y, At::new(0, 0));
        },
    );
}

/// Stores the tile of `x` that begins `at`, and then forgets a running product. It also has an idle ring, of so many `stages` of `ROWS` rows.
#[kernel(instances(<64>, <1048576>))]
pub fn copy_tile<const ROWS: u32>(x: TensorMap<bf16>, y: TensorMapMut<bf16>, stages: u32, at: [u32; 4]) {
    let (mut block, [outer, inner, row, column]) = (Block::<1>::new(), at);
    _ = block.ring::<bf16, ROWS, 64>(stages);
    let ((mut sender, mut receiver), mut staging) = (block.ring::<bf16, 64, 128>(1), block.staging(1));
    block.specialize(
        |producer| sender.load(producer, x, At { batch: [outer, inner], row, column }),
        |group| {
            let tile = receiver.receive(group);
            staging.store(group, tile.view().into_registers(), y, At { batch: [outer, inner], row: 0, column: 0 });
            core::mem::forget(tile.view().times(tile.view().transposed()).start());
        },
    );
}
