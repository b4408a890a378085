//! A softmax that takes its scores a tile at a time.

use core::f32::consts::LN_2;

use tidegate_device::fast;
use tidegate_device::tile::{PartPerRow, PerRow, Tile};

/// A score may pass its row's peak by so many powers of two before the sums are rescaled, which most steps then skip. The idea is
/// FlashAttention-4's.
const SLACK: f32 = 8.0;

/// That of 64 rows, in powers of two.
pub struct Softmax {
    /// The scaled score whose weight is 1.
    peaks: PerRow<f32, 64>,
    /// Of the weights.
    totals: PartPerRow<f32, 64>,
}

impl Softmax {
    /// Its peaks are finite, so a row that is wholly masked gives no NaN.
    #[inline(always)]
    pub fn new() -> Self {
        Self { peaks: PerRow::splat(f32::MIN), totals: PartPerRow::splat(0.0) }
    }

    /// Turns scores into weights. What earlier weights have added up to must be multiplied by the factors, if there are any.
    #[inline(always)]
    pub fn absorb<const KEYS: u32>(
        &mut self,
        scores: Tile<f32, 64, KEYS>,
        scale: f32,
    ) -> (Tile<f32, 64, KEYS>, Option<PerRow<f32, 64>>) {
        let (highest, mut factors) = (scores.reduce_parts(f32::max), None);
        if highest.zip(self.peaks, |highest, peak| highest * scale > peak + SLACK).any_in_warp() {
            let peaks = highest.finish(f32::max).zip(self.peaks, |highest, peak| peak.max(highest * scale));
            let fades = self.peaks.zip(peaks, |old, new| fast::exp2(old - new));
            *self = Self { peaks, totals: self.totals.zip(fades, |total, fade| total * fade) };
            factors = Some(fades);
        }
        let weights = scores.zip_rows(self.peaks, |score, peak| fast::exp2(score * scale - peak));
        self.totals = self.totals.join(weights.reduce_parts(|a, b| a + b), |a, b| a + b);
        (weights, factors)
    }

    /// The results, given the weighted sums, and the natural logarithm of each row's sum. A row with no keys gives zeros, and minus infinity.
    #[inline(always)]
    pub fn finish<const HEAD: u32>(self, sums: Tile<f32, 64, HEAD>) -> (Tile<f32, 64, HEAD>, PerRow<f32, 64>) {
        let totals = self.totals.finish(|a, b| a + b);
        let factors = totals.map(|total| if total == 0.0 { 0.0 } else { fast::recip(total) });
        (
            sums.zip_rows(factors, |sum, factor| sum * factor),
            totals.zip(self.peaks, |total, peak| (fast::log2(total) + peak) * LN_2),
        )
    }
}
