//! The arithmetic that both forms of a layer have.

use core::f32::consts::{LOG2_E, TAU};

use bytemuck::{Pod, Zeroable};
use tidegate_device::fast;

/// The gate's rows and the up projection's alternate in runs of this many, so that one thread gets both inputs of the gate.
pub const GATE_RUN: usize = 8;

/// What every RMS norm of a model has in common.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Norm {
    /// The residual's length, without padding.
    pub width: u32,
    /// Added to the mean of the squares.
    pub epsilon: f32,
}

impl Norm {
    /// One over the root of the mean, given the sum of a token's squares.
    #[inline(always)]
    pub(crate) fn factor(self, squares: f32) -> f32 {
        fast::rsqrt(fast::div(squares, self.width as f32) + self.epsilon)
    }
}

/// `silu(gate) * up`.
#[inline(always)]
pub(crate) fn gated(gate: f32, up: f32) -> f32 {
    fast::div(gate * up, 1.0 + fast::exp(-gate))
}

/// What queries are multiplied by. With this in it, a score is ready for `exp2`.
#[inline(always)]
pub(crate) fn query_scale(head_size: u32) -> f32 {
    LOG2_E * fast::rsqrt(head_size as f32)
}

#[inline(always)]
pub(crate) fn rotate([x, y]: [f32; 2], angle: f32) -> [f32; 2] {
    // The fast functions are good for only one turn. Adding and taking away the large number rounds to whole turns, and τ is in two parts.
    const LARGE: f32 = (3 << 22) as f32;
    const REST_OF_TAU: f32 = (core::f64::consts::TAU - TAU as f64) as f32;
    let turns = angle.mul_add(1.0 / TAU, LARGE) - LARGE;
    let angle = turns.mul_add(-REST_OF_TAU, turns.mul_add(-TAU, angle));
    let (sin, cos) = (fast::sin(angle), fast::cos(angle));
    [x * cos - y * sin, y * cos + x * sin]
}
