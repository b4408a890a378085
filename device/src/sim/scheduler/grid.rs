//! Which blocks are resident, and which of them runs next.
//!
//! Blocks become resident in rising order, as on a card, whenever there is room. The seed then picks among them.

use std::collections::VecDeque;
use std::ops::Range;

use super::progress::Progress;
use super::schedule::Schedule;
use crate::backend::config::{Launch, MAX_SHARED_BYTES};
use crate::backend::position::BlockNumber;

/// What a multiprocessor of a data-centre card holds.
const MOST_THREADS: usize = 2048;
const MOST_BLOCKS: usize = 32;
const MOST_SHARED_BYTES: usize = MAX_SHARED_BYTES + RESERVED_SHARED_BYTES;
/// What the driver takes of that for each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

/// When all blocks spin, the longest to do so mostly goes on alone, since the rest may wait for it. Once in this many
/// times, all do.
const WAKING_ALL: u8 = 16;

#[derive(Default)]
pub struct Grid {
    residents: Vec<Resident>,
    /// The index of the one that was picked last.
    running: usize,
    /// Those of which every thread that can run has spun, longest first. They go on when no other can.
    spinning: VecDeque<BlockNumber>,
    /// How many of those have gone on since time last passed.
    woken: usize,
    /// The blocks that have yet to become resident.
    pending: Range<u32>,
    per_multiprocessor: usize,
    /// How many can be resident, and how many may be for now. Each may need a stack for every thread, so another
    /// multiprocessor is used only when the blocks so far get nowhere, or the launch is cooperative.
    pub capacity: usize,
    in_use: usize,
}

struct Resident {
    number: BlockNumber,
    weight: u32,
    is_spinning: bool,
}

/// Why a block has stopped running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    Yielded,
    Spins,
    Ended,
}

/// How many blocks a multiprocessor holds at once, if each has so many threads and so much shared memory.
pub fn blocks_per_multiprocessor(threads: usize, shared_bytes: usize) -> usize {
    // Threads are resident by whole warps.
    let by_threads = MOST_THREADS / threads.next_multiple_of(32);
    by_threads.min(MOST_SHARED_BYTES / (shared_bytes + RESERVED_SHARED_BYTES)).min(MOST_BLOCKS)
}

impl Grid {
    pub fn new(launch: &Launch<'_>) -> Self {
        let shape = launch.shape();
        let per_multiprocessor = blocks_per_multiprocessor(shape.block_threads(), launch.dynamic_shared_bytes);
        let capacity = (per_multiprocessor * launch.multiprocessors as usize).min(shape.blocks() as usize).max(1);
        let in_use = if launch.is_cooperative { capacity } else { per_multiprocessor.min(capacity) };
        Self { pending: 0..shape.blocks(), per_multiprocessor, capacity, in_use, ..Self::default() }
    }

    pub fn resident_and_pending(&self) -> (usize, usize) {
        (self.residents.len(), self.pending.len())
    }

    /// The block that runs next, or `None` when all have ended. `last` has just yielded.
    #[inline]
    pub fn pick(
        &mut self,
        last: Option<BlockNumber>,
        schedule: &mut Schedule,
        progress: &mut Progress,
    ) -> Option<BlockNumber> {
        for number in self.pending.by_ref().take(self.in_use - self.residents.len()).map(BlockNumber) {
            self.residents.push(Resident { number, weight: schedule.block_weight(), is_spinning: false });
        }
        if !self.residents.is_empty() && self.spinning.len() == self.residents.len() {
            self.wake_spinning(schedule, progress);
        }
        let skipped = last.filter(|_| schedule.is_lockstep() && self.residents.len() - self.spinning.len() > 1);
        let weight = |it: &Resident| if it.is_spinning || Some(it.number) == skipped { 0 } else { it.weight };
        self.running = schedule.pick(self.residents.iter().map(weight))?;
        Some(self.residents[self.running].number)
    }

    /// Notes why the block that was picked has stopped.
    #[inline]
    pub fn note(&mut self, pause: Pause) {
        match pause {
            Pause::Yielded => {}
            Pause::Spins => {
                self.residents[self.running].is_spinning = true;
                self.spinning.push_back(self.residents[self.running].number);
            }
            Pause::Ended => _ = self.residents.swap_remove(self.running),
        }
    }

    fn wake_spinning(&mut self, schedule: &mut Schedule, progress: &mut Progress) {
        let count = if schedule.one_in(WAKING_ALL) { self.spinning.len() } else { 1 };
        for number in self.spinning.drain(..count) {
            self.residents.iter_mut().filter(|it| it.number == number).for_each(|it| it.is_spinning = false);
        }
        self.woken += count;
        if self.woken >= self.residents.len() {
            self.woken = 0;
            if progress.pass_time() {
                self.in_use = (self.in_use + self.per_multiprocessor).min(self.capacity);
            }
        }
    }
}
