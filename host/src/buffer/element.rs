//! Which types a buffer can hold, and how many bytes they take.

use crate::allocator::ALIGNMENT;
use crate::error::{Error, Result};

/// Refuses, at compile time, an element type that no allocation can hold.
pub(crate) const fn check_element<T>() {
    assert!(size_of::<T>() > 0, "a buffer's elements cannot be zero-sized");
    assert!(align_of::<T>() <= ALIGNMENT, "a buffer's elements cannot need more than 256-byte alignment");
}

/// The size of `len` elements, which leaves room to be rounded up.
#[inline]
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    const { check_element::<T>() };
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Err(Error::TooLarge { len, element_size: size_of::<T>() }),
    }
}
