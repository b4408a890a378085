//! What affects or measures a whole process, and so runs again in a child; and what crosses between processes.

#[path = "../support/mod.rs"]
pub mod support;

#[expect(dead_code, reason = "no test here needs the peak")]
#[path = "../support/heap.rs"]
mod heap;

mod addresses;
mod descriptors;
mod endings;
mod ends;
mod forks;
mod inherited;
mod killing;
mod link_waits;
mod links;
mod listeners;
mod peers;
mod senders;
mod soak;
mod stopped;

/// Most of these tests sleep through a timeout of the link's, so they need more threads than a small machine has cores.
/// This runs before the harness reads its settings.
#[used]
#[unsafe(link_section = ".init_array")]
static RUN_MANY_AT_ONCE: extern "C" fn() = {
    extern "C" fn set_default() {
        // SAFETY: the process has no other thread yet, and both strings are constants.
        unsafe { libc::setenv(c"RUST_TEST_THREADS".as_ptr(), c"12".as_ptr(), 0) };
    }
    set_default
};
