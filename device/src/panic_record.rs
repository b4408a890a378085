//! Where a kernel on a GPU records its panic.

/// It lies in host memory, which can still be read after the fault that ends the launch. All zeros is no panic.
#[derive(Debug)]
#[repr(C)]
pub struct PanicRecord {
    /// Set by the one thread that writes the rest.
    pub is_claimed: u32,
    /// Written last. It is never zero in a whole record.
    pub line: u32,
    /// The block of the thread that panicked.
    pub block: [u32; 3],
    /// Its place in that block.
    pub thread: [u32; 3],
    /// The entry's name, padded with zeros.
    pub kernel: [u8; 512],
    /// The end of the file's path, padded with zeros.
    pub file: [u8; 512],
}

impl PanicRecord {
    /// The variable of a module that the host sets to the record's address.
    pub const VARIABLE: &core::ffi::CStr = c"tidegate_panic_record";

    /// What stands for the line if the thread did not panic, but ran out of stack.
    pub const STACK_OVERFLOW: u32 = u32::MAX;
}
