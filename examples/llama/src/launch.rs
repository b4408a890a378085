//! The kernels on a device, and the shapes that they are launched in.

use kernels::attention::{self, Layout, Part};
use kernels::matrix::{STEP_COLUMNS, TILE_ROWS, TILE_TOKENS, max_threads};
use kernels::{layer, sampling};
use tidegate::{Buffer, Device, KernelOf, LaunchConfig, Module, Result, Stream};

use crate::config::Config;
use crate::weights::Matrix;

/// Up to this many tokens, the narrow products are the quicker.
const MAX_NARROW_TOKENS: usize = 32;

/// What a block can have on any card.
const SHARED_BYTES: usize = 48 << 10;

/// Every kernel of the model.
#[derive(Debug)]
pub struct Kernels {
    pub(crate) embed: KernelOf<layer::embed>,
    /// The instance for the model's head size.
    pub attend: KernelOf<attention::attend>,
    /// The instance for whether the model has a repetition penalty.
    pub(crate) sample: KernelOf<sampling::sample>,
    narrow: Products,
    wide: Products,
}

#[derive(Debug)]
pub(crate) struct Products {
    pub project_heads: KernelOf<layer::project_heads>,
    pub project_back: KernelOf<layer::project_back>,
    pub gate: KernelOf<layer::gate>,
    pub unembed: KernelOf<layer::unembed>,
    /// The rows and the tokens that a warp takes.
    warp_share: [usize; 2],
    stage_columns: usize,
    /// The most that a block can have, which is also all that a multiprocessor has registers for.
    block_warps: usize,
    multiprocessors: usize,
}

impl Kernels {
    /// Loads them for a model of this shape.
    pub fn load(device: &Device, config: &Config) -> Result<Self> {
        let module = device.load_kernels(tidegate::include_kernels!())?;
        Ok(Self {
            embed: module.get(layer::embed)?.overlapping(),
            attend: match config.head_size {
                64 => module.get(attention::attend::<2>)?,
                _ => module.get(attention::attend::<4>)?,
            }
            .overlapping(),
            sample: match config.generation.has_penalty() {
                false => module.get(sampling::sample::<false>)?,
                true => module.get(sampling::sample::<true>)?,
            }
            .overlapping(),
            narrow: Products::load::<1, 1, 4>(device, &module)?,
            wide: Products::load::<4, 4, 1>(device, &module)?,
        })
    }

    pub(crate) fn products_for(&self, tokens: usize) -> &Products {
        if tokens <= MAX_NARROW_TOKENS { &self.narrow } else { &self.wide }
    }
}

impl Products {
    fn load<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
        device: &Device,
        module: &Module,
    ) -> Result<Self> {
        Ok(Self {
            project_heads: module.get(layer::project_heads::<ROWS, TOKENS, STEPS>)?.overlapping(),
            project_back: module.get(layer::project_back::<ROWS, TOKENS, STEPS>)?.overlapping(),
            gate: module.get(layer::gate::<ROWS, TOKENS, STEPS>)?.overlapping(),
            unembed: module.get(layer::unembed::<ROWS, TOKENS, STEPS>)?.overlapping(),
            warp_share: [ROWS * TILE_ROWS, TOKENS * TILE_TOKENS],
            stage_columns: STEPS * STEP_COLUMNS,
            block_warps: max_threads(TOKENS) / 32,
            multiprocessors: multiprocessors(device),
        })
    }

    /// Splits the columns among as many warps as keep the whole launch on the card at once.
    pub fn shape(&self, weights: &Matrix, tokens: usize) -> LaunchConfig {
        let [warp_rows, warp_tokens] = self.warp_share;
        let teams = [tokens.div_ceil(warp_tokens), weights.rows / warp_rows];
        let warp_bytes = warp_rows * warp_tokens * size_of::<f32>();
        let most = (self.multiprocessors * self.block_warps / (teams[0] * teams[1]))
            .min(self.block_warps)
            .min(SHARED_BYTES / warp_bytes)
            .min(weights.columns.div_ceil(2 * self.stage_columns));
        let splits = 1 << most.max(1).ilog2();

        // Small teams share a block, and so share what they load.
        let token_teams = if splits <= 2 { teams[0].min(2) } else { 1 };
        let row_teams = if splits == 1 { 2 } else { 1 };
        let grid = [teams[0].div_ceil(token_teams), teams[1] / row_teams].map(|it| it as u32);
        LaunchConfig::new(grid, [32 * splits, token_teams, row_teams].map(|it| it as u32))
            .with_shared_memory(splits * token_teams * row_teams * warp_bytes)
    }
}

/// The simulated device is given a large card's shapes, so that those are what it checks.
fn multiprocessors(device: &Device) -> usize {
    if device.id().is_simulated() { 132 } else { device.info().multiprocessors as usize }
}

/// The shape of a pass's attention, and the memory in which its blocks combine their parts.
#[derive(Debug)]
pub struct Attention {
    /// That of each launch.
    pub shape: LaunchConfig,
    /// What each block has found.
    pub parts: Buffer<Part>,
    /// How many of each tile's blocks have ended.
    pub arrivals: Buffer<u32>,
}

impl Attention {
    /// Splits long sequences among as many blocks as keep the whole launch on the card at once.
    pub fn new(stream: &Stream, layout: Layout, sequences: usize) -> Result<Self> {
        let pages = layout.table_len as usize;
        let [along_y, along_z] = [layout.kv_heads * layout.tiles(), sequences as u32];
        let (tiles, tile_bytes) = (along_y as usize * along_z as usize, layout.most_parts() * size_of::<Part>());
        let warps = pages.min(4).min(SHARED_BYTES / tile_bytes);
        // Larger heads take more registers.
        let resident_warps = multiprocessors(stream.device()) * if layout.head_size == 64 { 12 } else { 8 };
        let splits = (resident_warps / (warps * tiles)).clamp(1, pages.div_ceil(warps));

        let split_tiles = if splits == 1 { 0 } else { tiles };
        Ok(Self {
            shape: LaunchConfig::new([splits as u32, along_y, along_z], 32 * warps as u32)
                .with_shared_memory(warps * tile_bytes),
            parts: stream.alloc(split_tiles * splits * layout.most_parts())?,
            arrivals: stream.alloc_zeroed(split_tiles)?,
        })
    }
}
