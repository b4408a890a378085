//! The plain values that cross to the adapter, and its objects that are kept on this side.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tidegate::RawStream;

/// The default stream, which also stands for none.
pub fn default_stream() -> RawStream {
    RawStream::from_ptr(ptr::null_mut())
}

/// Ignores poisoning, because a tensor's destructor must go on working.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// PyTorch's `MempoolId_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId(u64, u64);

impl PoolId {
    /// The memory that is in no private pool.
    pub const SHARED: Self = Self(0, 0);

    /// Whether a call that names this pool is about `other` too.
    pub fn selects(self, other: Self) -> bool {
        self == Self::SHARED || self == other
    }
}

/// A stream, which is alive during the call that names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct StreamName {
    pub handle: RawStream,
    pub device: c_int,
    /// Whether it is one of PyTorch's own, which are never destroyed.
    pub is_lasting: bool,
}

/// A C++ object that is ours to delete.
#[derive(Debug)]
#[repr(C)]
pub struct Object {
    pointer: *mut c_void,
    delete: Option<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: the adapter gives only objects that any thread may use and delete.
unsafe impl Send for Object {}
// SAFETY: likewise.
unsafe impl Sync for Object {}

impl Object {
    #[inline]
    pub fn if_any(self) -> Option<Self> {
        self.delete.is_some().then_some(self)
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.pointer
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        if let Some(delete) = self.delete {
            // SAFETY: the adapter gave the two together.
            unsafe { delete(self.pointer) }
        }
    }
}
