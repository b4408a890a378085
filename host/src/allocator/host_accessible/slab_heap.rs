//! Which parts of the slabs are in use, and by whom. Nothing here calls the driver.

use std::collections::BTreeMap;

use super::slab::{SMALLEST_SLAB, Slab};
use super::{Holder, HostView};
use crate::allocator::ledger::LiveBytes;
use crate::allocator::placement::{ALIGNMENT, FreeList, Heap, PieceId, Shelf};
use crate::allocator::unfinished::open_if_finished;
use crate::driver::{Extent, HostMapping, Watch};
use crate::id::{DeviceAddress, HostAddress};
use crate::timeline::{Backlog, Points, Sweep};

#[derive(Default)]
pub struct SlabHeap {
    heap: Heap<Points>,
    backlog: Backlog<PieceId>,
    slabs: BTreeMap<DeviceAddress, Slab>,
    taken: BTreeMap<DeviceAddress, SlabPiece>,
    /// Only pieces with no work on them. They are still in `taken`, with no claim, so reuse changes no map.
    shelf: Shelf<DeviceAddress>,
}

struct SlabPiece {
    id: PieceId,
    host: HostAddress,
    claim: Option<Claim>,
}

pub struct Claim {
    pub requested: usize,
    pub holder: Holder,
    pub _live: Option<LiveBytes>,
    /// Shows a raw piece to the race checker. A buffer has a watch of its own.
    pub _watch: Watch,
}

/// Why an address cannot be freed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is {offset} bytes into the block at {start}")]
    Inside { start: DeviceAddress, offset: usize },
    #[error("it belongs to a buffer, which frees it when dropped")]
    Held,
    #[error("it has been freed already, or is not from this allocator")]
    Unknown,
}

impl SlabHeap {
    pub fn add_slab(&mut self, slab: Slab) {
        self.heap.add_range(slab.extent());
        self.heap.fill(slab.extent());
        self.slabs.insert(slab.mapping.device, slab);
    }

    /// Only a piece with no unfinished work will do, so that the host can use a new one at once.
    #[inline]
    pub fn take(&mut self, requested: usize, claim: impl FnOnce(DeviceAddress) -> Claim) -> Option<HostView> {
        let bytes = requested.next_multiple_of(ALIGNMENT);
        let start = match self.shelf.reuse(bytes, FreeList::OPEN) {
            Some(start) => start,
            None => self.place(bytes)?,
        };
        let piece = self.taken.get_mut(&start)?;
        piece.claim = Some(claim(start));
        Some(HostView {
            mapping: HostMapping { host: piece.host, device: start },
            window: self.slab_at(start).window(),
        })
    }

    /// Frees the piece that begins at `address`, whose memory is in use until `after`.
    #[inline]
    pub fn free(&mut self, address: DeviceAddress, holder: Holder, after: Points) -> Result<(), Refusal> {
        let claimed =
            self.taken.get_mut(&address).and_then(|piece| piece.claim.take_if(|claim| claim.holder == holder));
        let Some(Claim { requested, .. }) = claimed else {
            return Err(match self.claimed_at(address) {
                Some((start, _)) if start == address => Refusal::Held,
                Some((start, _)) => Refusal::Inside { start, offset: address.bytes_from(start) },
                None => Refusal::Unknown,
            });
        };
        if !after.is_empty() {
            self.give_back(address, after, FreeList::PARKED);
        } else if self.shelf.is_full() {
            self.give_back(address, after, FreeList::OPEN);
        } else {
            self.shelf.keep(address, requested.next_multiple_of(ALIGNMENT), FreeList::OPEN);
        }
        Ok(())
    }

    pub fn host_address(&self, address: DeviceAddress) -> Option<HostAddress> {
        self.claimed_at(address).map(|(start, piece)| piece.host.byte_add(address.bytes_from(start)))
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.heap.unfinished()
    }

    /// Opens the free pieces whose work `sweep` has found to be over.
    pub fn harvest(&mut self, sweep: &mut Sweep) {
        self.clear_shelf();
        self.heap.harvest(&mut self.backlog, sweep);
    }

    pub fn is_any_claimed(&self) -> bool {
        self.taken.values().any(|piece| piece.claim.is_some())
    }

    /// Takes out the slabs that are wholly open.
    pub fn remove_idle_slabs(&mut self) -> Vec<Slab> {
        let is_slab = |extent: Extent| self.slabs.get(&extent.start).is_some_and(|slab| slab.extent() == extent);
        let idle: Vec<_> = self.heap.open_from(SMALLEST_SLAB).filter(|&(_, extent)| is_slab(extent)).collect();
        let remove = |(id, extent): (PieceId, Extent)| {
            self.heap.vacate(id, extent);
            self.heap.remove_range(extent.start);
            self.slabs.remove(&extent.start)
        };
        idle.into_iter().filter_map(remove).collect()
    }

    pub fn into_slabs(self) -> impl Iterator<Item = Slab> {
        self.slabs.into_values()
    }

    fn place(&mut self, bytes: usize) -> Option<DeviceAddress> {
        self.clear_shelf();
        self.heap.review_parked(open_if_finished);
        let placed = self.heap.take(bytes, FreeList::OPEN)?;
        let host = self.slab_at(placed.start).mapping.host_of(placed.start);
        self.taken.insert(placed.start, SlabPiece { id: placed.piece, host, claim: None });
        Some(placed.start)
    }

    fn clear_shelf(&mut self) {
        while let Some((start, free_list)) = self.shelf.evict() {
            self.give_back(start, Points::default(), free_list);
        }
    }

    fn give_back(&mut self, start: DeviceAddress, after: Points, free_list: FreeList) {
        let piece = self.taken.remove(&start).expect("the piece was taken");
        self.heap.give_back(piece.id, after, free_list);
    }

    fn slab_at(&self, address: DeviceAddress) -> &Slab {
        self.slabs.range(..=address).next_back().expect("every piece is in a slab").1
    }

    fn claimed_at(&self, address: DeviceAddress) -> Option<(DeviceAddress, &SlabPiece)> {
        let (&start, piece) = self.taken.range(..=address).next_back()?;
        (address.bytes_from(start) < piece.claim.as_ref()?.requested).then_some((start, piece))
    }
}
