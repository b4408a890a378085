//! A model of the floats of 16 bits, which rounds by searching them all.

/// The sign bit.
pub const SIGN: u16 = 0x8000;

/// A format, by the bits that it stores of a fraction.
#[derive(Clone, Copy)]
pub struct Format(u32);

pub const F16: Format = Format(10);
pub const BF16: Format = Format(7);

impl Format {
    fn infinity(self) -> u16 {
        !SIGN >> self.0 << self.0
    }

    /// It takes infinity for the next power of two, as rounding does.
    fn magnitude(self, bits: u16) -> f64 {
        let (exponent, fraction) =
            (i32::from(bits >> self.0), f64::from(bits % (1 << self.0)) / f64::from(1 << self.0));
        (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) + 1 - (1 << (14 - self.0)))
    }

    pub fn value(self, bits: u16) -> f64 {
        let magnitude = match bits & !SIGN {
            bits if bits > self.infinity() => f64::NAN,
            bits if bits == self.infinity() => f64::INFINITY,
            bits => self.magnitude(bits),
        };
        if bits & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// The nearest to the exact sum, and on a tie the even one.
    pub fn sum(self, a: f64, b: f64) -> u16 {
        let (sum, [large, small]) = (a + b, if a.abs() < b.abs() { [b, a] } else { [a, b] });
        if sum.is_nan() {
            return !SIGN;
        }
        // A term that is too small to show in an `f64` still breaks a tie.
        let exact = (sum.abs(), if sum.is_finite() { (large - sum + small) * sum.signum() } else { 0.0 });
        let (mut low, mut high) = (0, self.infinity());
        while low < high {
            let middle = low.midpoint(high);
            let tie = (self.magnitude(middle).midpoint(self.magnitude(middle + 1)), 0.0);
            if exact > tie || exact == tie && middle % 2 == 1 { low = middle + 1 } else { high = middle }
        }
        if sum.is_sign_negative() { low | SIGN } else { low }
    }

    pub fn nearest(self, x: f64) -> u16 {
        self.sum(x, -0.0)
    }

    /// The least and the greatest of those that are no NaN.
    pub fn extremes(self, a: u16, b: u16) -> [u16; 2] {
        let mut numbers = Vec::from_iter([a, b].into_iter().filter(|&bits| !self.value(bits).is_nan()));
        numbers.sort_by(|&a, &b| self.value(a).total_cmp(&self.value(b)));
        [numbers.first(), numbers.last()].map(|bits| *bits.unwrap_or(&a))
    }

    /// The same bits, except that all NaNs become one.
    pub fn canonical(self, bits: u16) -> u16 {
        if self.value(bits).is_nan() { !SIGN } else { bits }
    }

    /// Zeros, subnormals, the ends of the range, NaNs, and numbers whose sums and products are ties.
    pub fn edges(self) -> Vec<u16> {
        let (normal, one, infinity) = (1 << self.0, self.nearest(1.0), self.infinity());
        let half_a_unit = one - (self.0 as u16 + 1) * normal;
        let small = [0, 1, 3, normal - 1, normal, half_a_unit, one - normal, one, one + 1, one + 3, one + normal / 2];
        let large = [infinity - (self.0 as u16 + 2) * normal, infinity - 1, infinity, infinity + 1, !SIGN];
        small.into_iter().chain(large).flat_map(|bits| [bits, bits | SIGN]).collect()
    }
}
