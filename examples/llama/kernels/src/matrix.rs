//! Weights times activations, on the tensor cores, for one token or for thousands.
//!
//! A warp multiplies `ROWS` tiles of 16 rows by `TOKENS` tiles of 8 tokens. Weights are stored in the order in which lanes
//! hold them, so they go from memory to `mma` in whole 16-byte loads, with no shared memory between.

use core::array::from_fn;

use bytemuck::Zeroable;
use tidegate_device::overlap::Waited;
use tidegate_device::prelude::*;
use tidegate_device::{mem, mma, overlap, shared};

/// Every side of a matrix, and every vector, is padded with zeros to a multiple of this.
pub const PADDING: usize = 128;
/// The rows in a tile of weights.
pub const TILE_ROWS: usize = 16;
/// The tokens in a tile of activations.
pub const TILE_TOKENS: usize = 8;
/// The columns that a warp takes in one step, which is two `mma`s.
pub const STEP_COLUMNS: usize = 32;

/// Where an element is stored, in a matrix of `columns`.
///
/// Rows `2n` and `2n + 1` go to the same lane. A sum may be taken in any order, so a lane has eight columns side by side,
/// where `mma` would number them apart.
#[inline(always)]
pub fn place(columns: usize, row: usize, column: usize) -> usize {
    let step = row / TILE_ROWS * (columns / STEP_COLUMNS) + column / STEP_COLUMNS;
    let (half, lane) = (column / 4 % 2, row / 2 % 8 * 4 + column / 8 % 4);
    ((step * 2 + half) * 32 + lane) * 8 + column / 2 % 2 * 4 + row % 2 * 2 + column % 2
}

/// The most threads in a block, which leaves a warp of many tiles the registers for them.
pub const fn max_threads(token_tiles: usize) -> usize {
    if token_tiles == 1 { 512 } else { 256 }
}

/// Two rows of the result, for one token.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub token: usize,
    /// The first row over 2.
    pub index: usize,
    pub values: [f32; 2],
}

/// Multiplies `weights` by each token's row of `x`, and that by the token's `scale`, and gives every pair to `finish`.
///
/// The grid has tokens along x and rows along y. Along x, a block's warps are a *team*, which splits the columns; along y
/// the teams take other tokens, and along z other rows. Each warp needs dynamic shared memory for its sums.
///
/// `scale` is called by whole warps, four lanes to a token. `finish` is called by eight lanes at once, for one tile's pairs.
#[inline(always)]
pub(crate) fn product<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
    weights: &[bf16],
    x: Late<&[ReadCell<bf16>]>,
    columns: u32,
    scale: impl Fn(Waited, usize) -> f32,
    finish: impl Fn(Waited, Pair),
) {
    overlap::let_next_begin();
    let (me, block) = (thread::thread_idx(), thread::block_dim());
    let (lane, split, splits) = (me.x as usize % 32, me.x / 32, block.x / 32);
    let first_tile = (thread::block_idx_y() * block.z + me.z) * ROWS as u32;
    let first_token = (thread::block_idx_x() * block.y + me.y) * (TOKENS * TILE_TOKENS) as u32;
    let tokens = x.len() as u32 / columns;
    // Lanes that are past the last token repeat it.
    let my_tokens = from_fn(|tile| (first_token + (tile * TILE_TOKENS + lane / 4) as u32).min(tokens - 1) as usize);
    let operands = Operands::<ROWS, TOKENS, STEPS>::new(weights, first_tile as usize, x, my_tokens, columns);

    // A lane has two stages in its registers. The weights of the first two need no earlier kernel.
    let (mut even, mut odd) = (Stage::zeroed(), Stage::zeroed());
    operands.load_weights(split, &mut even);
    operands.load_weights(split + splits, &mut odd);
    // This bounds check stands between those loads and the wait, which `ptxas` would otherwise move ahead of them.
    let team = me.z * block.y + me.y;
    let scales = &shared![f32; 8, TOKENS, TILE_TOKENS][team as usize];
    let waited = overlap::wait_for_earlier();

    if split == splits - 1 {
        for tile in 0..TOKENS {
            let scale = scale(waited, my_tokens[tile]);
            if lane % 4 == 0 {
                scales[tile][lane / 4].set(scale);
            }
        }
    }

    operands.load_x(waited, split, &mut even);
    operands.load_x(waited, split + splits, &mut odd);
    let (mut sums, mut stage) = ([[[0.0; 4]; TOKENS]; ROWS], split);
    while stage < operands.stages {
        even.multiply(&mut sums);
        operands.load(waited, stage + 2 * splits, &mut even);
        if stage + splits < operands.stages {
            odd.multiply(&mut sums);
        }
        operands.load(waited, stage + 3 * splits, &mut odd);
        stage += 2 * splits;
    }

    // The team adds up its warps' sums, and shares out the pairs.
    let of_warps = shared::dynamic::<[f32; 2]>().as_chunks::<8>().0.as_chunks::<ROWS>().0.as_chunks::<TILE_TOKENS>().0;
    let of_warps = &of_warps.as_chunks::<TOKENS>().0[(team * splits) as usize..][..splits as usize];
    for (tile, tokens, side) in (0..ROWS * TOKENS * 2).map(|i| (i / 2 / TOKENS, i / 2 % TOKENS, i % 2)) {
        let sums = &sums[tile][tokens];
        of_warps[split as usize][tokens][lane % 4 * 2 + side][tile][lane / 4].set([sums[side], sums[side + 2]]);
    }
    thread::sync_threads();
    let (mut i, live_tokens) = (me.x as usize, (tokens.saturating_sub(first_token) as usize).min(TOKENS * TILE_TOKENS));
    while i < live_tokens * ROWS * 8 {
        let (token, pair) = (i / (ROWS * 8), i % (ROWS * 8));
        let parts = of_warps.iter().map(|sums| sums.as_flattened()[token].as_flattened()[pair].get());
        let sum = parts.fold([0.0; 2], |sum, part| [sum[0] + part[0], sum[1] + part[1]]);
        let values = sum.map(|sum| sum * scales.as_flattened()[token].get());
        finish(waited, Pair { token: first_token as usize + token, index: first_tile as usize * 8 + pair, values });
        i += block.x as usize;
    }
}

/// A warp's rows and a lane's tokens, cut into stages of `STEPS` steps.
struct Operands<'a, const ROWS: usize, const TOKENS: usize, const STEPS: usize> {
    weights: [&'a [[WeightsStep; STEPS]]; ROWS],
    x: [Late<&'a [[TokenStep; STEPS]]>; TOKENS],
    stages: u32,
}

/// Each lane's `a`, for each of a step's two `mma`s.
type WeightsStep = [[Wide<bf16>; 32]; 2];
/// What the four lanes that have one token load.
type TokenStep = [ReadCell<Wide<bf16>>; 4];

/// A lane's share of one stage.
struct Stage<const ROWS: usize, const TOKENS: usize, const STEPS: usize> {
    weights: [[[Wide<bf16>; 2]; STEPS]; ROWS],
    x: [[Wide<bf16>; STEPS]; TOKENS],
}

impl<'a, const ROWS: usize, const TOKENS: usize, const STEPS: usize> Operands<'a, ROWS, TOKENS, STEPS> {
    #[inline(always)]
    fn new(
        weights: &'a [bf16],
        first_tile: usize,
        x: Late<&'a [ReadCell<bf16>]>,
        tokens: [usize; TOKENS],
        columns: u32,
    ) -> Self {
        let stages = columns as usize / (STEPS * STEP_COLUMNS);
        let weights = weights.as_wide().as_chunks().0.as_chunks().0.as_chunks().0;
        let x = x.as_wide().chunks().chunks();
        Self {
            weights: from_fn(|tile| &weights[(first_tile + tile) * stages..][..stages]),
            x: tokens.map(|token| x.slice(token * stages..(token + 1) * stages)),
            stages: stages as u32,
        }
    }

    /// Past the last stage, this and its two halves do nothing.
    #[inline(always)]
    fn load(&self, waited: Waited, stage: u32, to: &mut Stage<ROWS, TOKENS, STEPS>) {
        self.load_x(waited, stage, to);
        self.load_weights(stage, to);
    }

    #[inline(always)]
    fn load_weights(&self, stage: u32, to: &mut Stage<ROWS, TOKENS, STEPS>) {
        // For a few tokens the weights are read once, and should not push the activations out of the caches.
        let load = if TOKENS == 1 { mem::load_streaming } else { mem::load_read_only };
        if stage < self.stages {
            for (tile, step, half) in (0..ROWS * STEPS * 2).map(|i| (i / 2 / STEPS, i / 2 % STEPS, i % 2)) {
                let lanes = &self.weights[tile][stage as usize][step][half];
                to.weights[tile][step][half] = load(&lanes[lane_id() as usize % 32]);
            }
        }
    }

    #[inline(always)]
    fn load_x(&self, waited: Waited, stage: u32, to: &mut Stage<ROWS, TOKENS, STEPS>) {
        if stage < self.stages {
            for (tile, step) in (0..TOKENS * STEPS).map(|i| (i / STEPS, i % STEPS)) {
                to.x[tile][step] = self.x[tile].open(waited)[stage as usize][step][lane_id() as usize % 4].get();
            }
        }
    }
}

impl<const ROWS: usize, const TOKENS: usize, const STEPS: usize> Stage<ROWS, TOKENS, STEPS> {
    #[inline(always)]
    fn zeroed() -> Self {
        Self { weights: Zeroable::zeroed(), x: Zeroable::zeroed() }
    }

    #[inline(always)]
    fn multiply(&self, sums: &mut [[[f32; 4]; TOKENS]; ROWS]) {
        for (step, half) in (0..STEPS * 2).map(|i| (i / 2, i % 2)) {
            for (tile, tokens) in (0..ROWS * TOKENS).map(|i| (i / TOKENS, i % TOKENS)) {
                let (a, b) = (self.weights[tile][step][half].get(), halves(self.x[tokens][step])[half]);
                sums[tile][tokens] = mma(a, b, sums[tile][tokens]);
            }
        }
    }
}

/// The `b` of each of a step's two `mma`s.
#[inline(always)]
pub(crate) fn halves(step: Wide<bf16>) -> [[bf16; 4]; 2] {
    bytemuck::cast(step)
}

/// Combines the values of the four lanes that share a row of an `mma`.
#[inline(always)]
pub(crate) fn across_row(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let value = combine(value, Lanes::ALL.shuffle_xor(value, 1));
    combine(value, Lanes::ALL.shuffle_xor(value, 2))
}
