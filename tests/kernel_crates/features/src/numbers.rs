//! Maths, halves and wide accesses.

use tidegate_device::prelude::*;
use tidegate_device::{FloatExt, GpuFloat, fast, mem};

/// How many functions `exact` tries, and how many of those, at the front, are exact on every device.
pub const FUNCTIONS: (usize, usize) = (40, 10);

/// Each function of an `x` between 0 and 1.
pub fn each_function<T: GpuFloat + FloatExt + From<i8> + core::ops::Mul<Output = T>>(x: T) -> [T; FUNCTIONS.0] {
    let (two, big) = (T::from(2), x * T::from(-77));
    #[rustfmt::skip]
    let results = [
        big.floor(), big.ceil(), big.round(), big.trunc(), big.fract(), x.sqrt(), x.mul_add(big, two), big.rem_euclid(x),
        big.div_euclid(two), x.copysign(big), x.powi(-3), x.powf(two), big.exp(), big.exp2(), x.ln(), x.log2(), x.log10(),
        x.log(two), big.cbrt(), x.hypot(two), big.sin(), big.cos(), x.tan(), x.asin(), x.acos(), big.atan(), big.atan2(x),
        x.sin_cos().1, x.exp_m1(), x.ln_1p(), x.sinh(), x.cosh(), x.tanh(), x.asinh(), big.abs().exp().acosh(), x.atanh(),
        x.error_function(), x.gamma(), x.inv_norm_cdf(), big.sinpi(),
    ];
    results
}

/// [`each_function`] of each element.
#[kernel(instances(<f32>, <f64>))]
pub fn exact<T>(x: &[T], out: PerThread<[T; FUNCTIONS.0]>)
where
    T: GpuFloat + FloatExt + From<i8> + core::ops::Mul<Output = T>,
{
    out.for_each(|(i, out)| *out = each_function(x[i]));
}

/// Each approximate function of each element.
#[kernel]
pub fn approximate(x: &[f32], out: PerThread<[f32; 12]>) {
    for (i, out) in out {
        let (x, y) = (x[i], 1.5);
        #[rustfmt::skip]
        let results = [
            fast::exp2(x), fast::exp(x), fast::log2(x), fast::ln(x), fast::sqrt(x), fast::rsqrt(x), fast::recip(x),
            fast::sin(x), fast::cos(x), fast::powf(x, y), fast::div(y, x), fast::tanh(x),
        ];
        *out = results;
    }
}

/// Narrows each element, and widens it again.
#[kernel(instances(<f16>, <bf16>))]
pub fn round_trip<T: Half>(x: &[f32], narrow: PerThread<T>, wide: PerThread<f32>) {
    for ((i, narrow), (_, wide)) in narrow.zip(wide) {
        *narrow = T::narrow(x[i]);
        *wide = narrow.widen();
    }
}

/// `out = 3 x`, by three kinds of load and by way of shared memory, 16 bytes at a time.
#[kernel(max_threads = 64)]
pub fn triple(x: &[u16], out: &[Cell<u16>]) {
    let (i, mine) = (thread::global_index(), &shared![u16; 64 * 8].as_wide()[thread::index_in_block()]);
    let from = &x.as_wide()[i];
    mine.set_streaming(*from);
    thread::sync_threads();
    let (plain, cached, streamed) = (mine.get(), mem::load_read_only(from), mem::load_streaming(from));
    out.as_wide()[i].set_streaming(Wide::from_fn(|k| plain[k] + cached[k] + streamed[k]));
}
