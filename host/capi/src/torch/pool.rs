//! A private pool: memory that a graph's replays, or a `MemPool`'s user, keep to themselves.
//!
//! Like the pool of the library's own graphs, it takes pieces from the caching allocator as it needs them and cuts
//! them up. They are allocated on a stream that has no work, so growing asks nothing of a stream that is under capture.
//! A freed block serves only its own stream again, which needs no event, and so works under capture.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use tidegate::__private::{Extent, FreeRuns, GRANULE, SizeClass};
use tidegate::{Buffer, DeviceAddress, RawStream};

use crate::failure::{Failure, Result};
use crate::tensor::{GroupId, Object};

/// Which requests a free run serves. Neighbours of one kind merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub stream: RawStream,
    pub class: SizeClass,
    /// Set if no block may reach beyond this piece.
    pub piece: Option<DeviceAddress>,
    /// The group that its memory sleeps with.
    pub group: Option<GroupId>,
}

/// An allocator of the user's, such as NCCL's, that a pool's pieces come from in place of ours.
#[derive(Debug)]
#[repr(C)]
pub struct CustomAllocator {
    object: Object,
    /// Gives null if it fails.
    allocate: unsafe extern "C" fn(*const c_void, usize) -> DeviceAddress,
    free: unsafe extern "C" fn(*const c_void, DeviceAddress),
}

impl CustomAllocator {
    pub fn allocate(self: Arc<Self>, bytes: usize) -> Result<Piece> {
        // SAFETY: the adapter gave the function with the object.
        match unsafe { (self.allocate)(self.object.as_ptr(), bytes) } {
            DeviceAddress::NULL => {
                Err(Failure::out_of_memory(format!("the pool's own allocator did not give {bytes} bytes")))
            }
            start => Ok(Piece::Custom(CustomMemory { extent: Extent { start, bytes }, allocator: self })),
        }
    }
}

pub struct CustomMemory {
    extent: Extent,
    allocator: Arc<CustomAllocator>,
}

impl Drop for CustomMemory {
    fn drop(&mut self) {
        // SAFETY: the adapter gave the function with the object, which allocated this.
        unsafe { (self.allocator.free)(self.allocator.object.as_ptr(), self.extent.start) }
    }
}

/// Dropping it gives it back, which must be after its work.
pub enum Piece {
    Cached(Buffer<u8>),
    Custom(CustomMemory),
}

impl Piece {
    pub fn extent(&self) -> Extent {
        match self {
            Self::Cached(buffer) => Extent { start: buffer.address(), bytes: buffer.len() },
            Self::Custom(custom) => custom.extent,
        }
    }
}

#[derive(Default)]
pub struct Pool {
    /// The graphs, `MemPool`s and routes that have it. It keeps all its memory while there are any.
    pub users: usize,
    pub custom: Option<Arc<CustomAllocator>>,
    /// Whether each block is to have a piece to itself.
    pub no_split: bool,
    /// Whether other requests may have its free memory when there is no other.
    pub use_on_oom: bool,
    pub free: FreeRuns<Kind>,
    pieces: BTreeMap<DeviceAddress, Piece>,
}

impl Pool {
    /// It takes its pieces from the cache if `custom` has no object.
    pub fn new(custom: CustomAllocator) -> Self {
        Self { custom: custom.object.is_some().then(|| Arc::new(custom)), ..Self::default() }
    }

    /// The best fit among the runs that serve `stream` and `group`.
    pub fn take(&mut self, bytes: usize, stream: RawStream, group: Option<GroupId>) -> Option<(Extent, Kind)> {
        let serves =
            |&(_, kind): &(Extent, Kind)| kind.class == SizeClass::of(bytes) && self.serves(kind, stream, group);
        let (run, kind) = self.free.rising_from(bytes).find(serves)?;
        let taken = if self.no_split { run } else { Extent { bytes, ..run } };
        self.free.remove(taken);
        Some((taken, kind))
    }

    /// Takes `memory`, if it lies in one run that serves `stream` and `group`.
    pub fn take_at(&mut self, memory: Extent, stream: RawStream, group: Option<GroupId>) -> Option<(Extent, Kind)> {
        let (run, kind) = self.free.run_at(memory.start)?;
        let is_free = memory.end() <= run.end() && self.serves(kind, stream, group);
        is_free.then(|| self.free.remove(memory)).map(|()| (memory, kind))
    }

    /// A custom allocator's memory is in no group.
    fn serves(&self, kind: Kind, stream: RawStream, group: Option<GroupId>) -> bool {
        (kind.stream, kind.group) == (stream, group.filter(|_| self.custom.is_none()))
    }

    /// How large a new piece is to be, for a block of `bytes`.
    pub fn piece_for(&self, bytes: usize) -> usize {
        match SizeClass::of(bytes) {
            SizeClass::Large if self.custom.is_none() => bytes,
            _ => bytes.next_multiple_of(GRANULE),
        }
    }

    /// Adds a free piece. Where the device has virtual memory, the cache's neighbouring pieces work as one.
    pub fn add(&mut self, piece: Piece, kind: Kind, has_virtual_memory: bool) -> Kind {
        let merges = has_virtual_memory && kind.class == SizeClass::Large && self.custom.is_none() && !self.no_split;
        let extent = piece.extent();
        let kind = Kind {
            piece: (!merges).then_some(extent.start),
            group: kind.group.filter(|_| self.custom.is_none()),
            ..kind
        };
        self.free.insert(extent, kind);
        self.pieces.insert(extent.start, piece);
        kind
    }

    /// Takes out the pieces that are wholly free.
    pub fn take_free_pieces(&mut self) -> Vec<Piece> {
        let is_free = |_: &DeviceAddress, piece: &mut Piece| self.free.contains(piece.extent());
        let taken: Vec<_> = self.pieces.extract_if(.., is_free).map(|(_, piece)| piece).collect();
        taken.iter().for_each(|piece| self.free.remove(piece.extent()));
        taken
    }

    /// Whether its pieces have all of `memory`.
    pub fn covers(&self, memory: Extent) -> bool {
        let below_end = self.pieces.range(..memory.end()).rev();
        let parts = below_end.map_while(|(_, piece)| piece.extent().overlap(memory));
        parts.map(|part| part.bytes).sum::<usize>() == memory.bytes
    }

    pub fn is_empty_and_unused(&self) -> bool {
        self.users == 0 && self.pieces.is_empty()
    }
}
