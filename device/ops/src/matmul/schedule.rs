//! Which block makes which tiles.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use tidegate_device::thread;
use tidegate_device::tile::At;

use super::tiling::TileShape;

/// Tiles go down bands of about this many rows, so that the blocks which run together share their operands in the L2 cache.
const BAND_ROWS: u32 = 2048;

/// A product's size, and how its work is shared out. `tidegate-ops` makes it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    /// The result's matrices, along each dimension of its batch.
    pub batch: [u32; 2],
    /// The rows of each.
    pub rows: u32,
    /// Their columns.
    pub columns: u32,
    /// The terms of each sum.
    pub depth: u32,
    /// How many tiles, from the first, are each made by one block.
    pub whole: u32,
    /// How many blocks share the sums of each of the others. There are no more than the sums have stages.
    pub splits: u32,
    /// The stages of each ring.
    pub stages: u32,
}

/// One block's part of one tile.
pub(super) struct Job {
    pub at: At,
    /// If the tile's sums are split, its index among those that are, and which part this is.
    pub split: Option<[u32; 2]>,
    /// Which stages of the sums.
    pub steps: Range<u32>,
}

impl Schedule {
    /// This block's jobs.
    #[inline(always)]
    pub(super) fn jobs(self, shape: TileShape) -> impl Iterator<Item = Job> {
        let (down, across) = (self.rows.div_ceil(shape.rows), self.columns.div_ceil(shape.columns));
        let (band, steps, splits) =
            ((BAND_ROWS / shape.rows).min(down), self.depth.div_ceil(shape.depth).max(1), self.splits.max(1));
        let (tiles, mut next) = (self.batch[0] * self.batch[1] * down * across, thread::block_idx_x());
        core::iter::from_fn(move || {
            let split = next.checked_sub(self.whole).map(|job| <[u32; 2]>::from(divide(job, splits)));
            let (tile, steps) = split.map_or((next, 0..steps), |[nth, part]| {
                (self.whole + nth, part * steps / splits..(part + 1) * steps / splits)
            });
            next += thread::grid_dim_x();
            let (matrix, within) = divide(Some(tile).filter(|&tile| tile < tiles)?, down * across);
            let (bands, within) = divide(within, band * across);
            let (column, row) = divide(within, band.min(down - bands * band));
            let batch = divide(matrix, self.batch[1]).into();
            let at = At { batch, row: (bands * band + row) * shape.rows, column: column * shape.columns };
            Some(Job { at, split, steps })
        })
    }
}

/// The quotient and the remainder. No divisor is zero if there is a job, and this spares the check.
#[inline(always)]
fn divide(number: u32, divisor: u32) -> (u32, u32) {
    (number / divisor.max(1), number % divisor.max(1))
}
