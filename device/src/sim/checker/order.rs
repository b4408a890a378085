//! Happens-before among the threads of a launch.
//!
//! A barrier orders a whole block, so it is just a time. All else is a [`Clock`], which a release fence takes a copy
//! of, an atomic write leaves with its word, an atomic read picks up, and an acquire fence makes the reader's own.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use super::clock::{Clock, Key, Time};
use super::history::{Kind, Stamp};
use crate::backend::position::{BlockNumber, Thread};
use crate::operations::Scope;

#[derive(Default)]
pub struct Order {
    pub block: BlockNumber,
    pub now: Time,
    /// Whatever the block did before this time, it did before its last barrier.
    pub barrier: Time,
    /// Whether any thread has left a clock for other blocks.
    pub has_released: bool,
    threads: Vec<Knowledge>,
    /// Whether any of them knows or holds anything.
    is_involved: bool,
    words: HashMap<usize, (BlockNumber, Scoped)>,
}

#[derive(Clone, Default)]
struct Knowledge {
    known: Clock,
    /// What its atomic writes pass on.
    released: Scoped,
    /// What its atomic reads have picked up.
    picked_up: Scoped,
}

/// A clock for the threads of one block, and the part of it that is for any thread.
#[derive(Clone, Default)]
struct Scoped {
    block: Clock,
    device: Clock,
}

impl Scoped {
    fn join(&mut self, other: &Self, scope: Scope, block: BlockNumber) {
        self.block.join(&other.block, block);
        if scope > Scope::Block {
            self.device.join(&other.device, block);
        }
    }
}

impl Order {
    pub fn new(threads: usize) -> Self {
        Self { threads: vec![Knowledge::default(); threads], ..Self::default() }
    }

    pub fn begin_block(&mut self, block: BlockNumber) {
        (self.block, self.barrier) = (block, Time(0));
        if std::mem::take(&mut self.is_involved) {
            self.threads.fill(Knowledge::default());
        }
    }

    /// Whether `earlier` comes before what `thread` does next.
    #[inline]
    pub fn precedes(&self, earlier: &Stamp, thread: Thread) -> bool {
        earlier.block == self.block && (earlier.thread == thread || earlier.time < self.barrier)
            || self.threads[thread.index()].known.covers(earlier.block, earlier.thread, earlier.time)
    }

    /// What any thread has released or learnt, all now have. A GPU's fence has taken effect by the time of a barrier,
    /// so one thread can go on to publish what another has fenced.
    pub fn barrier(&mut self) {
        self.barrier = self.tick();
        if self.is_involved {
            let all = self.pooled(self.threads.iter());
            self.threads.fill(all);
        }
    }

    /// The same, for some lanes of a warp.
    pub fn sync(&mut self, lanes: impl Iterator<Item = Thread> + Clone) {
        let now = self.tick();
        let mut all = self.pooled(lanes.clone().map(|lane| &self.threads[lane.index()]));
        lanes.clone().for_each(|lane| all.known.join(&Clock::One(Key::of(self.block, Some(lane)), now), self.block));
        lanes.for_each(|lane| self.threads[lane.index()] = all.clone());
        self.is_involved = true;
    }

    fn pooled<'a>(&self, threads: impl Iterator<Item = &'a Knowledge>) -> Knowledge {
        let mut all = Knowledge::default();
        for thread in threads {
            all.known.join(&thread.known, self.block);
            all.released.join(&thread.released, Scope::Device, self.block);
            all.picked_up.join(&thread.picked_up, Scope::Device, self.block);
        }
        all
    }

    pub fn fence(&mut self, thread: Thread, order: Ordering, scope: Scope) {
        let (now, block) = (self.tick(), self.block);
        let Knowledge { known, released, picked_up } = &mut self.threads[thread.index()];
        if order != Release {
            known.join(&picked_up.block, block);
            if scope > Scope::Block {
                known.join(&picked_up.device, block);
            }
        }
        if order != Acquire {
            released.block = known.clone();
            released.block.join(&Clock::One(Key::of(block, Some(thread)), now), block);
            released.block.join(&Clock::One(Key::of(block, None), self.barrier), block);
            if scope > Scope::Block {
                released.device = released.block.clone();
            }
        }
        self.is_involved = true;
    }

    /// Passes clocks through the word at `address`.
    #[inline]
    pub fn atomic(&mut self, thread: Thread, address: usize, kind: Kind, scope: Scope) {
        let (block, mine) = (self.block, &mut self.threads[thread.index()]);
        if self.words.is_empty() && mine.released.block.is_empty() {
            return;
        }
        let (writer, word) = self.words.entry(address).or_default();
        if std::mem::replace(writer, block) != block {
            word.block = Clock::Empty;
        }
        match kind {
            // Unlike an update, a store does not carry on what earlier writes left.
            Kind::Store(_) => *word = Scoped::default(),
            _ => mine.picked_up.join(word, scope, block),
        }
        if !matches!(kind, Kind::Load(_)) {
            word.join(&mine.released, scope, block);
            self.has_released |= !word.device.is_empty();
        }
        if word.block.is_empty() && word.device.is_empty() {
            self.words.remove(&address);
        }
        self.is_involved = true;
    }

    fn tick(&mut self) -> Time {
        self.now.0 += 1;
        self.now
    }
}
