//! Forks. A child has copies of a device's handles, but not the device, nor the threads that may have held its locks.
//!
//! So a child must neither use what it inherited nor run its destructors. The handles that users hold keep their state in a
//! [`ProcessLocal`], which sees to both, and the layers beneath them need not ask. Each driver asks once more, as it is entered.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{Error, Result};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that something was made in. Checking it costs one load, where `getpid` is a system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::SeqCst);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self::of_open_device()
    }

    /// As `current`, once a device is open, so that forks are being counted already.
    #[inline]
    pub(crate) fn of_open_device() -> Self {
        Self(FORKS.load(Ordering::SeqCst))
    }

    /// Whether the caller is still that process, and not a forked child of it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::SeqCst)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked) }
    }
}

/// A value that only the process which made it may use. In a forked child, [`get`](Self::get) fails and dropping it leaks it.
///
/// Dereferencing it checks nothing. That is for plain facts, and for a call that has been through `get`.
#[derive(Clone, Debug)]
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    process: Process,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: Process::current() }
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.process.check().map(|()| &*self.value)
    }
}

impl<T: Default> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessLocal<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: this is the value's only drop, and nothing can use it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
