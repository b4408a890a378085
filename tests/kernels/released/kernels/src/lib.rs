//! A user's kernels. Built for the GPU, this crate is `kernels.ptx`. Built for the host, it is their
//! simulated bodies.

#![cfg_attr(target_arch = "nvptx64", no_std, feature(abi_ptx))]

use tidegate_device::arch;

/// The function `x * slope + intercept`. A struct that is passed by value is `repr(C)`, with no padding.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(bytemuck::Pod, bytemuck::Zeroable))]
#[repr(C)]
pub struct Line {
    /// What `x` is multiplied by.
    pub slope: f32,
    /// What is then added.
    pub intercept: f32,
}

/// Sets each `y` to `line` of its `x`, as far as the shorter goes.
///
/// # Safety
/// `x` must be readable and `y` writable for their lengths, and the launch one-dimensional.
pub unsafe fn apply_line(x: *const f32, x_len: usize, y: *mut f32, y_len: usize, line: Line) {
    let index = arch::index_1d();
    if index < x_len.min(y_len) {
        // SAFETY: the index is within both, and no other thread has it.
        unsafe { y.add(index).write(x.add(index).read() * line.slope + line.intercept) };
    }
}

/// Sets page `to` of a paged cache to the sum of the pages that `table` lists.
///
/// # Safety
/// `table` must be readable for its length. The pages that it lists must be readable, and page `to` writable
/// and not among them. The launch must be one-dimensional.
pub unsafe fn sum_pages(cache: *mut f32, page_len: usize, table: *const u32, table_len: usize, to: u32) {
    let index = arch::index_1d();
    if index < page_len {
        let element = |page: u32| cache.wrapping_add(page as usize * page_len + index);
        // SAFETY: the caller gives the table and the pages, and no other thread has this index.
        unsafe { element(to).write((0..table_len).map(|entry| element(table.add(entry).read()).read()).sum()) };
    }
}

/// Reverses `words` by way of shared memory. Its threads wait for one another, so it exists on the GPU only.
///
/// # Safety
/// `words` must be writable for `len`, and the launch one one-dimensional block with as much shared memory.
#[cfg(target_arch = "nvptx64")]
pub unsafe fn reverse(words: *mut u32, len: usize) {
    let shared = arch::dynamic_shared_mem::<u32>();
    let share = (arch::index_1d()..len).step_by(arch::thread_count_1d());
    // SAFETY: the indices are within both, each has one writer, and the whole block reaches the barrier, which
    // parts the writes to shared memory from the reads.
    unsafe {
        share.clone().for_each(|index| shared.add(index).write(words.add(index).read()));
        arch::sync_threads();
        share.for_each(|index| words.add(index).write(shared.add(len - 1 - index).read()));
    }
}

/// What the GPU build adds: an entry point for each kernel, and a panic handler.
#[cfg(target_arch = "nvptx64")]
mod entries {
    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn apply_line(
        x: *const f32,
        x_len: usize,
        y: *mut f32,
        y_len: usize,
        line: crate::Line,
    ) {
        // SAFETY: whoever binds the entry point keeps the kernel's contract.
        unsafe { crate::apply_line(x, x_len, y, y_len, line) }
    }

    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn sum_pages(cache: *mut f32, page_len: usize, table: *const u32, len: usize, to: u32) {
        // SAFETY: whoever binds the entry point keeps the kernel's contract.
        unsafe { crate::sum_pages(cache, page_len, table, len, to) }
    }

    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn reverse(words: *mut u32, len: usize) {
        // SAFETY: whoever binds the entry point keeps the kernel's contract.
        unsafe { crate::reverse(words, len) }
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
        tidegate_device::arch::trap()
    }
}
