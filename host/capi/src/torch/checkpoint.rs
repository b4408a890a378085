//! Putting a pool back as it was after a capture, so that `torch.compile` can record another branch from there.

#![forbid(unsafe_code)]

use tidegate::{Device, DeviceAddress};

use super::pool::Kind;
use super::state::{BlockInfo, State};
use super::types::PoolId;
use crate::blocks::Memory;
use crate::failure::{Failure, Result};
use crate::tensor::Context;

/// The blocks that were live in a pool.
#[derive(Debug)]
pub struct Checkpoint {
    pool: PoolId,
    blocks: Vec<BlockInfo>,
}

impl Checkpoint {
    pub fn starts(&self) -> impl Iterator<Item = DeviceAddress> {
        self.blocks.iter().map(|block| block.memory.start)
    }
}

impl State {
    pub fn checkpoint(&mut self, pool: PoolId, device: &Device) -> Result<Checkpoint> {
        self.pool(pool)?;
        let mut blocks = self.live(device);
        blocks.retain(|block| block.pool == pool);
        blocks.sort_unstable_by_key(|block| block.memory.start);
        Ok(Checkpoint { pool, blocks })
    }

    /// Makes the checkpoint's blocks the pool's only ones, and returns those that it had.
    pub fn restore(&mut self, checkpoint: &Checkpoint, device: &'static Device) -> Result<Checkpoint> {
        let pool = self.pool(checkpoint.pool)?;
        if !checkpoint.blocks.iter().all(|block| pool.covers(block.memory)) {
            return Err(Failure::invalid(format!("{:?} has given memory back since the checkpoint", checkpoint.pool)));
        }
        let before = self.checkpoint(checkpoint.pool, device)?;
        for start in before.starts() {
            self.free(start, device);
        }
        // A replay uses this memory whatever other streams do, so there is nothing to wait for.
        let pending = self.pending.values().filter(|free| free.block.pool == checkpoint.pool);
        for start in Vec::from_iter(pending.map(|free| free.block.memory.start)) {
            self.complete_at(start);
        }
        for block in &checkpoint.blocks {
            self.pool(checkpoint.pool)?.free.remove(block.memory);
            // The pool may have given this memory back and taken it again for other sizes, and a free goes by the label.
            let kind = Kind { stream: block.kind.stream, ..self.pool_label(block.memory).kind };
            self.insert(
                BlockInfo { kind, context: Context::current(), ..block.clone() },
                Memory::pooled(block.memory),
                device,
            );
        }
        Ok(before)
    }
}
