//! The stacks of simulated threads. Beneath each lie two reserves that cannot be touched until `overflow` opens them.

use std::ffi::c_int;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use corosensei::stack::StackPointer;

/// As much as a thread can have on a GPU, and room for the simulator's own calls. The host backs only what is touched.
const USUAL_BYTES: usize = (512 + 32) << 10;
/// How much larger than a GPU's the host's frames may be, in a debug build.
const FRAME_RATIO: usize = 16;

/// From the lowest address up. Each is a multiple of any host's page.
pub const GUARD_BYTES: usize = 64 << 10;
pub const LAST_RESERVE_BYTES: usize = 60 << 20;
pub const FIRST_RESERVE_BYTES: usize = 4 << 20;
const BENEATH_BYTES: usize = GUARD_BYTES + LAST_RESERVE_BYTES + FIRST_RESERVE_BYTES;

/// Each stack is two of the 65,530 mappings that Linux allows a process, so launches wait rather than have more than this at once.
const MOST_STACKS: usize = 16 << 10;

static POOL: Mutex<Pool> = Mutex::new(Pool { spare: Vec::new(), granted: 0 });
static GRANT_ENDED: Condvar = Condvar::new();

struct Pool {
    /// Of the usual size.
    spare: Vec<Stack>,
    granted: usize,
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The size of each stack, for a kernel that asks for so much on a GPU.
pub fn size_for(asked_bytes: usize) -> usize {
    USUAL_BYTES + (asked_bytes * FRAME_RATIO).next_multiple_of(GUARD_BYTES)
}

/// Those of one launch that no thread is on.
pub struct Stacks {
    bytes: usize,
    free: Vec<Stack>,
    /// The most that the launch can need, and how many it has been granted. It asks when it takes a second.
    most: usize,
    granted: Option<usize>,
}

impl Stacks {
    /// For so many resident threads.
    pub fn new(threads: usize, asked_bytes: usize) -> Self {
        Self { bytes: size_for(asked_bytes), free: Vec::new(), most: threads.min(MOST_STACKS), granted: None }
    }

    #[inline]
    pub fn take(&mut self) -> Stack {
        self.free.pop().unwrap_or_else(|| self.take_another())
    }

    #[cold]
    fn take_another(&mut self) -> Stack {
        let mut pool = pool();
        if self.granted == Some(0) {
            pool = GRANT_ENDED
                .wait_while(pool, |pool| pool.granted + self.most > MOST_STACKS)
                .unwrap_or_else(PoisonError::into_inner);
            pool.granted += self.most;
        }
        self.granted = Some(self.granted.map_or(0, |_| self.most));
        let spare = pool.spare.pop_if(|_| self.bytes == USUAL_BYTES);
        drop(pool);
        spare.unwrap_or_else(|| {
            Stack::new(self.bytes)
                .expect("the host has no room for a stack for each thread that waits; raise `vm.max_map_count`")
        })
    }

    /// Its reserves must be shut.
    #[inline]
    pub fn give_back(&mut self, stack: Stack) {
        self.free.push(stack);
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        let mut pool = pool();
        if self.bytes == USUAL_BYTES {
            pool.spare.append(&mut self.free);
        }
        if let Some(granted @ 1..) = self.granted {
            pool.granted -= granted;
            GRANT_ENDED.notify_all();
        }
    }
}

/// A mapping that ends in a stack.
pub struct Stack {
    pub start: usize,
    len: usize,
}

impl Stack {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let (len, flags) = (BENEATH_BYTES + bytes, libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE);
        // SAFETY: the system picks the addresses, and the part that is opened is within them.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let stack = Self { start: start.expose_provenance(), len };
            open(stack.start + BENEATH_BYTES, bytes).map(|()| stack)
        }
    }

    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// Lets some of a stack's mapping be used.
///
/// # Safety
/// The addresses must be of a live [`Stack`].
pub unsafe fn open(start: usize, bytes: usize) -> io::Result<()> {
    const READ_AND_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the contract is the same.
    let status = unsafe { libc::mprotect(ptr::with_exposed_provenance_mut(start), bytes, READ_AND_WRITE) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

// SAFETY: both ends are aligned to pages, and the lowest part is a guard that is never opened.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.end()).expect("a mapping does not end at zero")
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.start).expect("a mapping does not start at zero")
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and nothing runs on it.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}
