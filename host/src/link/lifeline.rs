//! A lock in shared memory that shows a process's death where there is no pidfd, as in gVisor.
//!
//! It is a robust mutex, which a link's thread holds for as long as the link is open. The kernel marks it when that thread is
//! killed, by an `exec` too, and a forked child does not inherit it.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const MUTEX_WORDS: usize = size_of::<libc::pthread_mutex_t>().div_ceil(size_of::<u64>());

/// It starts as zeros.
#[repr(C)]
pub struct Lifeline {
    mutex: [AtomicU64; MUTEX_WORDS],
    /// The mutex tells only the first who asks.
    is_cut: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Alive,
    Ended,
    /// Its holder has let go, or the system has no robust mutexes.
    Unknown,
}

/// The calling thread's hold, which cannot go to another.
pub struct Hold<'a>(&'a Lifeline, PhantomData<*const ()>);

impl Lifeline {
    /// None if the system has no robust mutexes.
    ///
    /// # Safety
    /// Nothing may have used it yet, in any process, nor may until this returns.
    pub unsafe fn hold(&self) -> Option<Hold<'_>> {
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
        is_held.then(|| Hold(self, PhantomData))
    }

    /// What has become of its holder. It never waits.
    pub fn holder(&self) -> Life {
        if self.is_cut.load(SeqCst) != 0 {
            return Life::Ended;
        }
        // SAFETY: `hold` has made the mutex, or has left the zeros that are a plain one.
        let life = match unsafe { libc::pthread_mutex_trylock(self.mutex()) } {
            0 => Life::Unknown,
            libc::EOWNERDEAD => {
                self.is_cut.store(1, SeqCst);
                Life::Ended
            }
            _ => return Life::Alive,
        };
        drop(Hold(self, PhantomData));
        life
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.mutex.as_ptr().cast_mut().cast()
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread has locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}
