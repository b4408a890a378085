//! Loads that steer the caches, and the sizes of shared memory.
//!
//! A load moves up to 16 bytes at a time, as far as the type's alignment allows; see [`Wide`](crate::Wide).
//! [`Cell::set_streaming`](crate::Cell::set_streaming) is the store.

use bytemuck::Pod;

use crate::backend;

/// Reads through the read-only cache, if the compiler can tell that the launch never writes the memory, as it can for
/// a kernel's `&[T]`. That cache does not see writes, so any other memory is read as usual.
#[inline(always)]
pub fn load_read_only<T: Pod>(from: &T) -> T {
    *from
}

/// Reads something that will not be read again soon, and asks the caches to evict it first.
#[inline(always)]
pub fn load_streaming<T: Pod>(from: &T) -> T {
    backend::load_streaming(from)
}

/// The bytes of dynamic shared memory that the launch gave each block.
#[inline(always)]
pub fn dynamic_smem_size() -> u32 {
    backend::dynamic_shared_bytes()
}

/// The bytes of shared memory that a block has, static and dynamic. A GPU rounds it up, and the simulated device
/// counts only the [`shared!`](crate::shared!)s that the launch has reached.
#[inline(always)]
pub fn total_smem_size() -> u32 {
    backend::total_shared_bytes()
}
