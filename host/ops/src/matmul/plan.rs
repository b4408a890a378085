//! Picking a product's tiles, and how far its sums are split.

use std::fmt;
use std::time::Duration;

use tidegate::{Error, Matrix, Result, Signature};
use tidegate_device::pipeline::{Block, Staging};
use tidegate_device::tile::Factor;
use tidegate_ops_device::matmul::{Output, Schedule, TileShape};

use super::kernels::MatmulKernels;
use crate::ops::Ops;
use crate::repack;

const SPLITS: [usize; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];

/// One way to run a product: a kernel's tiles, and among how many blocks each tile's sums are split.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (ops, stream) = (tidegate_ops::Ops::load(&device)?, device.stream()?);
/// let a = stream.alloc::<tidegate::bf16>(512 * 512)?;
/// let product = ops.plan_matmul(a.matrix(512, 512)?, a.matrix(512, 512)?)?;
/// assert!(product.plans().any(|plan| plan == product.plan()));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) kernel: usize,
    tile: TileShape,
    splits: usize,
    stages: usize,
    nanos: f64,
}

impl Plan {
    /// Its tiles.
    pub fn tile(self) -> TileShape {
        self.tile
    }

    /// How many blocks share the sums of each tile that would otherwise leave multiprocessors idle.
    pub fn splits(self) -> usize {
        self.splits
    }

    /// How long it is expected to take on an H200.
    pub fn expected_time(self) -> Duration {
        Duration::from_nanos(self.nanos as u64)
    }
}

/// Plans are equal if they have the same tiles and splits, so one can serve another product.
impl PartialEq for Plan {
    fn eq(&self, other: &Self) -> bool {
        (self.tile, self.splits) == (other.tile, other.splits)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TileShape { rows, columns, depth, .. } = self.tile;
        write!(f, "{rows}x{columns}x{depth} tiles")?;
        if self.splits > 1 { write!(f, " split {} ways", self.splits) } else { Ok(()) }
    }
}

/// All that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    /// The result's.
    pub shape: [usize; 4],
    depth: usize,
    element_bytes: usize,
    right_bytes: usize,
    /// Whether rows begin in the middle of the L2 cache's sectors of 32 bytes.
    splits_sectors: bool,
    /// For each operand, the bytes to be copied if a kernel takes it by rows, and if by columns.
    repacked: [[usize; 2]; 2],
    multiprocessors: usize,
    has_wgmma: bool,
}

impl Problem {
    pub fn of<T: Factor>(a: Matrix<'_, T>, b: Matrix<'_, T>, ops: &Ops) -> Result<Self> {
        let (left, right) = (a.shape(), b.shape());
        let batch = |nth: usize| {
            if left[nth] == 1 { Some(right[nth]) } else { [1, left[nth]].contains(&right[nth]).then_some(left[nth]) }
        };
        let Some((outer, inner)) = batch(0).zip(batch(1)).filter(|_| a.columns() == b.rows()) else {
            return Err(Error::invalid(format!(
                "matrices of {left:?} and {right:?} have no product: the first's columns must be the second's rows, and each dimension \
                 of their batches the same or 1"
            )));
        };
        Ok(Self {
            shape: [outer, inner, a.rows(), b.columns()],
            depth: a.columns(),
            element_bytes: size_of::<T>(),
            right_bytes: right.into_iter().fold(size_of::<T>(), usize::saturating_mul),
            splits_sectors: [a, b].iter().any(|matrix| {
                matrix.strides()[2..].iter().any(|stride| stride % (32 / size_of::<T>()) == 16 / size_of::<T>())
            }),
            repacked: [a, b].map(|matrix| [matrix, matrix.transposed()].map(repack::bytes_for)),
            multiprocessors: ops.multiprocessors,
            has_wgmma: ops.has_wgmma(),
        })
    }

    fn tiles(self, tile: TileShape) -> usize {
        let [outer, inner, rows, columns] = self.shape;
        [outer, inner, rows.div_ceil(tile.rows as usize), columns.div_ceil(tile.columns as usize)]
            .into_iter()
            .fold(1, usize::saturating_mul)
    }

    /// Only the tiles that are left once every multiprocessor has had as many as the others are split.
    fn split_tiles(self, Plan { tile, splits, .. }: Plan) -> usize {
        if splits > 1 { self.tiles(tile) % self.multiprocessors } else { 0 }
    }

    fn steps(self, tile: TileShape) -> usize {
        self.depth.div_ceil(tile.depth as usize).max(1)
    }

    fn stage_bytes(self, tile: TileShape) -> usize {
        ((tile.rows + tile.columns) * tile.depth) as usize * self.element_bytes
    }

    pub fn plans<S: Signature>(self, kernels: &MatmulKernels<S>) -> impl Iterator<Item = Plan> {
        kernels.describe().enumerate().flat_map(move |(kernel, (tile, shared_bytes))| {
            let (tiles, steps) = (self.tiles(tile), self.steps(tile));
            let stages = (shared_bytes.saturating_sub(bytes_besides_rings(tile)) / self.stage_bytes(tile))
                .min(Block::<1>::MAX_STAGES as usize / 2);
            // A group's sums may be taller than its tile, but no other tile may lie below that.
            let fits =
                stages >= 2 && tiles < 1 << 31 && (tile.rows >= tile.group_rows || self.shape[2] <= tile.rows as usize);
            // Sums are split only to use multiprocessors that would be idle.
            let most_splits = self.multiprocessors.checked_div(tiles % self.multiprocessors).unwrap_or(1).min(steps);
            SPLITS.into_iter().take_while(move |&splits| fits && splits <= most_splits).map(move |splits| Plan {
                kernel,
                tile,
                splits,
                stages,
                nanos: self.estimate(tile, tiles, steps, splits),
            })
        })
    }

    pub fn best_plan<S: Signature>(self, kernels: &MatmulKernels<S>) -> Option<Plan> {
        self.plans(kernels).min_by(|ours, theirs| ours.nanos.total_cmp(&theirs.nanos))
    }

    /// A model of an H200, in nanoseconds. Its constants are a fit to the times that the benchmark prints with `--plans`.
    fn estimate(self, tile: TileShape, tiles: usize, steps: usize, splits: usize) -> f64 {
        let [rows, columns, depth] = [tile.rows.max(tile.group_rows), tile.columns, tile.depth].map(f64::from);
        let (row_bytes, stage_bytes) = (depth * self.element_bytes as f64, self.stage_bytes(tile) as f64);
        // Before Hopper, a group of few rows waits for its warps' reads of `b`.
        let rate = if self.has_wgmma { 7070.0 } else { 3900.0 - 64_000.0 / f64::from(tile.group_rows) };
        let (multiplying, receiving) = (rows * columns * row_bytes / rate, (stage_bytes / 132.0).max(row_bytes * 0.88));
        let from_l2 = stage_bytes / if self.splits_sectors { 6900.0 } else { 10_800.0 };
        let round = |blocks: usize, steps: usize| {
            steps as f64 * overlapped([multiplying, receiving, blocks as f64 * from_l2]) + rows * columns * 0.135
        };

        let (rounds, left, last_steps) =
            (tiles / self.multiprocessors, tiles % self.multiprocessors, steps.div_ceil(splits));
        let beyond = |extent: usize, side: u32| (extent.next_multiple_of(side as usize) - extent) as f64;
        let zeros = (beyond(self.shape[2], tile.rows) + beyond(self.shape[3], tile.columns)) * row_bytes;
        let work = 1950.0
            + rounds as f64 * round(self.multiprocessors, steps)
            + if left > 0 { round(left * splits, last_steps) } else { 0.0 }
            + zeros * 0.0047 * if rounds > 0 { steps } else { last_steps } as f64;
        let joining = 1660.0 + 0.02 * work + rows.min(self.shape[2] as f64) * columns * (splits + 1) as f64 * 0.042;
        let repacked = self.repacked[0][usize::from(tile.a_by_columns)] as f64
            + self.repacked[1][usize::from(tile.b_by_columns)] as f64;
        overlapped([work, 3940.0 + self.right_bytes as f64 / 4610.0])
            + if splits > 1 { joining } else { 0.0 }
            + if repacked > 0.0 { 3000.0 + repacked / 500.0 } else { 0.0 }
    }

    pub fn blocks(self, plan: Plan) -> usize {
        (self.tiles(plan.tile) + self.split_tiles(plan) * (plan.splits - 1)).min(self.multiprocessors)
    }

    pub fn shared_bytes(self, plan: Plan) -> usize {
        plan.stages * self.stage_bytes(plan.tile) + bytes_besides_rings(plan.tile)
    }

    /// The scratch for every block's part of the split sums.
    pub fn part_bytes(self, plan: Plan) -> usize {
        self.split_tiles(plan)
            * plan.splits
            * (plan.tile.rows.max(plan.tile.group_rows) * plan.tile.columns) as usize
            * size_of::<f32>()
    }

    pub fn schedule(self, plan: Plan) -> Schedule {
        let ([outer, inner, rows, columns], depth) = (self.shape.map(|extent| extent as u32), self.depth as u32);
        let [whole, splits, stages] =
            [self.tiles(plan.tile) - self.split_tiles(plan), plan.splits, plan.stages].map(|count| count as u32);
        Schedule { batch: [outer, inner], rows, columns, depth, whole, splits, stages }
    }
}

fn bytes_besides_rings(tile: TileShape) -> usize {
    (tile.groups * Output::STORES * Staging::BYTES + Block::<1>::ALIGNMENT_BYTES) as usize
}

/// Things that go on together take a little more than the longest of them.
fn overlapped<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(8)).sum::<f64>().sqrt().sqrt().sqrt()
}
