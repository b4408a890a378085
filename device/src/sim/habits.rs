//! How one launch interleaves its threads. Some bugs need threads in lockstep and others a long lag, so the seed picks among habits too.

use fastrand::Rng;

const SPEEDS: [u32; 4] = [1, 4, 16, 64];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Habit {
    /// At every atomic and fence, a thread lets all the others go first.
    Lockstep,
    /// At one in this many, it lets some go first. Blocks differ in speed, so some lag far behind later ones.
    Ragged(u8),
}

impl Habit {
    pub fn pick(random: &mut Rng) -> Self {
        [Self::Lockstep, Self::Ragged(2), Self::Ragged(8)][random.usize(..3)]
    }

    #[inline]
    pub fn gives_way(self, random: &mut Rng) -> bool {
        match self {
            Self::Lockstep => true,
            Self::Ragged(odds) => random.u8(..odds) == 0,
        }
    }

    /// How many of the `ready` threads of its block then come after it.
    pub fn place(self, ready: usize, random: &mut Rng) -> usize {
        if self == Self::Lockstep { 0 } else { random.usize(..=ready) }
    }

    /// A new block's share of the turns.
    pub fn speed(self, random: &mut Rng) -> u32 {
        if self == Self::Lockstep { 1 } else { SPEEDS[random.usize(..SPEEDS.len())] }
    }
}
