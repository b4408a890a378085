//! The blocks that C callers hold: each is kept here until its pointer is freed.

use std::ffi::{c_int, c_void};
use std::ptr;

use tidegate::__private::{BarePiece, Reuse, Streams};
use tidegate::{Device, DeviceAddress, Error, RawStream, Stream};

use crate::devices;
use crate::failure::{Failure, Result, Status};
use crate::table::{Ranged, Table};

/// A static is never dropped, so a free finds it whole however late in the exit it comes.
///
/// A forked child keeps out, since a shard may be held by a thread that it lacks.
static LIVE: Table<Block> = Table::new();

struct Block {
    piece: BarePiece,
    recorded: Streams,
    device: &'static Device,
}

impl Block {
    fn record(&mut self, stream: &Stream) {
        if !self.piece.belongs_to(stream) {
            self.recorded.insert(stream);
        }
    }
}

impl Ranged for Block {
    #[inline]
    fn start(&self) -> u64 {
        self.piece.extent().start.get()
    }

    #[inline]
    fn length(&self) -> u64 {
        self.piece.extent().bytes as u64
    }
}

/// A block that is ready on `stream`, or null for zero bytes.
///
/// # Safety
/// `stream` must be a live stream.
#[inline(always)]
pub unsafe fn allocate(bytes: usize, device: c_int, stream: *mut c_void, reuse: Reuse) -> Result<*mut c_void> {
    if bytes == 0 {
        return Ok(ptr::null_mut());
    }
    let device = devices::get(device)?;
    let allocate = |stream: &Stream| match BarePiece::cached(stream, bytes, reuse) {
        Some(piece) => Ok(enter(piece, device)),
        None => BarePiece::allocate(stream, bytes, reuse).map(|piece| enter(piece, device)),
    };
    // SAFETY: the caller gives a live stream.
    Ok(unsafe { device.with_foreign_stream(RawStream::from_ptr(stream), allocate) }?)
}

// Each path has a copy, since a piece that could be from either would be passed through memory.
#[inline(always)]
fn enter(piece: BarePiece, device: &'static Device) -> *mut c_void {
    let block = ptr::without_provenance_mut(piece.extent().start.get() as usize);
    LIVE.insert(Block { piece, recorded: Streams::default(), device });
    block
}

/// Frees a block, behind the work that its streams have now.
#[inline]
pub fn free(block: *mut c_void, bytes: usize) -> Result<()> {
    if block.is_null() || devices::are_inherited() {
        return Ok(());
    }
    let address = address_of(block);
    let Some(Block { piece, recorded, device }) = LIVE.remove(address.get(), bytes as u64) else {
        return Err(Failure::unknown_pointer(address, "the start of"));
    };
    piece.free(device, &recorded);
    Ok(())
}

/// Notes that `stream` uses the block that `pointer` points into.
///
/// # Safety
/// `stream` must be a live stream.
pub unsafe fn record_stream(pointer: *mut c_void, stream: *mut c_void) -> Result<()> {
    if pointer.is_null() {
        return Ok(());
    }
    if devices::are_inherited() {
        return Err(Error::Forked.into());
    }
    let address = address_of(pointer);
    let unknown = || Failure::unknown_pointer(address, "inside");
    let (home, anchor) =
        LIVE.with_covering(address.get(), |block| (block.device, block.anchor())).ok_or_else(unknown)?;
    let record_on = |device: &Device| {
        let record = |stream: &Stream| Ok(LIVE.with_covering(anchor, |block| block.record(stream)));
        // SAFETY: the caller gives a live stream.
        unsafe { device.with_foreign_stream(RawStream::from_ptr(stream), record) }?.ok_or_else(unknown)
    };

    // The call names no device. The stream is nearly always on the block's, but a peer's may read it too.
    match record_on(home) {
        Err(refusal) if refusal.status == Status::InvalidArgument => {
            let mut peers = devices::opened().filter(|device| *device != home);
            peers.find_map(|peer| record_on(peer).ok()).ok_or(refusal)
        }
        outcome => outcome,
    }
}

#[inline]
fn address_of(pointer: *mut c_void) -> DeviceAddress {
    DeviceAddress::new(pointer.addr() as u64)
}
