//! Chapter 5: a sum over a whole grid.

use tidegate_device::prelude::*;

/// Adds the dot product of `x` and `y` to `total`.
#[kernel]
pub fn dot(x: &[f32], y: &[f32], total: &Atomic<f32>) {
    let i = thread::global_index();
    // A thread past the end still takes part in its warp's sum.
    let product = if i < x.len() { x[i] * y[i] } else { 0.0 };
    let warp_sum = Lanes::present().sum(product);
    if lane_id() == 0 {
        total.fetch_add(warp_sum, Ordering::Relaxed);
    }
}
