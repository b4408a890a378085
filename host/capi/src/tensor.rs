//! What the table keeps for a block that the PyTorch adapter allocated.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::ffi::{c_int, c_void};
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use smallvec::SmallVec;
use tidegate::RawStream;

/// Every entry of the table has room for one, and wider entries slow every caller. So what is rare is boxed, and what the
/// block's address implies, such as its pool, is looked up in the segments.
pub struct Tensor {
    /// Its bytes before rounding.
    pub requested: NonZeroUsize,
    /// The stream that it was allocated on.
    pub stream: RawStream,
    pub extras: Option<Box<Extras>>,
}

impl Tensor {
    pub fn add_user(&mut self, user: TorchStream) {
        let users = &mut self.extras.get_or_insert_default().users;
        if !users.contains(&user) {
            users.push(user);
        }
    }
}

#[derive(Default)]
pub struct Extras {
    /// Its allocation's, if the history was on.
    pub context: Context,
    /// The streams that have been recorded for it, as PyTorch names them.
    pub users: SmallVec<[TorchStream; 1]>,
    /// Whether it has gone to another process.
    pub was_sent: bool,
    /// The capture that it was allocated in, if PyTorch marked that.
    pub capture: CaptureId,
}

/// Tells one capture from all others. Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct CaptureId(u64);

/// One of the groups that Python has named, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId(pub NonZeroU32);

/// Where a call came from, as the adapter gathered it: its stack, and the user's labels.
#[derive(Clone, Debug, Default)]
pub struct Context(pub Option<Arc<Object>>);

/// A stream, which is alive during the call that names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct TorchStream {
    pub handle: RawStream,
    pub device: c_int,
    /// Whether it is one of PyTorch's own, which are never destroyed.
    pub is_permanent: bool,
}

/// A C++ object that passes to the library, which may use and destroy it on any thread. Zeros stand for none.
#[derive(Debug)]
#[repr(C)]
pub struct Object {
    pointer: *mut c_void,
    destroy: Option<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: the adapter gives only objects that any thread may use and destroy.
unsafe impl Send for Object {}
// SAFETY: likewise.
unsafe impl Sync for Object {}

impl Object {
    #[inline]
    pub fn is_some(&self) -> bool {
        self.destroy.is_some()
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.pointer
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the adapter gave the two together.
            unsafe { destroy(self.pointer) }
        }
    }
}
