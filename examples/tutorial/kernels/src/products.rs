//! Chapter 6: `c = a · bᵀ`, six times, each with one idea more than the last.

use tidegate_device::pipeline::Block;
use tidegate_device::prelude::*;
use tidegate_device::tile::{At, TensorMap, TensorMapMut, Tile};

/// A thread for each element.
#[kernel]
pub fn naive(a: &[bf16], b: &[bf16], c: &[Cell<bf16>], columns: usize, depth: usize) {
    let row = (32 * thread::block_idx_y() + thread::thread_idx_y()) as usize;
    let column = (32 * thread::block_idx_x() + thread::thread_idx_x()) as usize;
    let terms = a[row * depth..][..depth].iter().zip(&b[column * depth..][..depth]);
    c[row * columns + column].set(bf16::narrow(terms.map(|(a, b)| a.widen() * b.widen()).sum()));
}

/// A block of 32 by 32 threads shares what it loads.
#[kernel(max_threads = 1024)]
pub fn shared_tiles(a: &[bf16], b: &[bf16], c: &[Cell<bf16>], columns: usize, depth: usize) {
    let (x, y) = (thread::thread_idx_x() as usize, thread::thread_idx_y() as usize);
    let (top, left) = (32 * thread::block_idx_y() as usize, 32 * thread::block_idx_x() as usize);
    let (of_a, of_b, mut sum) = (shared![f32; 32 * 33], shared![f32; 32 * 33], 0.0);
    for start in (0..depth).step_by(32) {
        of_a[33 * y + x].set(a[(top + y) * depth + start + x].widen());
        of_b[33 * y + x].set(b[(left + y) * depth + start + x].widen());
        thread::sync_threads();
        sum += (0..32).map(|k| of_a[33 * y + k].get() * of_b[33 * x + k].get()).sum::<f32>();
        thread::sync_threads();
    }
    c[(top + y) * columns + left + x].set(bf16::narrow(sum));
}

/// The tensor cores multiply tiles of 64 by 64.
#[kernel]
pub fn tensor_cores(a: TensorMap<bf16>, b: TensorMap<bf16>, c: TensorMapMut<bf16>) {
    let mut block = Block::<1>::new();
    let (mut send_a, mut a_tiles) = block.ring::<bf16, 64, 64>(1);
    let (mut send_b, mut b_tiles) = block.ring::<bf16, 64, 64>(1);
    let mut staging = block.staging(1);
    let (at, steps) = (At::new(64 * thread::block_idx_y(), 64 * thread::block_idx_x()), a.columns() / 64);
    block.specialize(
        |producer| {
            for step in 0..steps {
                send_a.load(producer, a, At::new(at.row, 64 * step));
                send_b.load(producer, b, At::new(at.column, 64 * step));
            }
        },
        |group| {
            let mut sums = Tile::zeros();
            for _ in 0..steps {
                sums = a_tiles.receive(group).times(b_tiles.receive(group).transposed()).start_on(sums).wait();
            }
            staging.store(group, sums.convert(), c, at);
        },
    );
}

/// Two groups make 128 by 256.
#[kernel]
pub fn large_tiles(a: TensorMap<bf16>, b: TensorMap<bf16>, c: TensorMapMut<bf16>) {
    let mut block = Block::<2>::new();
    let (mut send_a, mut a_tiles) = block.ring::<bf16, 128, 64>(1);
    let (mut send_b, mut b_tiles) = block.ring::<bf16, 256, 64>(1);
    let mut staging = block.staging(2);
    let (at, steps) = (At::new(128 * thread::block_idx_y(), 256 * thread::block_idx_x()), a.columns() / 64);
    block.specialize(
        |producer| {
            for step in 0..steps {
                send_a.load(producer, a, At::new(at.row, 64 * step));
                send_b.load(producer, b, At::new(at.column, 64 * step));
            }
        },
        |group| {
            let mut sums = Tile::zeros();
            for _ in 0..steps {
                let own_rows = a_tiles.receive(group).rows::<64>(group.index());
                sums = own_rows.times(b_tiles.receive(group).transposed()).start_on(sums).wait();
            }
            staging.store(group, sums.convert(), c, at.offset(64 * group.index(), 0));
        },
    );
}

/// Loads run ahead, and the next product starts before the last has ended.
#[kernel]
pub fn pipelined(a: TensorMap<bf16>, b: TensorMap<bf16>, c: TensorMapMut<bf16>) {
    make_tiles(a, b, c, || core::iter::once(At::new(128 * thread::block_idx_y(), 256 * thread::block_idx_x())));
}

/// Each block makes one tile after another.
#[kernel]
pub fn persistent(a: TensorMap<bf16>, b: TensorMap<bf16>, c: TensorMapMut<bf16>) {
    let (down, across) = (c.rows() / 128, c.columns() / 256);
    let own = || (thread::block_idx_x()..down * across).step_by(thread::grid_dim_x() as usize);
    make_tiles(a, b, c, || own().map(|tile| At::new(tile / across * 128, tile % across * 256)));
}

#[inline(always)]
fn make_tiles<I: Iterator<Item = At>>(
    a: TensorMap<bf16>,
    b: TensorMap<bf16>,
    c: TensorMapMut<bf16>,
    tiles: impl Fn() -> I,
) {
    let mut block = Block::<2>::new();
    let (mut send_a, mut a_tiles) = block.ring::<bf16, 128, 64>(4);
    let (mut send_b, mut b_tiles) = block.ring::<bf16, 256, 64>(4);
    let (mut staging, steps) = (block.staging(2), a.columns() / 64);
    block.specialize(
        |producer| {
            for at in tiles() {
                for step in 0..steps {
                    send_a.load(producer, a, At::new(at.row, 64 * step));
                    send_b.load(producer, b, At::new(at.column, 64 * step));
                }
            }
        },
        |group| {
            let mut next =
                || a_tiles.receive(group).rows::<64>(group.index()).times(b_tiles.receive(group).transposed());
            for at in tiles() {
                let mut running = next().start();
                for _ in 1..steps {
                    running = running.plus(next());
                }
                staging.store(group, running.wait().convert(), c, at.offset(64 * group.index(), 0));
            }
        },
    );
}
