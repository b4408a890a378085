//! Which of a GPU's kinds of memory a pointer leads to, under rust-cuda's names.

use crate::backend;

/// A kind of memory. A Rust pointer is *generic*: it can lead to any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AddressSpace {
    /// Device memory, and pinned memory.
    Global,
    /// A block's own.
    Shared,
    /// The constant cache's.
    Constant,
    /// A thread's stack.
    Local,
}

/// Whether `ptr` leads to that kind of memory. The simulated device tells only shared memory from global.
///
/// # Safety
/// `ptr` must be generic.
#[inline(always)]
pub unsafe fn is_in_address_space<T>(ptr: *const T, address_space: AddressSpace) -> bool {
    backend::is_in(ptr.cast(), address_space)
}

/// The address that instructions for that kind of memory take. Rust cannot follow it.
///
/// # Safety
/// `ptr` must be generic, and lead to that kind of memory.
#[inline(always)]
pub unsafe fn convert_generic_to_specific_address_space<T>(ptr: *const T, address_space: AddressSpace) -> *const T {
    backend::to_specific(ptr.cast(), address_space).cast()
}

/// Undoes [`convert_generic_to_specific_address_space`].
///
/// # Safety
/// `ptr` must be an address within that kind of memory.
#[inline(always)]
pub unsafe fn convert_specific_address_space_to_generic<T>(ptr: *const T, address_space: AddressSpace) -> *const T {
    backend::to_generic(ptr.cast(), address_space).cast()
}
