//! The primitives as the standard library has them.

pub use std::hint::spin_loop;
pub use std::sync;
pub use std::thread::sleep;
pub use std::time::Instant;

pub(crate) use std::thread_local as per_thread;

/// One step of a spin that takes a lock. It is long enough that the thread being waited for finds the lock free.
pub fn pause() {
    (0..8).for_each(|_| spin_loop());
}

/// Starts a background thread, and returns whether one could be had.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    std::thread::Builder::new().name(name.into()).spawn(work).is_ok()
}

/// Has the kernel wake this thread when its sleeps end, and not some 50 µs later.
pub fn tighten_sleeps() {
    #[cfg(target_os = "linux")]
    // SAFETY: it only sets a number for the calling thread.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000);
    }
}

/// A static that starts as its type's default.
macro_rules! global {
    (static $name:ident: $type:ty) => {
        static $name: once_cell::sync::Lazy<$type> = once_cell::sync::Lazy::new(<$type>::default);
    };
}
pub(crate) use global;

/// Holds a [`QuickMutex`] until it is dropped.
pub type QuickGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

/// A lock for the hottest paths, whose holders never block. Releasing it is a plain store, where a
/// `Mutex` needs a second atomic update to learn whether anyone is asleep.
#[derive(Debug, Default)]
pub struct QuickMutex<T>(spin::mutex::SpinMutex<T>);

impl<T> QuickMutex<T> {
    /// An unlocked lock around `value`.
    #[inline]
    pub const fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    /// Takes the lock. While another thread has it, this alternates between spinning and sleeping, whatever its wait mode.
    #[inline]
    pub fn lock(&self) -> QuickGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<QuickGuard<'_, T>> {
        self.0.try_lock()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }

    /// It sleeps rather than yields, so that a holder of lower priority gets to run.
    #[cold]
    fn lock_contended(&self) -> QuickGuard<'_, T> {
        const SPINS: u32 = 500;
        loop {
            for _ in 0..SPINS {
                if !self.0.is_locked()
                    && let Some(guard) = self.0.try_lock()
                {
                    return guard;
                }
                spin_loop();
            }
            sleep(std::time::Duration::from_micros(10));
        }
    }
}
