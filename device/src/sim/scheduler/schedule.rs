//! Every choice that a launch's seed makes.
//!
//! Some bugs need threads in lockstep and others a long lag, so the seed first picks a bias.

use fastrand::Rng;

const BLOCK_WEIGHTS: [u32; 4] = [1, 4, 16, 64];

pub struct Schedule {
    random: Rng,
    bias: SchedulerBias,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SchedulerBias {
    /// At every atomic and fence, a thread lets all the others go first.
    Lockstep,
    /// At one in this many, it lets some go first. Blocks differ in weight, so some lag far behind later ones.
    Uneven(u8),
}
use SchedulerBias::{Lockstep, Uneven};

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self { bias: [Lockstep, Uneven(2), Uneven(8)][random.usize(..3)], random }
    }

    pub fn is_lockstep(&self) -> bool {
        self.bias == Lockstep
    }

    /// Whether a thread yields at this atomic or fence.
    #[inline]
    pub fn should_yield(&mut self) -> bool {
        match self.bias {
            Lockstep => true,
            Uneven(odds) => self.one_in(odds),
        }
    }

    /// How many of the `ready` threads of its block then come after it.
    #[inline]
    pub fn place(&mut self, ready: usize) -> usize {
        if self.is_lockstep() { 0 } else { self.random.usize(..=ready) }
    }

    /// How likely a new block is to be picked, against the others.
    pub fn block_weight(&mut self) -> u32 {
        if self.is_lockstep() { 1 } else { BLOCK_WEIGHTS[self.random.usize(..BLOCK_WEIGHTS.len())] }
    }

    /// The index of one of `weights`, unless all are zero.
    #[inline]
    pub fn pick(&mut self, mut weights: impl Iterator<Item = u32> + Clone) -> Option<usize> {
        let mut left = self.random.u32(..weights.clone().sum::<u32>().max(1));
        weights.position(|weight| left.checked_sub(weight).map(|rest| left = rest).is_none())
    }

    pub fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.random.shuffle(items);
    }
}
