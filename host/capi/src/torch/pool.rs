//! A private pool: memory that a graph's replays, or a `MemPool`'s user, keep to themselves.
//!
//! Like the pool of the library's own graphs, it takes pieces from the caching allocator as it needs them and cuts
//! them up. A freed block serves only its own stream again, which needs no event, and so works under capture.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use tidegate::__private::{Extent, FreeRuns, GRANULE, SizeClass};
use tidegate::{Buffer, DeviceAddress, RawStream};

use super::types::Object;

/// Which requests a free run serves. Neighbours of one kind merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub stream: RawStream,
    pub class: SizeClass,
    /// Set if no block may reach beyond this piece.
    pub piece: Option<DeviceAddress>,
}

/// An allocator of the user's, such as NCCL's, that a pool's pieces come from in place of ours.
#[derive(Debug)]
#[repr(C)]
pub struct Supplier {
    object: Object,
    /// Gives null if it fails.
    allocate: unsafe extern "C" fn(*const c_void, usize) -> DeviceAddress,
    free: unsafe extern "C" fn(*const c_void, DeviceAddress),
}

impl Supplier {
    pub fn if_any(self) -> Option<Arc<Self>> {
        Some(Arc::new(Self { object: self.object.if_any()?, ..self }))
    }

    pub fn supply(self: Arc<Self>, bytes: usize) -> Option<Memory> {
        // SAFETY: the adapter gave the function with the object.
        let start = unsafe { (self.allocate)(self.object.as_ptr(), bytes) };
        (start != DeviceAddress::NULL)
            .then(|| Memory::Supplied(Supplied { extent: Extent { start, bytes }, supplier: self }))
    }
}

pub struct Supplied {
    extent: Extent,
    supplier: Arc<Supplier>,
}

impl Drop for Supplied {
    fn drop(&mut self) {
        // SAFETY: the adapter gave the function with the object, which allocated this.
        unsafe { (self.supplier.free)(self.supplier.object.as_ptr(), self.extent.start) }
    }
}

/// It goes back when it is dropped, which must be after its work.
pub enum Memory {
    Cached(Buffer<u8>),
    Supplied(Supplied),
}

impl Memory {
    pub fn extent(&self) -> Extent {
        match self {
            Self::Cached(buffer) => Extent { start: buffer.address(), bytes: buffer.len() },
            Self::Supplied(supplied) => supplied.extent,
        }
    }
}

#[derive(Default)]
pub struct Pool {
    /// The graphs, `MemPool`s and routes that have it. It keeps all its memory while there are any.
    pub users: usize,
    pub supplier: Option<Arc<Supplier>>,
    /// Whether each block is to have a piece to itself.
    pub never_splits: bool,
    /// Whether other requests may have its free memory when there is no other.
    pub lends: bool,
    pub free: FreeRuns<Kind>,
    pieces: BTreeMap<DeviceAddress, Memory>,
}

impl Pool {
    pub fn supplied_by(supplier: Option<Arc<Supplier>>) -> Self {
        Self { supplier, ..Self::default() }
    }

    /// The best fit among the runs that serve `stream`.
    pub fn take(&mut self, bytes: usize, stream: RawStream) -> Option<(Extent, Kind)> {
        let serves = |(_, kind): &(Extent, Kind)| kind.stream == stream && kind.class == SizeClass::of(bytes);
        let (run, kind) = self.free.rising_from(bytes).find(serves)?;
        let taken = if self.never_splits { run } else { Extent { bytes, ..run } };
        self.free.remove(taken);
        Some((taken, kind))
    }

    /// How large a new piece is to be, for a block of `bytes`.
    pub fn piece_for(&self, bytes: usize) -> usize {
        match SizeClass::of(bytes) {
            SizeClass::Large if self.supplier.is_none() => bytes,
            _ => bytes.next_multiple_of(GRANULE),
        }
    }

    /// Adds a free piece. Where the device has virtual memory, the cache's neighbouring pieces work as one.
    pub fn add(&mut self, memory: Memory, stream: RawStream, class: SizeClass, has_virtual_memory: bool) -> Kind {
        let merges = has_virtual_memory && class == SizeClass::Large && self.supplier.is_none() && !self.never_splits;
        let extent = memory.extent();
        let kind = Kind { stream, class, piece: (!merges).then_some(extent.start) };
        self.free.insert(extent, kind);
        self.pieces.insert(extent.start, memory);
        kind
    }

    /// Takes out the pieces that are wholly free.
    pub fn shed(&mut self) -> Vec<Memory> {
        let is_free = |_: &DeviceAddress, piece: &mut Memory| self.free.contains(piece.extent());
        let shed: Vec<_> = self.pieces.extract_if(.., is_free).map(|(_, piece)| piece).collect();
        shed.iter().for_each(|piece| self.free.remove(piece.extent()));
        shed
    }

    /// Whether its pieces have all of `memory`.
    pub fn covers(&self, memory: Extent) -> bool {
        let below_end = self.pieces.range(..memory.end()).rev();
        let parts = below_end.map_while(|(_, piece)| piece.extent().overlap(memory));
        parts.map(|part| part.bytes).sum::<usize>() == memory.bytes
    }

    pub fn is_spent(&self) -> bool {
        self.users == 0 && self.pieces.is_empty()
    }
}
