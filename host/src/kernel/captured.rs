//! A launch as a graph keeps it. Its addresses change when temporaries are placed, and its lengths when buffers are resized.

use std::sync::Arc;

use super::launch::Kernel;
use super::parameter::Pointers;
use super::signature::Signature;
use super::signature::sealed::Passes;
use crate::allocator::Growable;
use crate::driver::{Hold, Launch, LaunchConfig, SimOperand};
use crate::error::Result;
use crate::graph::{NodeLaunch, PassLaunch, Relocate};
use crate::id::DeviceAddress;

pub struct CapturedLaunch<S: Signature> {
    kernel: Kernel<S>,
    config: LaunchConfig,
    hold: Hold,
    raw: S::Raw,
    operands: Vec<SimOperand>,
    /// Those of `operands` that follow a buffer's length. Each operand has the length that the driver was last given.
    following: Vec<(usize, Arc<Growable>)>,
}

impl<S: Signature> CapturedLaunch<S> {
    #[cold]
    pub fn new(kernel: &Kernel<S>, (config, hold, raw): (LaunchConfig, Hold, S::Raw), from: &impl Passes<S>) -> Self {
        let mut growables = Vec::new();
        from.each(|operand| growables.push(operand.region.followed().filter(|_| kernel.takes_any_length)));
        let following = growables.into_iter().enumerate().filter_map(|(index, it)| Some((index, it?))).collect();
        Self { kernel: kernel.clone(), config, hold, raw, operands: from.describe(), following }
    }

    fn pass_with(&self, mut raw: S::Raw, operands: &[SimOperand], to: PassLaunch<'_>) -> Result<()> {
        let (Self { kernel, config, hold, .. }, mut parameters) = (self, Pointers::new());
        kernel.validate(&mut raw)?;
        kernel.encode_maps(&mut raw)?;
        S::point_at(&raw, &mut parameters);
        let simulated = |locate| kernel.simulate((*config, *hold, raw), operands.to_vec(), locate);
        to(&Launch {
            function: &kernel.function,
            config: *config,
            overlaps: false,
            parameters: &parameters,
            simulated: &simulated,
        })
    }
}

impl<S: Signature> NodeLaunch for CapturedLaunch<S> {
    fn relocate(&mut self, relocate: Relocate<'_>) {
        self.raw = S::map_addresses(self.raw, &|address| relocate(DeviceAddress::new(address)).get());
        for SimOperand { extent, cache, .. } in &mut self.operands {
            (extent.start, *cache) = (relocate(extent.start), cache.map(relocate));
        }
    }

    fn pass(&self, to: PassLaunch<'_>) -> Result<()> {
        self.pass_with(self.raw, &self.operands, to)
    }

    fn follows_lengths(&self) -> bool {
        !self.following.is_empty()
    }

    fn pass_if_resized(&mut self, to: PassLaunch<'_>) -> Result<()> {
        if self.following.iter().all(|(index, memory)| self.operands[*index].extent.bytes == memory.bytes()) {
            return Ok(());
        }
        let (mut raw, mut operands) = (self.raw, self.operands.clone());
        for (index, memory) in &self.following {
            let SimOperand { extent, position, .. } = &mut operands[*index];
            extent.bytes = memory.bytes();
            S::set_bytes(&mut raw, *position, extent.bytes);
        }
        self.pass_with(raw, &operands, to).map(|()| (self.raw, self.operands) = (raw, operands))
    }
}
