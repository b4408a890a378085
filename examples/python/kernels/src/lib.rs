//! Kernels that Python calls. There is no binding code.

use num_traits::Float;
use tidegate_device::prelude::*;

/// `y += a * x`
#[kernel]
pub fn saxpy(a: f32, x: &[f32], y: PerThread<f32>) {
    for (i, y) in y {
        *y += a * x[i];
    }
}

fn sigmoid<T: Float>(x: T) -> T {
    (T::one() + (-x).exp()).recip()
}

/// `out = silu(gate) * up`, with no array between the two.
#[kernel(instances(<f32>, <f64>))]
pub fn swiglu<T: Pod + Float>(gate: &[T], up: &[T], out: PerThread<T>) {
    for (i, out) in out {
        *out = gate[i] * sigmoid(gate[i]) * up[i];
    }
}

/// Both its gradients, given that of `out`.
#[kernel(instances(<f32>, <f64>))]
pub fn swiglu_backward<T: Pod + Float>(gate: &[T], up: &[T], of_out: &[T], of_gate: PerThread<T>, of_up: PerThread<T>) {
    for ((i, of_gate), (_, of_up)) in of_gate.zip(of_up) {
        let open = sigmoid(gate[i]);
        *of_gate = of_out[i] * up[i] * open * (T::one() + gate[i] * (T::one() - open));
        *of_up = of_out[i] * gate[i] * open;
    }
}
