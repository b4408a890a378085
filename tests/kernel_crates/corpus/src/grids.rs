//! Transposes, stencils and a product.

use tidegate_device::prelude::*;

use crate::THREADS;

/// The side of the square matrices. It is no multiple of a tile's.
pub const SIDE: usize = 40;
/// The side of a tile, and of the blocks that work on matrices.
pub const TILE: usize = 16;
/// The side of the cube.
pub const CUBE: usize = 8;

fn xy(position: tidegate_device::glam::UVec3) -> (usize, usize) {
    (position.x as usize, position.y as usize)
}

fn element_or_zero<T: Pod>(matrix: &[T], row: usize, column: usize) -> T {
    if row < SIDE && column < SIDE { matrix[row * SIDE + column] } else { T::zeroed() }
}

/// A thread for each element. The twin lets one row too many through.
#[kernel(instances(<false>, <true>))]
pub fn transpose<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (column, row) = xy(thread::index_3d());
    if column < SIDE && row < SIDE + usize::from(BUG) {
        out[row * SIDE + column].set(element_or_zero(x, column, row));
    }
}

/// By tiles in shared memory. The twin has no barrier.
#[kernel(instances(<false>, <true>))]
pub fn tiled_transpose<const BUG: bool>(matrix: &[u32], out: &[Cell<u32>]) {
    let (tile, (x, y), (left, top)) =
        (shared![u32; TILE, TILE + 1], xy(thread::thread_idx()), xy(thread::block_idx() * TILE as u32));
    tile[y][x].set(element_or_zero(matrix, top + y, left + x));
    if !BUG {
        thread::sync_threads();
    }
    if left + y < SIDE && top + x < SIDE {
        out[(left + y) * SIDE + top + x].set(tile[x][y].get());
    }
}

/// The sum of each element and its two neighbours. The twin leaves out the halo on the right.
#[kernel(instances(<false>, <true>))]
pub fn line_stencil<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let (window, me, i) = (shared![u32; THREADS + 2], thread::index_in_block(), thread::global_index());
    let element = |index: usize| x.get(index).copied().unwrap_or(0);
    window[me + 1].set(element(i));
    if me == 0 {
        window[0].set(element(i.wrapping_sub(1)));
    } else if me == THREADS - 1 && !BUG {
        window[me + 2].set(element(i + 1));
    }
    thread::sync_threads();
    out[i].set(window[me..me + 3].iter().fold(0, |sum, cell| sum.wrapping_add(cell.get())));
}

/// Each cell of a cube plus the next along each axis, wrapping round. The twin reads the output, as if in place.
#[kernel(instances(<false>, <true>))]
pub fn cube_stencil<const BUG: bool>(x: &[u32], out: &[Cell<u32>]) {
    let [i, j, k] = thread::index_3d().to_array().map(|axis| axis as usize);
    let index = |i: usize, j: usize, k: usize| (k % CUBE * CUBE + j % CUBE) * CUBE + i % CUBE;
    let above = if BUG { out[index(i, j, k + 1)].get() } else { x[index(i, j, k + 1)] };
    out[thread::global_index()].set(x[index(i, j, k)] + x[index(i + 1, j, k)] + x[index(i, j + 1, k)] + above);
}

/// The matrix times itself, by tiles. The twin loads the next tiles while others still read these.
#[kernel(instances(<false>, <true>))]
pub fn tiled_product<const BUG: bool>(matrix: &[f32], out: &[Cell<f32>]) {
    let (left, right) = (shared![f32; TILE, TILE], shared![f32; TILE, TILE]);
    let ((x, y), (column, row)) = (xy(thread::thread_idx()), xy(thread::index_3d()));
    let mut sum = 0.0;
    for start in (0..SIDE).step_by(TILE) {
        left[y][x].set(element_or_zero(matrix, row, start + x));
        right[y][x].set(element_or_zero(matrix, start + y, column));
        thread::sync_threads();
        sum += (0..TILE).map(|k| left[y][k].get() * right[k][x].get()).sum::<f32>();
        if !BUG {
            thread::sync_threads();
        }
    }
    if row < SIDE && column < SIDE {
        out[row * SIDE + column].set(sum);
    }
}
