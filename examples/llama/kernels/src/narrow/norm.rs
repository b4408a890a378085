//! RMS norm, which has no kernel of its own.
//!
//! Whoever changes the residual also multiplies it by the next norm's gain, and notes the sum of each tile's squares. The
//! product that reads it then divides its results by the root of their mean.

use tidegate_device::overlap::Waited;
use tidegate_device::prelude::*;

use super::matrix::{Pair, TILE_ROWS};
use crate::PADDING;
use crate::attention::across_row;
use crate::maths::Norm;

impl Norm {
    #[inline(always)]
    pub(crate) fn columns(self) -> usize {
        self.width.next_multiple_of(PADDING as u32) as usize
    }

    /// One over the root of the mean of a token's squares. Four lanes work on each token.
    #[inline(always)]
    pub(crate) fn scale(self, squares: &[ReadCell<f32>], token: usize) -> f32 {
        let len = self.columns() / TILE_ROWS;
        let squares = squares[token * len..][..len].as_wide();
        let (mut sum, mut i) = (0.0, lane_id() as usize % 4);
        while i < squares.len() {
            sum += squares[i].get().iter().sum::<f32>();
            i += 4;
        }
        self.factor(across_row(sum, |a, b| a + b))
    }
}

/// The residual of each token, in the forms that are kept of it.
pub(crate) struct Residual<'a> {
    values: &'a [Cell<f32>],
    gain: &'a [bf16],
    gained: &'a [Cell<bf16>],
    squares: &'a [Cell<f32>],
}

impl<'a> Residual<'a> {
    #[inline(always)]
    pub fn open(
        waited: Waited,
        values: Late<&'a [Cell<f32>]>,
        gain: &'a [bf16],
        gained: Late<&'a [Cell<bf16>]>,
        squares: Late<&'a [Cell<f32>]>,
    ) -> Self {
        Self { values: values.open(waited), gain, gained: gained.open(waited), squares: squares.open(waited) }
    }

    #[inline(always)]
    pub fn add(&self, pair: Pair) {
        let old = &self.values.as_chunks::<2>().0[self.place(pair)];
        self.set(Pair { values: [0, 1].map(|side| old[side].get() + pair.values[side]), ..pair });
    }

    /// Eight lanes call this at once, for one tile's pairs.
    #[inline(always)]
    pub fn set(&self, pair: Pair) {
        // The bounds are checked before the first store, or loading the gain would wait for the load in `add`.
        let place = self.place(pair);
        let (values, gained) = (&self.values.as_chunks::<2>().0[place], &self.gained.as_chunks::<2>().0[place]);
        let gain = self.gain.as_chunks::<2>().0[pair.index];
        for side in 0..2 {
            values[side].set(pair.values[side]);
            gained[side].set(bf16::narrow(pair.values[side] * gain[side].widen()));
        }
        let tile = Lanes::from_mask(0xff << (lane_id() / 8 * 8));
        let mut square = pair.values[0] * pair.values[0] + pair.values[1] * pair.values[1];
        for bit in 0..3 {
            square += tile.shuffle_xor(square, 1 << bit);
        }
        if place.is_multiple_of(8) {
            self.squares[place / 8].set(square);
        }
    }

    #[inline(always)]
    fn place(&self, pair: Pair) -> usize {
        pair.token * self.gain.len() / 2 + pair.index
    }
}
