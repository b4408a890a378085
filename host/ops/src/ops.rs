//! The kernels, loaded on a device.

use std::fmt;

use tidegate::{Device, Error, Kernels, Module, Result};

use crate::arrays::ArrayKernels;
use crate::attention::AttentionKernels;
use crate::matmul::BuiltinProducts;
use crate::repack::Repacker;

/// The operations' kernels, loaded on one device. The [crate](crate) has an example.
pub struct Ops {
    module: Module,
    pub(crate) multiprocessors: usize,
    pub(crate) products: BuiltinProducts,
    pub(crate) attention: AttentionKernels,
    pub(crate) repacker: Repacker,
    pub(crate) arrays: ArrayKernels,
}

impl Ops {
    /// Loads them all. That can wait for the device's running work, so do it up front.
    pub fn load(device: &Device) -> Result<Self> {
        Self::load_up_to(device, u32::MAX, 0)
    }

    /// Loads them as on a card of this compute capability at most; see [`Kernels::up_to`].
    pub fn load_up_to(device: &Device, major: u32, minor: u32) -> Result<Self> {
        if let Some((major, minor)) =
            Some(device.info().compute_capability.unwrap_or((9, 0)).min((major, minor))).filter(|&card| card < (8, 0))
        {
            return Err(Error::unavailable(
                "tidegate-ops",
                format!("it needs compute capability 8.0, and the device has {major}.{minor}"),
            ));
        }
        let kernels = if device.id().is_simulated() { Kernels::SIMULATED_ONLY } else { tidegate::include_kernels!() };
        let module = device.load_kernels(kernels.up_to(major, minor))?;
        Ok(Self {
            multiprocessors: device.info().multiprocessors as usize,
            products: BuiltinProducts::load(&module)?,
            attention: AttentionKernels::load(&module)?,
            repacker: Repacker::load(&module)?,
            arrays: ArrayKernels::load(&module)?,
            module,
        })
    }

    /// Whether they use Hopper's copy engine and `wgmma`.
    pub fn has_wgmma(&self) -> bool {
        self.module.has_wgmma()
    }
}

impl fmt::Debug for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ops").field("module", &self.module).finish_non_exhaustive()
    }
}
