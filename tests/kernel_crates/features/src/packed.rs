//! Arithmetic on several numbers in one register.

use tidegate_device::prelude::*;
use tidegate_device::{Pair, dp4a};

/// How many operations `pairs` tries.
pub const OPERATIONS: usize = 12;

/// Each operation on each three pairs. No sum is of a product, so none can be fused.
#[kernel(instances(<f16>, <bf16>))]
pub fn pairs<T: Half>(x: &[[Pair<T>; 3]], out: PerThread<[Pair<T>; OPERATIONS]>) {
    for (i, out) in out {
        let [a, b, c] = x[i];
        let [mut sum, mut difference, mut product] = [a; 3];
        sum += c;
        difference -= c;
        product *= c;
        let ([low, high], [x, y]) = (a.widen(), b.widen());
        let narrowed = Pair::narrow([low * x, high * y]);
        *out =
            [a + b, a - b, a * b, sum, difference, product, a.mul_add(b, c), a.min(b), a.max(b), -a, a.abs(), narrowed];
    }
}

/// `y += a * x`, 16 bytes at a time.
#[kernel(instances(<f16>, <bf16>))]
pub fn axpy<T: Half>(a: T, x: &[T], y: &[Cell<T>]) {
    let i = thread::global_index();
    let (x, y) = (x.as_wide()[i].pairs(), &y.as_wide()[i]);
    let mut sums = y.get().pairs();
    for k in 0..4 {
        sums[k] += Pair::splat(a) * x[k];
    }
    y.set(Wide::from_pairs(sums));
}

/// The dot product of the bytes of two words, added to a third: both unsigned, the second signed, the first, and both.
#[kernel]
pub fn dots(x: &[[u32; 3]], out: PerThread<[u32; 4]>) {
    for (i, out) in out {
        let [a, b, c] = x[i];
        let ([a, b], [signed_a, signed_b]): ([[u8; 4]; 2], [[i8; 4]; 2]) =
            (bytemuck::cast([a, b]), bytemuck::cast([a, b]));
        let signed = [dp4a(a, signed_b, c as i32), dp4a(signed_a, b, c as i32), dp4a(signed_a, signed_b, c as i32)];
        *out = [dp4a(a, b, c), signed[0] as u32, signed[1] as u32, signed[2] as u32];
    }
}
