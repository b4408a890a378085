//! Putting a pool back as it was after a capture, so that `torch.compile` can record another branch from there.

#![forbid(unsafe_code)]

use tidegate::DeviceAddress;

use super::books::{Block, Books};
use super::history::Note;
use super::types::PoolId;
use crate::failure::{Failure, Result};

/// The blocks that were live in a pool.
#[derive(Debug)]
pub struct Checkpoint {
    pool: PoolId,
    blocks: Vec<Block>,
}

impl Checkpoint {
    pub fn starts(&self) -> impl Iterator<Item = DeviceAddress> {
        self.blocks.iter().map(|block| block.memory.start)
    }
}

impl Books {
    pub fn checkpoint(&mut self, pool: PoolId) -> Result<Checkpoint> {
        self.pool(pool)?;
        let mut blocks: Vec<_> =
            self.live.values().filter(|live| live.block.pool == pool).map(|live| live.block.clone()).collect();
        blocks.sort_unstable_by_key(|block| block.memory.start);
        Ok(Checkpoint { pool, blocks })
    }

    /// Makes the checkpoint's blocks the pool's only ones, and returns those that it had.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<Checkpoint> {
        let pool = self.pool(checkpoint.pool)?;
        if !checkpoint.blocks.iter().all(|block| pool.covers(block.memory)) {
            return Err(Failure::invalid(format!("{:?} has given memory back since the checkpoint", checkpoint.pool)));
        }
        let before = self.checkpoint(checkpoint.pool)?;
        for start in before.starts() {
            let live = self.live.remove(&start).expect("it is live");
            self.free(live);
        }
        // A replay uses this memory whatever other streams do, so there is nothing to wait for.
        let waiting = self.waiting.values().map(|waiting| &waiting.block).filter(|block| block.pool == checkpoint.pool);
        waiting
            .map(|block| block.memory.start)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|start| self.complete_at(start));
        for block in &checkpoint.blocks {
            self.pool(checkpoint.pool)?.free.remove(block.memory);
            self.enter(Block { note: Note::current(), ..block.clone() }, None);
        }
        Ok(before)
    }
}
