//! A block's `shared!` and dynamic memory, and the limits on their size.

use std::any::TypeId;
use std::mem;

use super::addresses::Memory;
use crate::backend::config::{Launch, MAX_SHARED_BYTES};
use crate::backend::position;
use crate::backend::report::{Finding, KernelBug, Site, SourceLine};

const MAX_STATIC_BYTES: usize = 48 << 10;

/// What is watched past the end of dynamic memory that is used by raw pointer: after each block, and after each thread has run.
const GUARD_BYTES: usize = MAX_SHARED_BYTES;
const NEAR_GUARD_BYTES: usize = 256;

/// Tells one `shared!` from another.
pub type Key = (u64, TypeId);

/// The size of all the `shared!`s that any block of a launch has reached.
#[derive(Default)]
pub struct StaticBytes {
    declared: Vec<Key>,
    pub total: usize,
}

impl StaticBytes {
    pub fn count(&mut self, key: Key, bytes: usize, site: Site, launch: &Launch<'_>) -> Finding {
        if !self.declared.contains(&key) {
            self.declared.push(key);
            self.total += bytes;
        }
        let (fixed, dynamic) = (self.total, launch.dynamic_shared_bytes);
        if fixed <= MAX_STATIC_BYTES && fixed + dynamic <= MAX_SHARED_BYTES {
            return Ok(());
        }
        let problem = format!(
            "it needs {fixed} static bytes and {dynamic} dynamic ones; a block can have {MAX_STATIC_BYTES} static bytes, \
             and {MAX_SHARED_BYTES} in all"
        );
        let report = KernelBug::TooMuchSharedMemory.report(problem, "use less, or move arrays to `shared::dynamic`");
        Err(report.with(position::running(), "asks for the last of it", SourceLine::of(site)))
    }
}

/// One block's. Each part is made when it is first asked for.
#[derive(Default)]
pub struct SharedMemory {
    declared: Vec<(Key, Memory)>,
    /// With the guard after it. It passes to the next block unless it has been lent as cells.
    dynamic: Option<Memory>,
    is_lent: bool,
    /// Whether this block has asked for the dynamic memory.
    is_used: bool,
    /// Whether the guard holds poison.
    is_guarded: bool,
}

impl SharedMemory {
    #[inline]
    pub fn find(&self, key: Key) -> Option<*mut u8> {
        self.declared.iter().find(|(known, _)| *known == key).map(|(_, memory)| memory.start)
    }

    pub fn declare(&mut self, key: Key, memory: Memory, poison: u8) -> *mut u8 {
        let start = memory.start;
        memory.fill(0..memory.bytes, poison);
        self.declared.push((key, memory));
        start
    }

    /// The start of the dynamic memory, and whether this is the block's first use of it.
    pub fn dynamic(&mut self, is_raw: bool, launch: &Launch<'_>) -> (*mut u8, bool) {
        let bytes = launch.dynamic_shared_bytes;
        assert!(bytes <= MAX_SHARED_BYTES, "the launch was checked");
        let memory = self.dynamic.get_or_insert_with(|| Memory::new(bytes + GUARD_BYTES, 1));
        let is_first = !mem::replace(&mut self.is_used, true);
        if is_first {
            memory.fill(0..bytes, launch.shared_poison);
        }
        if is_raw && !mem::replace(&mut self.is_guarded, true) {
            memory.fill(bytes..memory.bytes, launch.shared_poison);
        }
        self.is_lent |= !is_raw;
        (memory.start, is_first)
    }

    /// Looks for a write just past the dynamic memory, by the thread that has just run.
    #[inline(always)]
    pub fn check_after_thread(&self, launch: &Launch<'_>) -> Finding {
        if !self.is_guarded {
            return Ok(());
        }
        self.check_guard(NEAR_GUARD_BYTES, launch).map_err(|report| report.with(position::running(), "writes it", None))
    }

    /// Looks for a write anywhere in the guard, and gets ready for another block.
    pub fn end_block(&mut self, launch: &Launch<'_>) -> Finding {
        self.check_guard(GUARD_BYTES, launch)?;
        self.declared.clear();
        self.is_used = false;
        if mem::take(&mut self.is_lent) {
            (self.dynamic, self.is_guarded) = (None, false);
        }
        Ok(())
    }

    fn check_guard(&self, len: usize, launch: &Launch<'_>) -> Finding {
        let Some(dynamic) = self.dynamic.as_ref().filter(|_| self.is_guarded) else { return Ok(()) };
        let Launch { dynamic_shared_bytes: bytes, shared_poison: poison, .. } = *launch;
        // SAFETY: the guard is a part of the memory, and no thread is running.
        let guard = unsafe { std::slice::from_raw_parts(dynamic.start.add(bytes), len) };
        if guard[0] == poison && guard[1..] == guard[..len - 1] {
            return Ok(());
        }
        let byte = bytes + guard.iter().take_while(|&&byte| byte == poison).count();
        let problem = format!("byte {byte} of dynamic shared memory is written, but a block has {bytes}");
        Err(KernelBug::OutOfBounds.report(problem, "check the index, and `LaunchConfig::with_shared_memory`"))
    }
}
