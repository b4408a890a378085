//! The warp operations, and what each computes.
//!
//! `CONTRIBUTING.md` has the steps for adding one.

use crate::backend::position::Thread;
use crate::float::Half;
use crate::operations::Shuffle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Sync,
    Ballot,
    Match,
    Shuffle(Shuffle),
    Mma,
    LoadMatrices,
}

/// Lanes take part in one operation if their calls are equal, even at different lines. Only an `mma` forbids that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub operation: Operation,
    pub mask: u32,
}

/// One lane's operands and result.
#[derive(Clone, Copy, Default)]
pub struct Lane {
    pub value: u64,
    /// A lane whose value it reads. That must exist, if the mask names it.
    pub source: u32,
    pub result: u32,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sync => "a warp's sync",
            Self::Ballot => "a vote",
            Self::Match => "a match",
            Self::Shuffle(_) => "a shuffle",
            Self::Mma => "an `mma`",
            Self::LoadMatrices => "an `ldmatrix`",
        }
    }

    /// Gives each lane of `mask` its result. `absent` gives the bytes that a lane reads from one outside the mask.
    pub fn compute(self, mask: u32, warp: &mut [Lane], absent: impl Fn(u32, u32) -> u8) {
        let members = Thread(0).lanes(mask).map(Thread::index);
        let having = |warp: &[Lane], value| {
            members.clone().fold(0, |found, lane| found | u32::from(warp[lane].value == value) << lane)
        };
        let ballot = if self == Self::Ballot { having(warp, 1) } else { 0 };
        for lane in members.clone() {
            let Lane { value, source, .. } = warp[lane];
            warp[lane].result = match self {
                Self::Sync | Self::Mma | Self::LoadMatrices => 0,
                Self::Ballot => ballot,
                Self::Match => having(warp, value),
                Self::Shuffle(_) if mask >> source & 1 == 1 => warp[source as usize].value as u32,
                Self::Shuffle(_) => u32::from_ne_bytes([absent(lane as u32, source); 4]),
            };
        }
    }
}

/// One warp's `mma`. Each lane stores its elements, and the last to arrive multiplies. A lane may store its next elements while
/// another has yet to load its sums.
#[derive(Clone, Default)]
pub struct Matrices {
    a: [[f32; 16]; 16],
    b: [[f32; 8]; 16],
    product: [[f32; 8]; 16],
    /// The same for `ldmatrix`: each lane's row, and all of them once the last has arrived.
    pub rows: [[u16; 8]; 32],
    pub gathered: [[u16; 8]; 32],
}

impl Matrices {
    #[inline(always)]
    pub fn store<T: Half>(&mut self, lane: u32, a: [T; 8], b: [T; 4]) {
        let (g, t) = place(lane);
        for (i, element) in a.into_iter().enumerate() {
            self.a[g + i / 2 % 2 * 8][t + i / 4 * 8 + i % 2] = element.widen();
        }
        for (i, element) in b.into_iter().enumerate() {
            self.b[t + i / 2 * 8 + i % 2][g] = element.widen();
        }
    }

    pub fn multiply(&mut self) {
        for (row, product) in self.a.iter().zip(&mut self.product) {
            let terms = row.iter().zip(&self.b);
            *product = terms.fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|column| sums[column] + a * b[column]));
        }
    }

    #[inline(always)]
    pub fn load(&self, lane: u32, c: [f32; 4]) -> [f32; 4] {
        let (g, t) = place(lane);
        std::array::from_fn(|i| c[i] + self.product[g + i / 2 * 8][t + i % 2])
    }
}

/// The `g` and `t` of [`mma`](crate::mma).
#[inline(always)]
fn place(lane: u32) -> (usize, usize) {
    (lane as usize / 4 % 8, lane as usize % 4 * 2)
}
