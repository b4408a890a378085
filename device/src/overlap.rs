//! Beginning a kernel before the one ahead of it has ended, which CUDA calls programmatic dependent launch.
//!
//! The later kernel can then load its weights in the earlier one's shadow. These do nothing unless the host has asked for
//! that with `Kernel::overlapping`, which has the rules, and the kernel is built for compute capability 9.0 or later.
//!
//! ```
//! use tidegate_device::{overlap, prelude::*};
//!
//! #[kernel]
//! pub fn scale(weights: &[f32], x: &[Cell<f32>]) {
//!     let i = thread::global_index();
//!     overlap::let_next_begin();
//!     let weight = weights[i];
//!     overlap::wait_for_earlier();
//!     x[i].update(|x| x * weight);
//! }
//! ```

use crate::backend;

/// The next kernel may begin once every block of this one has made this call, or has ended.
#[inline(always)]
pub fn let_next_begin() {
    backend::let_next_begin();
}

/// Waits until the work ahead of this launch has ended, and this thread can see what that wrote.
#[inline(always)]
pub fn wait_for_earlier() {
    backend::wait_for_earlier();
}
