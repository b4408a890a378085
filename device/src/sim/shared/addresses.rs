//! Addresses for shared memory, none of which serves twice.
//!
//! `shared!` lends its cells for `'static`. They cannot leave their real thread, but a `thread_local!` can keep one past its
//! block. Such a reference then leads to memory that nothing else will ever have, and the checker knows it by its address.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{PoisonError, RwLock};
use std::{io, ptr};

const RESERVATION_BYTES: usize = 16 << 30;
/// One page table's worth, which is given back with it.
const CHUNK_BYTES: usize = 2 << 20;

/// Each stretch that has been reserved, up to where it has been handed out. None is ever unmapped.
static RESERVATIONS: RwLock<Vec<Range<usize>>> = RwLock::new(Vec::new());

thread_local! {
    /// This real thread's chunk, and how much of it has been handed out.
    static CURRENT: RefCell<Option<(Rc<Chunk>, usize)>> = const { RefCell::new(None) };
}

/// Some memory. Once this is dropped its contents may be lost, but it can still be read and written.
pub struct Memory {
    pub start: *mut u8,
    pub bytes: usize,
    _chunk: Rc<Chunk>,
}

/// The start of `CHUNK_BYTES`, to which it is aligned.
struct Chunk(*mut u8);

impl Memory {
    /// It is aligned to 16 bytes at least.
    pub fn new(bytes: usize, alignment: usize) -> Self {
        let alignment = alignment.max(16);
        assert!(bytes.max(alignment) <= CHUNK_BYTES, "shared memory needs too much alignment");
        CURRENT.with_borrow_mut(|current| {
            current.take_if(|(_, used)| used.next_multiple_of(alignment) + bytes > CHUNK_BYTES);
            let (chunk, used) = current.get_or_insert_with(|| (Rc::new(Chunk::new()), 0));
            let offset = used.next_multiple_of(alignment);
            *used = offset + bytes;
            Self { start: chunk.0.wrapping_add(offset), bytes, _chunk: chunk.clone() }
        })
    }

    pub fn fill(&self, part: Range<usize>, byte: u8) {
        assert!(part.start <= part.end && part.end <= self.bytes);
        // SAFETY: the bytes are in the memory, which is only ever reached as cells or by raw pointer.
        unsafe { self.start.add(part.start).write_bytes(byte, part.len()) };
    }
}

/// Whether `address` is, or ever was, in some block's shared memory.
pub fn is_shared(address: usize) -> bool {
    RESERVATIONS.read().unwrap_or_else(PoisonError::into_inner).iter().any(|used| used.contains(&address))
}

impl Chunk {
    fn new() -> Self {
        let mut reservations = RESERVATIONS.write().unwrap_or_else(PoisonError::into_inner);
        if reservations.last().is_none_or(|used| used.len() + 2 * CHUNK_BYTES > RESERVATION_BYTES) {
            // SAFETY: the system picks the addresses.
            let start = unsafe { map(ptr::null_mut(), RESERVATION_BYTES, libc::PROT_NONE) };
            let start = start.expect("the host has no addresses for shared memory").next_multiple_of(CHUNK_BYTES);
            reservations.push(start..start);
        }
        let used = reservations.last_mut().expect("there is one now");
        let chunk = Self(ptr::with_exposed_provenance_mut(used.end));
        used.end += CHUNK_BYTES;
        chunk.clear().expect("the host has no room for shared memory");
        chunk
    }

    fn clear(&self) -> io::Result<usize> {
        // SAFETY: the addresses are this chunk's. Any reference to them is to a cell, on this real thread.
        unsafe { map(self.0, CHUNK_BYTES, libc::PROT_READ | libc::PROT_WRITE) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        _ = self.clear();
    }
}

/// Maps zeros, which take no memory until they are written.
///
/// # Safety
/// Unless it is null, `at` must begin `bytes` that may be replaced.
unsafe fn map(at: *mut u8, bytes: usize, protection: libc::c_int) -> io::Result<usize> {
    let flags =
        libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE | if at.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: the contract is the same.
    let start = unsafe { libc::mmap(at.cast(), bytes, protection, flags, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start.expose_provenance()) }
}
