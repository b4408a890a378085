//! The kernels on a device.

use kernels::attention::attend;
use kernels::sampling::{sample, sample_among, score};
use tidegate::{Device, KernelOf, Result};
use tidegate_ops::Ops;

use crate::config::Config;
use crate::products::{NarrowKernels, TiledKernels};

/// Every kernel of the model.
#[derive(Debug)]
pub struct Kernels {
    /// The instance for the model's head size.
    pub(crate) attend: KernelOf<attend>,
    /// The instance for whether the model has a repetition penalty.
    pub(crate) sample: KernelOf<sample>,
    pub(crate) score: KernelOf<score>,
    pub(crate) sample_among: KernelOf<sample_among>,
    /// For up to 4 tokens, and for more.
    pub(crate) narrow: [NarrowKernels; 2],
    /// These need compute capability 8.0. An older card uses the narrow ones for everything.
    pub(crate) tiled: Option<TiledKernels>,
}

impl Kernels {
    /// Loads them for a model of this shape.
    pub fn load(device: &Device, config: &Config) -> Result<Self> {
        Self::load_up_to(device, config, u32::MAX, 0)
    }

    /// Loads them as on a card of this compute capability at most.
    pub fn load_up_to(device: &Device, config: &Config, major: u32, minor: u32) -> Result<Self> {
        let module = device.load_kernels(tidegate::include_kernels!().up_to(major, minor))?;
        let has_tiles = module.compute_capability() >= Some((8, 0));
        Ok(Self {
            attend: match config.head_size {
                64 => module.get(attend::<2>)?,
                _ => module.get(attend::<4>)?,
            }
            .overlapping(),
            sample: match config.generation.has_penalty() {
                false => module.get(sample::<false>)?,
                true => module.get(sample::<true>)?,
            }
            .overlapping(),
            score: module.get(score)?,
            sample_among: module.get(sample_among)?,
            narrow: [NarrowKernels::load::<1, 2>(&module)?, NarrowKernels::load::<2, 1>(&module)?],
            tiled: has_tiles
                .then(|| TiledKernels::load(Ops::load_up_to(device, major, minor)?, &module))
                .transpose()?,
        })
    }
}

/// The simulated device is given a large card's shapes, so that those are what it checks.
pub(crate) fn multiprocessors(device: &Device) -> usize {
    if device.id().is_simulated() { 132 } else { device.info().multiprocessors as usize }
}
