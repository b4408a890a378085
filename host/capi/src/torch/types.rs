//! The names of pools, and of the default stream.

use std::ptr;

use tidegate::RawStream;

/// The default stream, which also stands for none.
pub fn default_stream() -> RawStream {
    RawStream::from_ptr(ptr::null_mut())
}

/// PyTorch's `MempoolId_t`.
/// cbindgen:field-names=[first, second]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId(u64, u64);

impl PoolId {
    /// The memory that is in no private pool.
    pub(super) const SHARED: Self = Self(0, 0);

    /// Whether a call that names this pool is about `other` too.
    pub fn selects(self, other: Self) -> bool {
        self == Self::SHARED || self == other
    }
}
