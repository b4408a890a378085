//! Blocks in which a producer loads [tiles](crate::tile), while groups of consumers multiply them.
//!
//! Ownership is the protocol. The producer loads a tile into the next stage of a ring, a consumer receives it as a value, a
//! running product holds it, and dropping it frees the stage.
//!
//! ```
//! use tidegate_device::pipeline::Block;
//! use tidegate_device::prelude::*;
//! use tidegate_device::tile::{At, TensorMap, TensorMapMut};
//!
//! /// `c = a · bᵀ`. Each block of 384 threads makes 128 rows by 256 columns, and each of its two groups 64 of those rows.
//! #[kernel]
//! pub fn product(a: TensorMap<bf16>, b: TensorMap<bf16>, c: TensorMapMut<bf16>) {
//!     let mut block = Block::<2>::new();
//!     let (mut send_a, mut a_tiles) = block.ring::<bf16, 128, 64>(4);
//!     let (mut send_b, mut b_tiles) = block.ring::<bf16, 256, 64>(4);
//!     let mut staging = block.staging(2);
//!     let (row, column) = (128 * thread::block_idx_x(), 256 * thread::block_idx_y());
//!     let steps = a.columns().div_ceil(64).max(1);
//!
//!     block.specialize(
//!         |producer| {
//!             for step in 0..steps {
//!                 send_a.load(producer, a, At::new(row, 64 * step));
//!                 send_b.load(producer, b, At::new(column, 64 * step));
//!             }
//!         },
//!         |group| {
//!             let mut next = || a_tiles.receive(group).rows::<64>(group.index()).times(b_tiles.receive(group).transposed());
//!             let mut sums = next().start();
//!             for _ in 1..steps {
//!                 sums = sums.plus(next());
//!             }
//!             staging.store(group, sums.wait().convert(), c, At::new(row + 64 * group.index(), column));
//!         },
//!     );
//! }
//! ```
//!
//! Built for `Compute90a`, this uses Hopper's copy engine and `wgmma`. Built for any other architecture from 8.0 on, it uses `cp.async`,
//! `ldmatrix` and `mma`. A build for an older one leaves the kernel out, and `Module::get` says so.
//!
//! The simulated device runs either form. It reports what types cannot stop, such as a consumer that waits for a tile which is never sent.
//! [`raw`] has the instructions beneath all this, for other protocols.

mod block;
pub mod raw;
mod ring;
mod staging;

pub use block::{Block, Group, Producer};
pub use ring::{Receiver, Sender};
pub use staging::Staging;

use crate::backend;
use crate::operations::Need;

/// Whether this is a kernel's build for Hopper, which has the copy engine and `wgmma`.
#[inline(always)]
pub fn has_wgmma() -> bool {
    backend::has_wgmma()
}

/// Leaves the calling kernel out of every build but Hopper's. `Module::get` then refuses it, and says why.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn require_wgmma() {
    backend::require(Need::Wgmma);
}
