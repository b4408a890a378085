//! A block's shared memory, in its three forms: `shared!`, dynamic, and plain statics.

use std::any::TypeId;
use std::panic::Location;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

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

/// Static memory, dynamic memory, and the guard. The first has room to align each part.
const DYNAMIC_START: usize = 4 * MAX_STATIC_BYTES;
const ARENA_BYTES: usize = DYNAMIC_START + MAX_SHARED_BYTES + GUARD_BYTES;

/// Arenas are never freed, since `shared!` lends them for `'static`.
static SPARE_ARENAS: Mutex<Vec<Arena>> = Mutex::new(Vec::new());

struct Arena(NonNull<u8>);

// SAFETY: it is plain memory, which one launch has at a time, unless a kernel hands an atomic of it to
// another thread of the host. Nothing prevents that.
unsafe impl Send for Arena {}

/// An `#[address_space(shared)]` static. On the host it is one for the whole process.
#[derive(Debug)]
pub struct PlainStatic(*mut [u8]);

// SAFETY: it is written only under `SharedMemory`'s lock.
unsafe impl Sync for PlainStatic {}

/// Every one in the program.
#[linkme::distributed_slice]
pub static PLAIN_STATICS: [PlainStatic];

impl PlainStatic {
    /// # Safety
    /// It must be a `static mut` that only kernels use, and only as they would shared memory.
    pub const unsafe fn mutable<T>(place: *mut T) -> Self {
        Self(std::ptr::slice_from_raw_parts_mut(place.cast(), size_of::<T>()))
    }

    /// One that safe code can use at any time, and so gets no poison.
    pub const fn immutable() -> Self {
        Self(std::ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0))
    }
}

pub struct SharedMemory {
    /// Taken on first use.
    arena: Option<Arena>,
    poison: u8,
    sites: Vec<((u64, TypeId), *mut u8)>,
    static_bytes: usize,
    /// Where the next site goes, which alignment can put beyond `static_bytes`.
    static_end: usize,
    dynamic_bytes: usize,
    dynamic_use: DynamicUse,
    /// Keeps other launches off the plain statics.
    statics: Option<MutexGuard<'static, ()>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DynamicUse {
    None,
    Cells,
    Raw,
}

impl SharedMemory {
    pub fn new(launch: &Launch<'_>) -> Self {
        static STATICS: Mutex<()> = Mutex::new(());
        assert!(launch.dynamic_shared_bytes <= MAX_SHARED_BYTES, "the launch was checked");
        let has_statics = launch.may_use_statics && !PLAIN_STATICS.is_empty();
        Self {
            arena: None,
            poison: launch.shared_poison,
            sites: Vec::new(),
            static_bytes: 0,
            static_end: 0,
            dynamic_bytes: launch.dynamic_shared_bytes,
            dynamic_use: DynamicUse::None,
            statics: has_statics.then(|| STATICS.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    pub fn begin_block(&mut self) {
        if self.arena.is_some() {
            self.fill(0, self.static_end);
            self.fill(DYNAMIC_START, self.dynamic_bytes);
        }
        for PlainStatic(bytes) in self.statics.iter().flat_map(|_| PLAIN_STATICS) {
            // SAFETY: the lock is held, no thread is running, and shared memory starts with any bytes.
            unsafe { bytes.cast::<u8>().write_bytes(self.poison, bytes.len()) };
        }
    }

    /// Looks for a write past the dynamic memory: just past it after a turn of `thread`, or further after a block.
    #[inline]
    pub fn check_end(&self, run: &Run<'_>, thread: Option<Thread>) -> Finding {
        let (Some(Arena(arena)), DynamicUse::Raw) = (&self.arena, self.dynamic_use) else { return Ok(()) };
        let len = if thread.is_some() { NEAR_GUARD_BYTES } else { GUARD_BYTES };
        // SAFETY: the guard is in the arena, and no thread is running.
        let guard = unsafe { std::slice::from_raw_parts(arena.as_ptr().add(DYNAMIC_START + self.dynamic_bytes), len) };
        if guard[0] == self.poison && guard[1..] == guard[..len - 1] {
            return Ok(());
        }
        let byte = self.dynamic_bytes + guard.iter().take_while(|&&byte| byte == self.poison).count();
        let problem =
            format!("byte {byte} of dynamic shared memory is written, but a block has {}", self.dynamic_bytes);
        let report =
            run.report(KernelBug::OutOfBounds, problem, "check the index, and `LaunchConfig::with_shared_memory`");
        Err(thread.into_iter().fold(report, |report, thread| report.with(run.identify(thread), "writes it", None)))
    }

    fn at(&mut self, offset: usize) -> *mut u8 {
        let spare = || SPARE_ARENAS.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let new = || Arena(NonNull::from(vec![0u128; ARENA_BYTES / 16].leak()).cast());
        self.arena.get_or_insert_with(|| spare().unwrap_or_else(new)).0.as_ptr().wrapping_add(offset)
    }

    fn fill(&mut self, offset: usize, bytes: usize) {
        assert!(offset + bytes <= ARENA_BYTES, "shared memory needs too much alignment");
        // SAFETY: the bytes are in the arena, and are only ever reached as cells or by raw pointer.
        unsafe { self.at(offset).write_bytes(self.poison, bytes) };
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if let Some(arena) = self.arena.take() {
            SPARE_ARENAS.lock().unwrap_or_else(PoisonError::into_inner).push(arena);
        }
    }
}

impl Run<'_> {
    #[cold]
    fn declare<C: Cells>(&self, key: (u64, TypeId), site: Site) -> *mut u8 {
        let mut shared = self.shared.borrow_mut();
        shared.static_bytes += size_of::<C>();
        let (fixed, dynamic) = (shared.static_bytes, shared.dynamic_bytes);
        if fixed > MAX_STATIC_BYTES || fixed + dynamic > MAX_SHARED_BYTES {
            let problem = format!(
                "it needs {fixed} static bytes and {dynamic} dynamic ones; a block can have {MAX_STATIC_BYTES} static \
                 bytes, and {MAX_SHARED_BYTES} in all"
            );
            let report =
                self.report(KernelBug::TooMuchSharedMemory, problem, "use less, or move arrays to `shared::dynamic`");
            self.stop(report.with(self.me(), "asks for the last of it", SourceLine::of(site)));
        }
        let end = shared.static_end;
        let offset = end + shared.at(end).align_offset(align_of::<C>().max(16));
        shared.static_end = offset + size_of::<C>();
        assert!(shared.static_end <= DYNAMIC_START, "shared memory needs too much alignment");
        shared.fill(offset, size_of::<C>());
        let start = shared.at(offset);
        shared.sites.push((key, start));
        let name = format!("the shared memory at {}:{}", site.file(), site.line());
        self.checker.borrow_mut().add_shared(name, start, size_of::<C>(), C::ELEMENT_BYTES);
        start
    }
}

const OUTSIDE: &str = "only a `#[kernel]` that has been launched has shared memory";

#[inline]
#[track_caller]
pub fn static_shared<C: Cells, const SITE: u64>() -> *mut C {
    let (key, site) = ((SITE, TypeId::of::<C>()), Location::caller());
    let start = Run::try_with(|run| {
        let known = run.shared.borrow().sites.iter().find(|(known, _)| *known == key).map(|&(_, start)| start);
        known.unwrap_or_else(|| run.declare::<C>(key, site))
    });
    start.expect(OUTSIDE).cast()
}

/// It is asked for as cells of `element_bytes`, or with none, as a raw pointer.
#[track_caller]
pub fn dynamic_shared(element_bytes: Option<usize>) -> *mut u8 {
    let start = Run::try_with(|run| {
        let mut shared = run.shared.borrow_mut();
        let (start, bytes) = (shared.at(DYNAMIC_START), shared.dynamic_bytes);
        if shared.dynamic_use == DynamicUse::None {
            shared.fill(DYNAMIC_START, bytes);
            shared.dynamic_use = DynamicUse::Cells;
            run.checker.borrow_mut().add_shared(
                "dynamic shared memory".into(),
                start,
                bytes,
                element_bytes.unwrap_or(1),
            );
        }
        if shared.dynamic_use == DynamicUse::Cells && element_bytes.is_none() {
            shared.fill(DYNAMIC_START + bytes, GUARD_BYTES);
            shared.dynamic_use = DynamicUse::Raw;
            run.checker.borrow_mut().assume_written(start);
        }
        start
    });
    start.expect(OUTSIDE)
}

pub fn dynamic_shared_bytes() -> u32 {
    Run::try_with(|run| run.launch.dynamic_shared_bytes as u32).unwrap_or(0)
}

pub fn total_shared_bytes() -> u32 {
    Run::try_with(|run| run.shared.borrow().static_bytes as u32).unwrap_or(0) + dynamic_shared_bytes()
}

pub fn is_in(pointer: *const u8, space: AddressSpace) -> bool {
    let is_within = |start: *mut u8, bytes: usize| pointer.addr().wrapping_sub(start.addr()) < bytes;
    let in_arena = |run: &Run<'_>| {
        run.shared.borrow().arena.as_ref().is_some_and(|arena| is_within(arena.0.as_ptr(), ARENA_BYTES))
    };
    let is_shared = Run::try_with(in_arena) == Some(true)
        || PLAIN_STATICS.iter().any(|PlainStatic(bytes)| is_within(bytes.cast(), bytes.len()));
    space == if is_shared { AddressSpace::Shared } else { AddressSpace::Global }
}
