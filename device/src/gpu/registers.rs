//! Special registers, and instructions that touch no memory.

use core::arch::{asm, nvptx};

use crate::paged::PageAccess;

macro_rules! positions {
    ($($name:ident: $x:ident $y:ident $z:ident;)*) => {$(
        #[inline(always)]
        pub fn $name() -> [u32; 3] {
            // SAFETY: reading a special register has no precondition.
            unsafe { [nvptx::$x(), nvptx::$y(), nvptx::$z()] }
        }
    )*};
}

positions! {
    thread_idx: _thread_idx_x _thread_idx_y _thread_idx_z;
    block_idx: _block_idx_x _block_idx_y _block_idx_z;
    block_dim: _block_dim_x _block_dim_y _block_dim_z;
    grid_dim: _grid_dim_x _grid_dim_y _grid_dim_z;
}

macro_rules! registers {
    ($($name:ident -> $type:ty: $instruction:literal, $class:ident, $options:tt;)*) => {$(
        #[inline(always)]
        pub fn $name() -> $type {
            let value;
            // SAFETY: reading a special register has no precondition.
            unsafe { asm!($instruction, out($class) value, options $options) };
            value
        }
    )*};
}

registers! {
    dynamic_shared_bytes -> u32: "mov.u32 {}, %dynamic_smem_size;", reg32, (pure, nomem);
    total_shared_bytes -> u32: "mov.u32 {}, %total_smem_size;", reg32, (pure, nomem);
    clock -> u64: "mov.u64 {}, %clock64;", reg64, ();
    global_timer -> u64: "mov.u64 {}, %globaltimer;", reg64, ();
}

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.read.ptx.sreg.laneid"]
    pub safe fn lane() -> u32;
}

#[inline(always)]
pub fn nanosleep(nanos: u32) {
    // SAFETY: the instruction only delays this thread.
    unsafe { asm!("nanosleep.u32 {};", in(reg32) nanos) };
}

#[inline(always)]
pub fn note_progress() {}

#[inline(always)]
pub fn breakpoint() {
    // SAFETY: the instruction only stops this thread.
    unsafe { asm!("brkpt;") };
}

#[inline(always)]
pub fn profiler_event(counter: u32) {
    macro_rules! one_of {
        ($($counter:literal)*) => {
            match counter {
                // SAFETY: the instruction only counts.
                $($counter => unsafe { asm!(concat!("pmevent ", $counter, ";")) },)*
                _ => {}
            }
        };
    }
    one_of!(0 1 2 3 4 5 6 7);
}

#[inline(always)]
pub fn trap() -> ! {
    // SAFETY: trapping has no precondition.
    unsafe { nvptx::trap() }
}

#[inline(always)]
#[track_caller]
pub fn unlisted_page(_page: usize, _needed: PageAccess) -> ! {
    panic!("the launch did not list the page")
}
