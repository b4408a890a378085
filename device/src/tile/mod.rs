//! Tiles of a matrix, in registers and in shared memory, and their products on the tensor cores.
//!
//! A tile belongs to a *group* of 128 threads, which all make the same calls. Its type has its shape, so a kernel never asks
//! which thread has which element. [`pipeline`](crate::pipeline) forms the groups, and has a whole kernel as its example.
//!
//! | Type | Is |
//! |---|---|
//! | [`TensorMap`], [`TensorMapMut`], [`PagedMap`] | A kernel's parameter: matrices in device memory, which tiles are copied from or to |
//! | [`SharedTile`] | A tile that has arrived in shared memory |
//! | [`Product`], [`InFlight`] | A product of two tiles, before it has begun and while it runs |
//! | [`Tile`] | A tile in a group's registers, such as a product's sums |
//! | [`PerRow`] | A value for each row of one |

mod element;
pub(crate) mod map;
mod per_row;
mod product;
mod registers;
pub(crate) mod shared;

pub use element::{Element, Factor};
pub use map::{At, PagedMap, PagedRows, Source, TensorMap, TensorMapMut};
pub use per_row::{PartPerRow, PerRow};
pub use product::{InFlight, Operands, Product};
pub use registers::Tile;
pub use shared::SharedTile;

/// The threads of a group: four warps, which CUDA calls a warpgroup.
pub const GROUP_THREADS: u32 = 128;

/// This thread's number in its group. A block that has groups lies along x.
#[inline(always)]
fn index_in_group() -> u32 {
    crate::thread::thread_idx_x() % GROUP_THREADS
}
