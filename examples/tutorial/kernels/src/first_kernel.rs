//! Chapter 1: a kernel whose threads are independent.

use tidegate_device::prelude::*;

/// Adds `a * x` to `y`.
#[kernel]
pub fn saxpy(a: f32, x: &[f32], y: PerThread<f32>) {
    for (i, element) in y {
        *element += a * x[i];
    }
}
