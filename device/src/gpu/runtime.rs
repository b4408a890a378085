//! What a whole program needs and a kernel crate should not have to write: a panic handler, a heap and printing.

use core::alloc::{GlobalAlloc, Layout};
use core::arch::{asm, nvptx};
use core::fmt::{self, Write};
use core::panic::{Location, PanicInfo};
use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::registers::{block_idx, thread_idx, trap};
use crate::atomic::{Atomic, Scope, fence};
use crate::panic_record::PanicRecord;

/// The address of the device's [`PanicRecord`], which tidegate sets when it loads the module. Any other loader
/// leaves it null, and sees only the trap.
#[unsafe(export_name = "tidegate_panic_record")]
static RECORD: Atomic<u64> = Atomic::new(0);

/// The message is left out, so that no kernel carries the code and the stack frame that would format it.
#[panic_handler]
#[optimize(size)]
fn panic(info: &PanicInfo<'_>) -> ! {
    fail(info.location())
}

/// `tidegate-build` has each recursive function call this when its thread's stack has run out.
#[unsafe(no_mangle)]
#[optimize(size)]
extern "C" fn tidegate_stack_overflow() -> ! {
    fail(None)
}

/// Leaves the record of a panic at `place`, or with none, of an overflow, and ends the launch.
#[inline(always)]
fn fail(place: Option<&Location<'_>>) -> ! {
    // Of this module's threads, one goes on. The rest leave, since a trap of theirs would cut it short.
    const TAKEN: u64 = 1;
    let record = match RECORD.swap(TAKEN, Relaxed) {
        0 => trap(),
        // SAFETY: the instruction ends this thread.
        TAKEN => unsafe { asm!("exit;", options(noreturn)) },
        address => address as *mut PanicRecord,
    };
    // SAFETY: the host keeps the record mapped, and only the thread that claims it writes the rest.
    unsafe {
        if Atomic::<u32>::from_ptr(&raw mut (*record).is_claimed).swap(1, Relaxed) == 0 {
            ((*record).block, (*record).thread) = (block_idx(), thread_idx());
            copy_text(kernel_name(), usize::MAX, &raw mut (*record).kernel);
            let (file, line) = place.map_or(("", PanicRecord::STACK_OVERFLOW), |place| (place.file(), place.line()));
            let skipped = file.len().saturating_sub(size_of_val(&(*record).file));
            copy_text(file.as_ptr().add(skipped), file.len() - skipped, &raw mut (*record).file);
            fence(SeqCst, Scope::System);
            (&raw mut (*record).line).write_volatile(line);
            fence(SeqCst, Scope::System);
        }
    }
    trap()
}

/// A C string. `tidegate-build` gives each entry its own copy of the code that leads here, with its name.
#[inline(always)]
fn kernel_name() -> *const u8 {
    let name;
    // SAFETY: this only takes an address.
    unsafe { asm!("cvta.global.u64 {}, tidegate_kernel_name;", out(reg64) name, options(pure, nomem)) };
    name
}

/// Copies up to a zero, to `len` bytes, or to the end of `to`. Volatile, so that it stays a loop.
#[inline(always)]
unsafe fn copy_text<const N: usize>(from: *const u8, len: usize, to: *mut [u8; N]) {
    // SAFETY: the caller gives bytes that are readable as far as this goes, and a writable array.
    let bytes = (0..len.min(N)).map(|index| (index, unsafe { from.add(index).read_volatile() }));
    for (index, byte) in bytes.take_while(|&(_, byte)| byte != 0) {
        // SAFETY: as above.
        unsafe { to.cast::<u8>().add(index).write_volatile(byte) };
    }
}

/// The driver's heap for kernels, which has 8 MiB unless the host has asked for more.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: `malloc` gives memory that nothing else has, aligned to 16 bytes. A request for more has room to be aligned
// within it, after a word that leads back to its start.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let slack = if layout.align() > 16 { layout.align() } else { 0 };
        // An atomic on one or two bytes works on the whole word around them.
        let bytes = layout.size().next_multiple_of(4) + slack;
        // SAFETY: as above.
        unsafe {
            let start = nvptx::malloc(bytes).cast::<u8>();
            if slack == 0 || start.is_null() {
                return start;
            }
            let aligned = start.add(slack - start.addr() % slack);
            aligned.cast::<*mut u8>().sub(1).write(start);
            aligned
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { nvptx::free(if layout.align() > 16 { memory.cast::<*mut u8>().sub(1).read() } else { memory }.cast()) }
    }
}

/// Prints to the host's standard output, once the host next waits for the launch.
#[doc(hidden)]
#[macro_export]
macro_rules! __print {
    ($($format:tt)*) => { $crate::__private::print(::core::format_args!($($format)*)) };
}

/// As `print!`, and ends the line.
#[doc(hidden)]
#[macro_export]
macro_rules! __println {
    () => { $crate::__print!("\n") };
    ($($format:tt)*) => { $crate::__print!("{}\n", ::core::format_args!($($format)*)) };
}

/// Prints in pieces of up to 255 bytes, between which other threads' text can come.
#[inline(never)]
pub fn print(text: fmt::Arguments<'_>) {
    let mut piece = Piece { bytes: [0; 256], len: 0 };
    _ = piece.write_fmt(text);
    piece.flush();
}

struct Piece {
    bytes: [u8; 256],
    len: usize,
}

impl Piece {
    fn flush(&mut self) {
        self.bytes[core::mem::take(&mut self.len)] = 0;
        let arguments = [self.bytes.as_ptr()];
        // SAFETY: the format takes one C string, which the driver copies during the call.
        unsafe { nvptx::vprintf(c"%s".as_ptr().cast(), ptr::from_ref(&arguments).cast()) };
    }
}

impl Write for Piece {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.len == self.bytes.len() - 1 {
                self.flush();
            }
            self.bytes[self.len] = byte;
            self.len += 1;
        }
        Ok(())
    }
}
