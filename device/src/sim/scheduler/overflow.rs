//! A simulated thread that runs out of stack.
//!
//! The fault opens the stack's first reserve, and the thread goes on to its next step, where it can be unwound safely. Only a thread
//! that uses up that reserve with no step is stranded: suspended for good. The last reserve is for one that cannot be: it is
//! already unwinding, or it must first get out of the C library, where it may hold the lock of `malloc`.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use super::coroutine;
use super::stack::{self, FIRST_RESERVE_BYTES, GUARD_BYTES, LAST_RESERVE_BYTES, Stack};
use crate::backend::position;
use crate::backend::report::{Finding, KernelBug, KernelReport, advice};

const SIGNAL_STACK_BYTES: usize = 64 << 10;

/// macOS gives the second for a fault, and a single step gives the third.
const SIGNALS: [c_int; 3] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGTRAP];

/// What handled each of them before.
static EARLIER: OnceLock<[libc::sigaction; 3]> = OnceLock::new();

thread_local! {
    /// An [`Overflow`]. It is atomic only against this thread's signal handler, so it needs no ordering.
    static STATE: AtomicU8 = const { AtomicU8::new(Overflow::None as u8) };
    static SIGNAL_STACK: Option<SignalStack> = SignalStack::unless_there_is_one();
}

#[derive(Clone, Copy)]
enum Overflow {
    None,
    IntoReserve,
    /// The thread takes one instruction at a time, until it can be stranded.
    Stepping,
    /// It has been suspended from the signal handler, and can be neither resumed nor unwound.
    Stranded,
}

impl Overflow {
    #[inline]
    fn is_current(self) -> bool {
        STATE.with(|current| current.load(Relaxed)) == self as u8
    }

    fn note(self) {
        STATE.with(|current| current.store(self as u8, Relaxed));
    }
}

/// Readies this real thread for a launch.
pub fn prepare() {
    EARLIER.get_or_init(|| SIGNALS.map(install_handler));
    // A thread that is ending may have given up its own already.
    _ = SIGNAL_STACK.try_with(|_| ());
    Overflow::None.note();
}

/// Fails if the running thread has overflowed. `asked_bytes` is the stack that its kernel asks for.
#[inline(always)]
pub fn check(asked_bytes: usize) -> Finding {
    if Overflow::None.is_current() { Ok(()) } else { Err(report(asked_bytes)) }
}

#[inline(always)]
pub fn is_stranded() -> bool {
    Overflow::Stranded.is_current()
}

#[cold]
pub fn report(asked_bytes: usize) -> Box<KernelReport> {
    let problem = format!("a thread needs more than {} KiB", stack::size_for(asked_bytes) >> 10);
    KernelBug::StackOverflow.report(problem, advice::STACK).with(position::running(), "runs out", None)
}

/// Returns the one that it replaces.
fn install_handler(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are an action with no flags and an empty mask, and the handler has the form that its flags say.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        ours.sa_sigaction = on_signal as *const () as usize;
        // The handler may never return, so the signal must not be left blocked.
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        libc::sigaction(signal, &ours, &mut earlier);
        earlier
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    const LAST: usize = GUARD_BYTES;
    const FIRST: usize = LAST + LAST_RESERVE_BYTES;
    // SAFETY: the system gives the information and the context, and the stack that is running is alive.
    unsafe {
        let Some(start) = coroutine::running_stack() else { return pass_on(signal, info, context) };
        let offset = (*info).si_addr().addr().wrapping_sub(start);
        if (FIRST..FIRST + FIRST_RESERVE_BYTES).contains(&offset)
            && stack::open(start + FIRST, FIRST_RESERVE_BYTES).is_ok()
        {
            Overflow::IntoReserve.note();
        } else if signal == libc::SIGTRAP && Overflow::Stepping.is_current()
            || (LAST..FIRST).contains(&offset) && stack::open(start + LAST, LAST_RESERVE_BYTES).is_ok()
        {
            Overflow::Stepping.note();
            if !std::thread::panicking() && !step_within_c_library(context) {
                Overflow::Stranded.note();
                coroutine::suspend();
            }
        } else {
            pass_on(signal, info, context);
        }
    }
}

/// Returns whether the thread is in the library that has `malloc`, and if so has the processor trap after its next instruction.
///
/// # Safety
/// `context` must be a signal handler's.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
unsafe fn step_within_c_library(context: *mut c_void) -> bool {
    const TRAP_FLAG: i64 = 1 << 8;
    // SAFETY: the caller gives the context, and the other pointer is to a local.
    unsafe {
        let library_of = |code: usize| {
            let mut found: libc::Dl_info = mem::zeroed();
            libc::dladdr(ptr::without_provenance(code), &mut found);
            found.dli_fbase
        };
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let running = library_of(registers[libc::REG_RIP as usize] as usize);
        let c_library = library_of(libc::malloc as *const () as usize);
        let ours = library_of(prepare as *const () as usize);
        let (is_within, flags) = (running == c_library && running != ours, &mut registers[libc::REG_EFL as usize]);
        *flags = if is_within { *flags | TRAP_FLAG } else { *flags & !TRAP_FLAG };
        is_within
    }
}

/// Only x86-64 lets a program step itself.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
unsafe fn step_within_c_library(_: *mut c_void) -> bool {
    false
}

/// Does what would have been done without our handler.
///
/// # Safety
/// The arguments must be the handler's.
unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // Until they are known, a fault simply comes again.
    let Some((earlier, _)) = EARLIER.get().and_then(|all| all.iter().zip(SIGNALS).find(|&(_, its)| its == signal))
    else {
        return;
    };
    // SAFETY: the earlier handler is called in the form that its flags say.
    unsafe {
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
    _memory: Stack,
}

impl SignalStack {
    fn unless_there_is_one() -> Option<Self> {
        // SAFETY: the pointers are to locals, and the memory is kept for as long as it is this thread's signal stack.
        unsafe {
            let mut setting: libc::stack_t = mem::zeroed();
            libc::sigaltstack(ptr::null(), &mut setting);
            (setting.ss_flags & libc::SS_DISABLE != 0).then_some(())?;
            let memory = Stack::new(SIGNAL_STACK_BYTES).ok()?;
            setting.ss_sp = ptr::with_exposed_provenance_mut(memory.end() - SIGNAL_STACK_BYTES);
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
