//! The one table of live blocks. A pointer cannot own an allocation, so the table does, until the pointer is freed.
//!
//! A block is a C caller's or a PyTorch tensor's. To the functions of the one, a pointer of the other is unknown.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::ffi::{c_int, c_void};
use std::ptr;

use tidegate::__private::{
    Extent, GroupAllocation, QueuedWork, RawAllocation, Reuse, StreamSet, with_uncaptured_stream,
};
use tidegate::{Device, DeviceAddress, RawStream, Stream};

use crate::devices;
use crate::failure::{Failure, Result, Status};
use crate::table::{Ranged, Table};
use crate::tensor::{CaptureId, Extras, GroupId, Tensor, TorchStream};

/// A static is never dropped, so a free works however late in the exit it comes.
///
/// A forked child must not use it, since a thread that it lacks may hold a shard's lock.
pub static LIVE: Table<Block> = Table::new();

pub struct Block {
    memory: Memory,
    /// The other streams that use it.
    recorded: StreamSet,
    pub device: &'static Device,
    pub owner: Owner,
}

pub enum Memory {
    Cached(RawAllocation),
    /// These share a variant, since a third would make every block wider.
    Other(OtherMemory),
}

pub enum OtherMemory {
    /// Part of what one of PyTorch's private pools has.
    Pooled(Extent),
    Grouped(GroupId, Box<GroupAllocation>),
}

impl Memory {
    pub fn pooled(extent: Extent) -> Self {
        Self::Other(OtherMemory::Pooled(extent))
    }

    pub fn grouped(group: GroupId, allocation: GroupAllocation) -> Self {
        Self::Other(OtherMemory::Grouped(group, Box::new(allocation)))
    }

    #[inline]
    pub fn extent(&self) -> Extent {
        match self {
            Self::Cached(allocation) => allocation.extent(),
            Self::Other(OtherMemory::Pooled(extent)) => *extent,
            Self::Other(OtherMemory::Grouped(_, allocation)) => allocation.extent(),
        }
    }
}

pub enum Owner {
    C(Reuse),
    Torch(Tensor),
}

impl Block {
    /// Adds a new one to the table.
    #[inline(always)]
    pub fn insert(memory: Memory, device: &'static Device, owner: Owner) {
        LIVE.insert(Self { memory, recorded: StreamSet::default(), device, owner });
    }

    #[inline]
    pub fn extent(&self) -> Extent {
        self.memory.extent()
    }

    #[inline]
    pub fn is_pooled(&self) -> bool {
        matches!(self.memory, Memory::Other(OtherMemory::Pooled(_)))
    }

    /// The group that allocated it. That of a pool's block is in its segment's label instead.
    #[inline]
    pub fn group(&self) -> Option<GroupId> {
        if let Memory::Other(OtherMemory::Grouped(group, _)) = self.memory { Some(group) } else { None }
    }

    pub fn note_sent(&mut self) {
        if let Owner::Torch(tensor) = &mut self.owner {
            tensor.extras.get_or_insert_default().was_sent = true;
        }
    }

    pub fn was_sent(&self) -> bool {
        matches!(&self.owner, Owner::Torch(Tensor { extras: Some(extras), .. }) if extras.was_sent)
    }

    pub fn note_capture(&mut self, capture: CaptureId) {
        if let Owner::Torch(tensor) = &mut self.owner {
            tensor.extras.get_or_insert_default().capture = capture;
        }
    }

    /// The capture that it was allocated in.
    pub fn capture(&self) -> CaptureId {
        if let Owner::Torch(Tensor { extras: Some(extras), .. }) = &self.owner {
            extras.capture
        } else {
            CaptureId::default()
        }
    }

    #[inline]
    pub fn is_tensor(&self) -> bool {
        matches!(self.owner, Owner::Torch(_))
    }

    #[inline]
    fn is_from_c(&self) -> bool {
        matches!(self.owner, Owner::C(_))
    }

    /// Notes that `stream` uses it. For a tensor, `name` is PyTorch's name for that stream.
    pub fn record(&mut self, stream: &Stream, name: Option<TorchStream>) {
        match (&mut self.owner, &self.memory, name) {
            // Its own stream needs no record.
            (Owner::C(reuse), Memory::Cached(allocation), _) if allocation.belongs_to(stream, *reuse) => return,
            (Owner::Torch(tensor), _, Some(name)) => {
                if name.handle == tensor.stream && stream.device() == self.device {
                    return;
                }
                tensor.add_user(name);
            }
            _ => {}
        }
        self.recorded.insert(stream);
    }

    /// Frees one that has been taken out of the table, behind the work that its streams have now. Returns the work of its
    /// recorded streams if it has any, and a tensor's extras.
    #[inline(always)]
    pub fn free(self) -> (Option<QueuedWork>, Option<Box<Extras>>) {
        let Self { memory, recorded, device, owner } = self;
        match (memory, owner) {
            // The usual case from C, which has nothing to hand back.
            (Memory::Cached(allocation), Owner::C(reuse)) if recorded.is_empty() => {
                allocation.free(device, reuse, None);
                (None, None)
            }
            (memory, owner) => Self { memory, recorded, device, owner }.free_any(),
        }
    }

    #[inline(never)]
    fn free_any(self) -> (Option<QueuedWork>, Option<Box<Extras>>) {
        let recorded = (!self.recorded.is_empty()).then(|| self.recorded.work());
        let (reuse, extras) = match self.owner {
            Owner::C(reuse) => (reuse, None),
            Owner::Torch(tensor) => (Reuse::AsInPyTorch, tensor.extras),
        };
        match self.memory {
            Memory::Cached(allocation) => allocation.free(self.device, reuse, recorded.as_ref()),
            Memory::Other(OtherMemory::Grouped(_, allocation)) => allocation.free(self.device, recorded.as_ref()),
            Memory::Other(OtherMemory::Pooled(_)) => {}
        }
        (recorded, extras)
    }
}

impl Ranged for Block {
    #[inline]
    fn start(&self) -> u64 {
        self.extent().start.get()
    }

    /// PyTorch names a tensor only by its start, and gives no size to find it by, so the table has only its first byte.
    #[inline]
    fn length(&self) -> u64 {
        if self.is_tensor() { 1 } else { self.extent().bytes as u64 }
    }
}

/// A C caller's block that is ready on `stream`, or null for zero bytes.
///
/// # Safety
/// `stream` must be a live stream.
#[inline(always)]
pub unsafe fn allocate(bytes: usize, device: c_int, stream: *mut c_void, reuse: Reuse) -> Result<*mut c_void> {
    if bytes == 0 {
        return Ok(ptr::null_mut());
    }
    let device = devices::get(device)?;
    let allocate = |stream: &Stream| match RawAllocation::cached(stream, bytes, reuse) {
        Some(allocation) => Ok(hand_out(allocation, device, reuse)),
        None => RawAllocation::allocate(stream, bytes, reuse).map(|allocation| hand_out(allocation, device, reuse)),
    };
    // SAFETY: the caller gives a live stream.
    Ok(unsafe { with_uncaptured_stream(device, RawStream::from_ptr(stream), allocate) }?)
}

// Each path has a copy, since an allocation that could be from either would be passed through memory.
#[inline(always)]
fn hand_out(allocation: RawAllocation, device: &'static Device, reuse: Reuse) -> *mut c_void {
    let pointer = ptr::without_provenance_mut(allocation.extent().start.get() as usize);
    Block::insert(Memory::Cached(allocation), device, Owner::C(reuse));
    pointer
}

/// Frees a C caller's block.
#[inline]
pub fn free(block: *mut c_void, bytes: usize) -> Result<()> {
    if block.is_null() || devices::are_inherited() {
        return Ok(());
    }
    let address = address_of(block);
    let Some(block) = LIVE.remove(address.get(), bytes as u64, Block::is_from_c) else {
        return free_of_unknown_size(address);
    };
    block.free();
    Ok(())
}

#[cold]
fn free_of_unknown_size(address: DeviceAddress) -> Result<()> {
    let block = LIVE.search_and_remove(address.get(), Block::is_from_c);
    block.ok_or_else(|| Failure::unknown_pointer(address, "the start of"))?.free();
    Ok(())
}

/// Notes that `stream` uses the C caller's block that `pointer` points into.
///
/// # Safety
/// `stream` must be a live stream.
pub unsafe fn record_stream(pointer: *mut c_void, stream: *mut c_void) -> Result<()> {
    if pointer.is_null() {
        return Ok(());
    }
    devices::refuse_child()?;
    let address = address_of(pointer);
    let unknown = || Failure::unknown_pointer(address, "inside");
    let (home, anchor) = LIVE
        .with_covering(address.get(), Block::is_from_c, |block| (block.device, block.anchor()))
        .ok_or_else(unknown)?;
    let record_on = |device: &Device| {
        let record =
            |stream: &Stream| Ok(LIVE.with_covering(anchor, Block::is_from_c, |block| block.record(stream, None)));
        // SAFETY: the caller gives a live stream.
        unsafe { with_uncaptured_stream(device, RawStream::from_ptr(stream), record) }?.ok_or_else(unknown)
    };

    // The call names no device. The stream is nearly always on the block's, but a peer's may read it too.
    match record_on(home) {
        Err(failure) if failure.status == Status::InvalidArgument => {
            let mut peers = devices::opened().filter(|device| *device != home);
            peers.find_map(|peer| record_on(peer).ok()).ok_or(failure)
        }
        outcome => outcome,
    }
}

#[inline]
fn address_of(pointer: *mut c_void) -> DeviceAddress {
    DeviceAddress::new(pointer.addr() as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_fits_in_twelve_words() {
        assert!(size_of::<super::Block>() <= 96, "wider entries slow a program that has many blocks");
    }
}
