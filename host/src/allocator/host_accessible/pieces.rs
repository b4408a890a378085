//! Which parts of the slabs are in use, and by whom. Nothing here calls the driver.

use std::collections::BTreeMap;

use super::slab::{HostView, SMALLEST_SLAB, Slab};
use crate::allocator::ledger::LiveBytes;
use crate::allocator::placement::{ALIGNMENT, FreeList, Heap, PieceId, RecentFrees};
use crate::driver::{Extent, HostMapping, Watch};
use crate::id::{DeviceAddress, HostAddress};
use crate::timeline::{Points, Sweep};

#[derive(Default)]
pub struct Pieces {
    heap: Heap,
    slabs: BTreeMap<DeviceAddress, Slab>,
    taken: BTreeMap<DeviceAddress, SlabPiece>,
    /// Only pieces with no work on them. They are still in `taken`, though not in use, so reuse changes no map.
    recent: RecentFrees<DeviceAddress>,
}

struct SlabPiece {
    id: PieceId,
    host: HostAddress,
    in_use: Option<InUse>,
}

/// Who frees a piece.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Buffer,
    /// The user, by its address.
    Raw,
}

pub struct InUse {
    pub requested: usize,
    pub holder: Holder,
    pub _live: Option<LiveBytes>,
    /// Shows a raw piece to the race checker. A buffer has a watch of its own.
    pub _watch: Watch,
}

impl Pieces {
    pub fn add_slab(&mut self, slab: Slab) {
        self.heap.add_range(slab.extent());
        self.heap.fill(slab.extent());
        self.slabs.insert(slab.extent().start, slab);
    }

    /// Only a piece with no unfinished work will do, so that the host can use a new one at once.
    #[inline]
    pub fn take(&mut self, requested: usize, in_use: impl FnOnce(DeviceAddress) -> InUse) -> Option<HostView> {
        let bytes = requested.next_multiple_of(ALIGNMENT);
        let start = match self.recent.reuse(bytes, FreeList::IDLE) {
            Some(start) => start,
            None => self.place(bytes)?,
        };
        let piece = self.taken.get_mut(&start)?;
        piece.in_use = Some(in_use(start));
        let mapping = HostMapping { host: piece.host, device: start };
        Some(HostView { mapping, window: self.slab_at(start).view.window.clone() })
    }

    /// Frees the piece that begins at `address`, whose memory is in use until `after`. The error says why it cannot.
    #[inline]
    pub fn free(&mut self, address: DeviceAddress, holder: Holder, after: Points) -> Result<(), String> {
        let freed =
            self.taken.get_mut(&address).and_then(|piece| piece.in_use.take_if(|in_use| in_use.holder == holder));
        let Some(InUse { requested, .. }) = freed else {
            return Err(match self.in_use_at(address) {
                Some((start, _)) if start == address => "it belongs to a buffer, which frees it when dropped".into(),
                Some((start, _)) => format!("it is {} bytes into the block at {start}", address.bytes_from(start)),
                None => "it has been freed already, or is not from this allocator".into(),
            });
        };
        if !after.is_empty() {
            self.give_back(address, after, FreeList::UNASSIGNED);
        } else if self.recent.is_full() {
            self.give_back(address, after, FreeList::IDLE);
        } else {
            self.recent.keep(address, requested.next_multiple_of(ALIGNMENT), FreeList::IDLE);
        }
        Ok(())
    }

    pub fn host_address(&self, address: DeviceAddress) -> Option<HostAddress> {
        self.in_use_at(address).map(|(start, piece)| piece.host.byte_add(address.bytes_from(start)))
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.heap.unfinished()
    }

    /// Lists as idle the free pieces whose work `sweep` has found to be over.
    pub fn harvest(&mut self, sweep: &mut Sweep) {
        self.flush_recent();
        self.heap.harvest(sweep);
    }

    pub fn is_any_in_use(&self) -> bool {
        self.taken.values().any(|piece| piece.in_use.is_some())
    }

    /// Takes out the slabs that are wholly idle.
    pub fn remove_idle_slabs(&mut self) -> Vec<Slab> {
        let is_slab = |extent: Extent| self.slabs.get(&extent.start).is_some_and(|slab| slab.extent() == extent);
        let idle: Vec<_> = self.heap.idle_from(SMALLEST_SLAB).filter(|&(_, extent)| is_slab(extent)).collect();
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
        self.flush_recent();
        self.heap.review_unassigned(|pending| {
            pending.retain(|point| !point.is_over());
            pending.is_empty().then_some(FreeList::IDLE)
        });
        let placed = self.heap.take(bytes, FreeList::IDLE)?;
        let host = self.slab_at(placed.start).view.mapping.host_of(placed.start);
        self.taken.insert(placed.start, SlabPiece { id: placed.piece, host, in_use: None });
        Some(placed.start)
    }

    fn flush_recent(&mut self) {
        while let Some((start, free_list)) = self.recent.evict() {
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

    fn in_use_at(&self, address: DeviceAddress) -> Option<(DeviceAddress, &SlabPiece)> {
        let (&start, piece) = self.taken.range(..=address).next_back()?;
        (address.bytes_from(start) < piece.in_use.as_ref()?.requested).then_some((start, piece))
    }
}
