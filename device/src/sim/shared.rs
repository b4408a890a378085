//! A block's shared memory, in its three forms: `shared!`, dynamic, and plain statics.

use std::any::TypeId;
use std::panic::Location;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::addresses::{self, Memory};
use super::launch::{Finding, Launch, Run, Site};
use super::position::Thread;
use super::report::{KernelBug, SourceLine};
use crate::ptr::AddressSpace;
use crate::shared::Cells;

/// The most that a block can have in all, on the most generous card.
pub const MAX_SHARED_BYTES: usize = 227 << 10;
const MAX_STATIC_BYTES: usize = 48 << 10;

/// What memory holds before it is written. As any float it is a NaN, and as an index it is out of bounds.
pub const POISON: u8 = 0xff;

/// What is watched past the end of dynamic memory that is used by raw pointer: after each block, and each turn.
const GUARD_BYTES: usize = MAX_SHARED_BYTES;
const NEAR_GUARD_BYTES: usize = 256;

/// An `#[address_space(shared)]` static. On the host it is one for the whole process, so blocks take turns to have their
/// contents in it.
#[derive(Debug)]
pub struct PlainStatic(*mut [u8]);

// SAFETY: it is used only under the lock of `SharedLayout`.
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

/// Tells one `shared!` from another.
type Key = (u64, TypeId);

/// What is the same for all the blocks of a launch.
pub struct SharedLayout {
    /// The `shared!`s that any block has reached, and their size in all.
    declared: Vec<Key>,
    static_bytes: usize,
    /// Keeps other launches off the plain statics, if this one uses any.
    lock: Option<MutexGuard<'static, ()>>,
}

impl SharedLayout {
    pub fn new(launch: &Launch<'_>) -> Self {
        static STATICS: Mutex<()> = Mutex::new(());
        assert!(launch.dynamic_shared_bytes <= MAX_SHARED_BYTES, "the launch was checked");
        let has_statics = launch.may_use_statics && !PLAIN_STATICS.is_empty();
        let lock = has_statics.then(|| STATICS.lock().unwrap_or_else(PoisonError::into_inner));
        Self { declared: Vec::new(), static_bytes: 0, lock }
    }

    fn plain_statics(&self) -> impl Iterator<Item = *mut [u8]> {
        self.lock.iter().flat_map(|_| PLAIN_STATICS).map(|PlainStatic(bytes)| *bytes)
    }
}

/// One block's. Each part is made when it is first asked for.
#[derive(Default)]
pub struct SharedMemory {
    sites: Vec<(Key, Memory)>,
    /// With the guard after it. It passes to the next block unless it has been lent as cells.
    dynamic: Option<Memory>,
    is_lent: bool,
    is_used: bool,
    is_guarded: bool,
    /// What the plain statics held when the block last gave way, if it has.
    saved: Vec<u8>,
}

impl SharedMemory {
    pub fn enter_block(&self, run: &Run<'_>) {
        let mut saved = &self.saved[..];
        for bytes in run.shared_layout.borrow().plain_statics() {
            // SAFETY: the lock is held, no thread is running, and shared memory starts with any bytes.
            unsafe {
                match saved.split_off(..bytes.len()) {
                    Some(own) => bytes.cast::<u8>().copy_from_nonoverlapping(own.as_ptr(), own.len()),
                    None => bytes.cast::<u8>().write_bytes(run.launch.shared_poison, bytes.len()),
                }
            }
        }
    }

    pub fn leave_block(&mut self, run: &Run<'_>) {
        self.saved.clear();
        // SAFETY: the lock is held, and no thread is running.
        run.shared_layout.borrow().plain_statics().for_each(|bytes| self.saved.extend(unsafe { &*bytes }));
    }

    pub fn end_block(&mut self) {
        self.sites.clear();
        self.saved.clear();
        self.is_used = false;
        if std::mem::take(&mut self.is_lent) {
            (self.dynamic, self.is_guarded) = (None, false);
        }
    }

    /// Looks for a write past the dynamic memory: just past it after a turn of `thread`, or further after a block.
    #[inline(always)]
    pub fn check_end(&self, run: &Run<'_>, thread: Option<Thread>) -> Finding {
        let dynamic = self.dynamic.as_ref().filter(|_| self.is_guarded);
        dynamic.map_or(Ok(()), |dynamic| Self::check_guard(dynamic, run, thread))
    }

    fn check_guard(dynamic: &Memory, run: &Run<'_>, thread: Option<Thread>) -> Finding {
        let Launch { dynamic_shared_bytes: bytes, shared_poison: poison, .. } = *run.launch;
        let len = if thread.is_some() { NEAR_GUARD_BYTES } else { GUARD_BYTES };
        // SAFETY: the guard is a part of the memory, and no thread is running.
        let guard = unsafe { std::slice::from_raw_parts(dynamic.start.add(bytes), len) };
        if guard[0] == poison && guard[1..] == guard[..len - 1] {
            return Ok(());
        }
        let byte = bytes + guard.iter().take_while(|&&byte| byte == poison).count();
        let problem = format!("byte {byte} of dynamic shared memory is written, but a block has {bytes}");
        let report =
            run.report(KernelBug::OutOfBounds, problem, "check the index, and `LaunchConfig::with_shared_memory`");
        Err(thread.into_iter().fold(report, |report, thread| report.with(run.identify(thread), "writes it", None)))
    }
}

impl Run<'_> {
    #[cold]
    fn declare<C: Cells>(&self, key: Key, site: Site) -> *mut u8 {
        self.count_static_bytes(key, size_of::<C>(), site);
        let memory = Memory::new(size_of::<C>(), align_of::<C>().max(16));
        let start = self.poison(&memory, 0, memory.bytes);
        self.block().shared.borrow_mut().sites.push((key, memory));
        self.checker.borrow_mut().add_shared(Some(site), start, size_of::<C>(), C::ELEMENT_BYTES);
        start
    }

    fn count_static_bytes(&self, key: Key, bytes: usize, site: Site) {
        let mut layout = self.shared_layout.borrow_mut();
        if layout.declared.contains(&key) {
            return;
        }
        layout.declared.push(key);
        layout.static_bytes += bytes;
        let (fixed, dynamic) = (layout.static_bytes, self.launch.dynamic_shared_bytes);
        if fixed > MAX_STATIC_BYTES || fixed + dynamic > MAX_SHARED_BYTES {
            let problem = format!(
                "it needs {fixed} static bytes and {dynamic} dynamic ones; a block can have {MAX_STATIC_BYTES} static \
                 bytes, and {MAX_SHARED_BYTES} in all"
            );
            let report =
                self.report(KernelBug::TooMuchSharedMemory, problem, "use less, or move arrays to `shared::dynamic`");
            self.stop(report.with(self.me(), "asks for the last of it", SourceLine::of(site)));
        }
    }

    /// Fills a part of `memory`, and returns that part's start.
    fn poison(&self, memory: &Memory, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= memory.bytes);
        // SAFETY: the bytes are in the memory, which is only ever reached as cells or by raw pointer.
        unsafe {
            memory.start.add(offset).write_bytes(self.launch.shared_poison, bytes);
            memory.start.add(offset)
        }
    }
}

/// Destructors that run after a bug get memory that nothing else has.
#[cold]
#[track_caller]
fn outside_a_launch(bytes: usize, alignment: usize) -> *mut u8 {
    assert!(std::thread::panicking(), "only a `#[kernel]` that has been launched has shared memory");
    Memory::new(bytes, alignment.max(16)).start
}

#[inline]
#[track_caller]
pub fn static_shared<C: Cells, const SITE: u64>() -> *mut C {
    let (key, site) = ((SITE, TypeId::of::<C>()), Location::caller());
    let start = Run::try_with(|run| {
        let known = run.block().shared.borrow().sites.iter().find(|(known, _)| *known == key).map(|(_, it)| it.start);
        known.unwrap_or_else(|| run.declare::<C>(key, site))
    });
    match start {
        Some(start) => start.cast(),
        None => outside_a_launch(size_of::<C>(), align_of::<C>()).cast(),
    }
}

/// It is asked for as cells of `element_bytes`, or with none, as a raw pointer.
#[track_caller]
pub fn dynamic_shared(element_bytes: Option<usize>) -> *mut u8 {
    let start = Run::try_with(|run| {
        let (SharedMemory { dynamic, is_lent, is_used, is_guarded, .. }, bytes) =
            (&mut *run.block().shared.borrow_mut(), run.launch.dynamic_shared_bytes);
        let memory = dynamic.get_or_insert_with(|| Memory::new(bytes + GUARD_BYTES, 16));
        if !std::mem::replace(is_used, true) {
            run.poison(memory, 0, bytes);
            run.checker.borrow_mut().add_shared(None, memory.start, bytes, element_bytes.unwrap_or(1));
        }
        *is_lent |= element_bytes.is_some();
        if element_bytes.is_none() {
            run.checker.borrow_mut().assume_written(memory.start);
            if !std::mem::replace(is_guarded, true) {
                run.poison(memory, bytes, GUARD_BYTES);
            }
        }
        memory.start
    });
    match start {
        Some(start) => start,
        None => outside_a_launch(MAX_SHARED_BYTES, 16),
    }
}

pub fn dynamic_shared_bytes() -> u32 {
    // A destructor that runs after a bug must find its index in bounds.
    let outside = || if std::thread::panicking() { MAX_SHARED_BYTES } else { 0 };
    Run::try_with(|run| run.launch.dynamic_shared_bytes).unwrap_or_else(outside) as u32
}

pub fn total_shared_bytes() -> u32 {
    Run::try_with(|run| run.shared_layout.borrow().static_bytes as u32).unwrap_or(0) + dynamic_shared_bytes()
}

/// Whether `address` is in a plain static.
pub fn is_in_static(address: usize) -> bool {
    PLAIN_STATICS.iter().any(|PlainStatic(bytes)| address.wrapping_sub(bytes.addr()) < bytes.len())
}

pub fn is_in(pointer: *const u8, space: AddressSpace) -> bool {
    let is_shared = addresses::is_shared(pointer.addr()) || is_in_static(pointer.addr());
    space == if is_shared { AddressSpace::Shared } else { AddressSpace::Global }
}
