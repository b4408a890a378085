//! Copying matrices of any strides into rows that tiles can be loaded from.

use bytemuck::{Pod, Zeroable};
use tidegate_device::prelude::*;

/// The side of the square that a block copies at a time.
pub const SIDE: usize = 32;
/// The threads of a block.
pub const THREADS: usize = 256;

/// Each array has the batch's two dimensions, the rows and the columns.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Layouts {
    /// That of both ends.
    pub shape: [usize; 4],
    /// Those of the source.
    pub strides: [usize; 4],
    /// The distance between rows of the copy, whose matrices follow one another.
    pub row_len: usize,
}

/// It goes by way of shared memory, so that both ends are read and written along their shorter stride.
#[kernel(max_threads = THREADS, instances(<u8>, <u16>))]
pub fn repack<T: Pod>(layouts: Layouts, from: &[T], to: &[Cell<T>]) {
    let Layouts { shape: [outer, inner, rows, columns], strides, row_len } = layouts;
    let (square, me) = (shared![T; SIDE, SIDE + 2], thread::index_in_block());
    let (down, across) = (rows.div_ceil(SIDE), columns.div_ceil(SIDE));
    let places = || (0..SIDE * SIDE / THREADS).map(|nth| (nth * THREADS / SIDE + me / SIDE, me % SIDE));
    for number in (thread::block_idx_x() as usize..outer * inner * down * across).step_by(thread::grid_dim_x() as usize)
    {
        let (matrix, top, left) = (number / (down * across), number / across % down * SIDE, number % across * SIDE);
        let is_inside = |&(row, column): &(usize, usize)| top + row < rows && left + column < columns;
        let first = matrix / inner * strides[0] + matrix % inner * strides[1];
        for (row, column) in
            places().map(|(a, b)| if strides[2] < strides[3] { (b, a) } else { (a, b) }).filter(is_inside)
        {
            square[row][column].set(from[first + (top + row) * strides[2] + (left + column) * strides[3]]);
        }
        thread::sync_threads();
        for (row, column) in places().filter(is_inside) {
            to[(matrix * rows + top + row) * row_len + left + column].set(square[row][column].get());
        }
        thread::sync_threads();
    }
}
