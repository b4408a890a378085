//! Asking for shared memory.

use std::any::TypeId;
use std::panic::Location;

use crate::backend::config::MAX_SHARED_BYTES;
use crate::backend::run::{self, Run};
use crate::backend::shared::{Key, Memory, is_in_static, is_shared};
use crate::ptr::AddressSpace;
use crate::shared::Cells;

#[inline]
#[track_caller]
pub fn static_shared<C: Cells, const SITE: u64>() -> *mut C {
    let key = (SITE, TypeId::of::<C>());
    match run::with(|run| run.block.shared.find(key)) {
        Some(Some(start)) => start.cast(),
        _ => declare(key, size_of::<C>(), align_of::<C>(), C::ELEMENT_BYTES).cast(),
    }
}

#[cold]
#[track_caller]
fn declare(key: Key, bytes: usize, alignment: usize, element_bytes: usize) -> *mut u8 {
    let site = Location::caller();
    let start = run::check(|run| {
        run.static_bytes.count(key, bytes, site, run.launch)?;
        let start = run.block.shared.declare(key, Memory::new(bytes, alignment), run.launch.shared_poison);
        run.checker.add_shared(Some(site), start, bytes, element_bytes);
        Ok(start)
    });
    or_unused_memory(start, bytes, alignment)
}

/// It is asked for as cells of `element_bytes`, or with none, as a raw pointer.
#[track_caller]
pub fn dynamic_shared(element_bytes: Option<usize>) -> *mut u8 {
    or_unused_memory(run::with(|run| run.dynamic_shared(element_bytes)), MAX_SHARED_BYTES, 1)
}

impl Run<'_> {
    pub(super) fn dynamic_shared(&mut self, element_bytes: Option<usize>) -> *mut u8 {
        let (start, is_first) = self.block.shared.dynamic(element_bytes.is_none(), self.launch);
        if is_first {
            self.checker.add_shared(None, start, self.launch.dynamic_shared_bytes, element_bytes.unwrap_or(1));
        }
        if element_bytes.is_none() {
            self.checker.assume_written(start);
        }
        start
    }
}

/// Destructors that run after a bug get memory that nothing else has.
#[track_caller]
fn or_unused_memory(start: Option<*mut u8>, bytes: usize, alignment: usize) -> *mut u8 {
    assert!(start.is_some() || std::thread::panicking(), "only a `#[kernel]` that has been launched has shared memory");
    start.unwrap_or_else(|| Memory::new(bytes, alignment).start)
}

pub fn dynamic_shared_bytes() -> u32 {
    // A destructor that runs after a bug must find its index in bounds.
    let outside = || if std::thread::panicking() { MAX_SHARED_BYTES } else { 0 };
    run::with(|run| run.launch.dynamic_shared_bytes).unwrap_or_else(outside) as u32
}

pub fn total_shared_bytes() -> u32 {
    run::with(|run| run.static_bytes.total as u32).unwrap_or(0) + dynamic_shared_bytes()
}

pub fn is_in(pointer: *const u8, space: AddressSpace) -> bool {
    let is_shared = is_shared(pointer.addr()) || is_in_static(pointer.addr());
    space == if is_shared { AddressSpace::Shared } else { AddressSpace::Global }
}
