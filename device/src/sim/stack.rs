//! The stacks of simulated threads, and their overflow.
//!
//! Beneath each stack lies a reserve that cannot be touched. A fault there opens the reserve and notes the overflow, and the
//! thread goes on to its next step, where it can be stopped safely: the fault itself may have come inside `malloc`. Only a thread
//! that uses up the reserve too is left where it stands.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, mem, ptr};

use corosensei::stack::{DefaultStack, Stack};

use super::launch::Run;

/// As much as a thread can have on a GPU, and room for the simulator's own calls. The host backs only what is touched.
const STACK_BYTES: usize = (512 + 32) << 10;
/// How much larger than a GPU's the host's frames may be, in a debug build.
const FRAME_RATIO: usize = 16;
const RESERVE_BYTES: usize = 4 << 20;
const SIGNAL_STACK_BYTES: usize = 64 << 10;

/// macOS gives the second.
const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

/// Stacks of the usual size that no launch is using.
static SPARE: Mutex<Vec<DefaultStack>> = Mutex::new(Vec::new());
/// The size of a page, and what handled each signal before.
static INSTALLED: OnceLock<(usize, [libc::sigaction; 2])> = OnceLock::new();

thread_local! {
    /// Where the mapping of the running thread's stack begins. Its first page is a guard, and the reserve follows.
    static RUNNING: Cell<Option<usize>> = const { Cell::new(None) };
    /// An [`Overflow`]. It is atomic only against this thread's signal handler, so it needs no ordering.
    static OVERFLOW: AtomicU8 = const { AtomicU8::new(Overflow::None as u8) };
    static SIGNAL_STACK: Option<SignalStack> = SignalStack::unless_there_is_one();
}

#[derive(Clone, Copy)]
pub enum Overflow {
    None,
    IntoReserve,
    /// The thread has been suspended from the signal handler, and can be neither resumed nor unwound.
    PastReserve,
}

impl Overflow {
    #[inline]
    pub fn is_current(self) -> bool {
        OVERFLOW.with(|current| current.load(Relaxed)) == self as u8
    }

    fn note(self) {
        OVERFLOW.with(|current| current.store(self as u8, Relaxed));
    }
}

/// Those of one launch that no thread is on.
pub struct Stacks {
    pub bytes: usize,
    free: Vec<DefaultStack>,
}

impl Stacks {
    /// For a kernel that asks for `extra_bytes` on a GPU.
    pub fn new(extra_bytes: usize) -> Self {
        INSTALLED.get_or_init(install_handler);
        // A thread that is ending may have given up its own already.
        _ = SIGNAL_STACK.try_with(|_| ());
        Overflow::None.note();
        Self { bytes: STACK_BYTES + extra_bytes * FRAME_RATIO, free: Vec::new() }
    }

    #[inline]
    pub fn take(&mut self) -> DefaultStack {
        let spare =
            || (self.bytes == STACK_BYTES).then(|| SPARE.lock().unwrap_or_else(PoisonError::into_inner).pop())?;
        self.free.pop().or_else(spare).unwrap_or_else(|| {
            with_reserve(self.bytes).expect("the host has no room for a thread's stack; see `vm.max_map_count`")
        })
    }

    /// Its reserve must be untouched.
    #[inline]
    pub fn give_back(&mut self, stack: DefaultStack) {
        self.free.push(stack);
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        RUNNING.set(None);
        if self.bytes == STACK_BYTES {
            SPARE.lock().unwrap_or_else(PoisonError::into_inner).append(&mut self.free);
        }
    }
}

/// Says that a thread is about to run on the stack that has this limit.
#[inline]
pub fn watch(limit: usize) {
    RUNNING.set(Some(limit));
}

fn with_reserve(bytes: usize) -> io::Result<DefaultStack> {
    let stack = DefaultStack::new(RESERVE_BYTES + bytes)?;
    // SAFETY: the stack is new.
    unsafe { protect_reserve(stack.limit().get(), libc::PROT_NONE) }.map(|()| stack)
}

/// # Safety
/// `limit` must be that of a live stack from [`with_reserve`], and nothing may be in a reserve that is being shut.
unsafe fn protect_reserve(limit: usize, protection: c_int) -> io::Result<()> {
    let page = INSTALLED.get().map_or(0, |&(page, _)| page);
    // SAFETY: the contract is the same.
    let status = unsafe { libc::mprotect(ptr::without_provenance_mut(limit + page), RESERVE_BYTES, protection) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn install_handler() -> (usize, [libc::sigaction; 2]) {
    // SAFETY: zeros are an action with no flags and an empty mask, and the handler has the form that its flags say.
    unsafe {
        let mut ours: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = on_fault as *const () as usize;
        // The handler may never return, so the signal must not be left blocked.
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        let earlier = SIGNALS.map(|signal| {
            let mut earlier = mem::zeroed();
            libc::sigaction(signal, &ours, &mut earlier);
            earlier
        });
        (libc::sysconf(libc::_SC_PAGESIZE) as usize, earlier)
    }
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // Until then, the fault simply comes again.
    let Some((page, earlier)) = INSTALLED.get() else { return };
    // SAFETY: the system gives the information, the stack that is watched is alive, and the earlier handler is called in the
    // form that its flags say.
    unsafe {
        if let Some(limit) = RUNNING.get() {
            let depth = (*info).si_addr().addr().wrapping_sub(limit);
            if depth < *page {
                Overflow::PastReserve.note();
                Run::try_with(|run| run.give_way());
            } else if depth < page + RESERVE_BYTES && protect_reserve(limit, libc::PROT_READ | libc::PROT_WRITE).is_ok()
            {
                return Overflow::IntoReserve.note();
            }
        }
        let earlier = &earlier[usize::from(signal != SIGNALS[0])];
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO == 0 => {
                mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal)
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                signal, info, context,
            ),
        }
    }
}

/// Where the handler runs. Rust's own threads mostly have one.
struct SignalStack {
    _memory: DefaultStack,
}

impl SignalStack {
    fn unless_there_is_one() -> Option<Self> {
        // SAFETY: the pointers are to locals, and the memory is kept for as long as it is this thread's signal stack.
        unsafe {
            let mut setting: libc::stack_t = mem::zeroed();
            libc::sigaltstack(ptr::null(), &mut setting);
            (setting.ss_flags & libc::SS_DISABLE != 0).then_some(())?;
            let memory = DefaultStack::new(SIGNAL_STACK_BYTES).ok()?;
            setting.ss_sp = ptr::without_provenance_mut(memory.base().get() - SIGNAL_STACK_BYTES);
            (setting.ss_size, setting.ss_flags) = (SIGNAL_STACK_BYTES, 0);
            libc::sigaltstack(&setting, ptr::null_mut());
            Some(Self { _memory: memory })
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: SIGNAL_STACK_BYTES };
        // SAFETY: the pointer is to a local.
        unsafe { libc::sigaltstack(&none, ptr::null_mut()) };
    }
}
