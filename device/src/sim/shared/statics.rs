//! `#[address_space(shared)]` statics. On the host each is one for the whole process, so a block's contents are copied
//! in when it runs, and out when it pauses.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// An `#[address_space(shared)]` static.
#[derive(Debug)]
pub struct PlainStatic(*mut [u8]);

// SAFETY: it is used only under the lock of `Statics`.
unsafe impl Sync for PlainStatic {}

/// Every one in the program.
#[linkme::distributed_slice]
pub static PLAIN_STATICS: [PlainStatic];

impl PlainStatic {
    /// # Safety
    /// It must be writable, and only kernels may use it, as they would shared memory.
    pub const unsafe fn new<T>(place: *const T) -> Self {
        Self(std::ptr::slice_from_raw_parts_mut(place.cast_mut().cast(), size_of::<T>()))
    }
}

/// Keeps other launches off the statics, if this one may use any.
pub struct Statics(Option<MutexGuard<'static, ()>>);

impl Statics {
    pub fn lock_if(may_use: bool) -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        Self((may_use && !PLAIN_STATICS.is_empty()).then(|| LOCK.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    fn all(&self) -> impl Iterator<Item = *mut [u8]> {
        self.0.iter().flat_map(|_| PLAIN_STATICS).map(|PlainStatic(bytes)| *bytes)
    }

    pub fn save(&self, saved: &mut Vec<u8>) {
        // SAFETY: the lock is held, and no thread is running.
        self.all().for_each(|bytes| saved.extend(unsafe { &*bytes }));
    }

    /// Moves back what was saved. A new block has nothing saved, and gets `poison`.
    pub fn restore(&self, saved: &mut Vec<u8>, poison: u8) {
        let mut rest = &saved[..];
        for bytes in self.all() {
            // SAFETY: the lock is held, no thread is running, and shared memory starts with any bytes.
            unsafe {
                match rest.split_off(..bytes.len()) {
                    Some(own) => bytes.cast::<u8>().copy_from_nonoverlapping(own.as_ptr(), own.len()),
                    None => bytes.cast::<u8>().write_bytes(poison, bytes.len()),
                }
            }
        }
        saved.clear();
    }
}

pub fn is_in_static(address: usize) -> bool {
    PLAIN_STATICS.iter().any(|PlainStatic(bytes)| address.wrapping_sub(bytes.addr()) < bytes.len())
}
