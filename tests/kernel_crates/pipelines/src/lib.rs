//! Kernels over tiles and pipelines. Each of [`by_hand`] and [`rings`] is correct as `kernel::<false>`, and has one planted bug as
//! `kernel::<true>`. The twins that wait for ever, or that miss a group's threads, must never run on a GPU.
//!
//! Those take a matrix of [`TILES`] tiles of 64 by 64, one below another. They double each, or multiply it by its transpose.

pub mod by_hand;
pub mod operations;
pub mod rings;

/// How many tiles a matrix has.
pub const TILES: u32 = 4;

/// The dynamic shared memory that is enough for every kernel.
pub const SHARED_BYTES: usize = 48 << 10;

/// Gives each kernel its two instances and its parameters.
macro_rules! twins {
    ($($(#[$doc:meta])* fn $name:ident<$bug:ident>($x:ident, $y:ident) $body:block)*) => {$(
        $(#[$doc])*
        #[kernel(instances(<false>, <true>))]
        pub fn $name<const $bug: bool>($x: TensorMap<bf16>, $y: TensorMapMut<bf16>) $body
    )*};
}
use twins;
