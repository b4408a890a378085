//! A robust mutex in shared memory, which shows a process's death where there is no pidfd, as in gVisor.
//!
//! A link's thread holds it for as long as the link is open. The kernel marks it when that thread is
//! killed, by an `exec` too, and a forked child does not inherit it.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const MUTEX_WORDS: usize = size_of::<libc::pthread_mutex_t>().div_ceil(size_of::<u64>());

/// It starts as zeros.
#[repr(C)]
pub struct RobustMutex {
    mutex: [AtomicU64; MUTEX_WORDS],
    /// The mutex tells only the first who asks.
    has_owner_died: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Alive,
    Dead,
    /// It has been unlocked, or the system has no robust mutexes.
    Unknown,
}

/// Unlocks the mutex when it is dropped, which must be on the same thread.
pub struct Guard<'a>(&'a RobustMutex, PhantomData<*const ()>);

impl RobustMutex {
    /// None if the system has no robust mutexes.
    ///
    /// # Safety
    /// Nothing may have used it yet, in any process, nor may until this returns.
    pub unsafe fn lock(&self) -> Option<Guard<'_>> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: each call follows the success of those that it needs, and the mutex is this thread's alone.
        let is_held = unsafe {
            libc::pthread_mutexattr_init(attributes) == 0
                && libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) == 0
                && libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) == 0
                && libc::pthread_mutex_init(self.mutex(), attributes) == 0
                && libc::pthread_mutex_lock(self.mutex()) == 0
        };
        is_held.then(|| Guard(self, PhantomData))
    }

    /// What has become of its owner. It never waits.
    pub fn owner(&self) -> Owner {
        if self.has_owner_died.load(SeqCst) != 0 {
            return Owner::Dead;
        }
        // SAFETY: `lock` has made the mutex, or has left the zeros that are a plain one.
        let owner = match unsafe { libc::pthread_mutex_trylock(self.mutex()) } {
            0 => Owner::Unknown,
            libc::EOWNERDEAD => {
                self.has_owner_died.store(1, SeqCst);
                Owner::Dead
            }
            _ => return Owner::Alive,
        };
        drop(Guard(self, PhantomData));
        owner
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.mutex.as_ptr().cast_mut().cast()
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread has locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}
