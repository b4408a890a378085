//! A device's one heap of host-accessible memory: allocating, freeing, and when slabs come and go.

use std::sync::{Arc, Weak};

use super::pieces::{Holder, InUse, Pieces};
use super::slab::{Backend, HostAccessibleBackend, HostView};
use crate::allocator::allocation::Storage;
use crate::allocator::out_of_memory::{Demand, MemorySpace, obtain};
use crate::driver::{Extent, Watch};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, HostAddress};
use crate::primitives::{Mutex, QuickMutex};
use crate::timeline::{Breadth, Context, Points, Sweep};
use crate::wait::Deadline;

pub struct HostAccessibleHeap {
    context: Arc<Context>,
    backend: Backend,
    /// The back ends that were tried first, and why each does not serve.
    pub passed_over: Vec<(HostAccessibleBackend, Error)>,
    pieces: QuickMutex<Pieces>,
}

/// Where a device's heap is found while it has one. It ends with its last handle or buffer.
#[derive(Clone, Default)]
pub struct HeapSlot(Arc<Mutex<Weak<HostAccessibleHeap>>>);

impl HeapSlot {
    /// The heap, if its slabs come from this back end.
    pub fn with_backend(&self, backend: HostAccessibleBackend) -> Option<Arc<HostAccessibleHeap>> {
        let heap = self.0.lock().upgrade();
        heap.filter(|heap| heap.backend() == backend)
    }

    /// The heap, made now if there is none, with the first of `backends` that works on `device`.
    pub fn get_or_open(
        &self,
        device: &impl MemorySpace,
        backends: &[HostAccessibleBackend],
    ) -> Result<Arc<HostAccessibleHeap>> {
        let existing = self.0.lock().upgrade();
        let made = existing.map_or_else(|| HostAccessibleHeap::open(device, backends).map(Arc::new), Ok)?;
        // Making one calls the driver, so it is done unlocked, and another thread may have been first.
        let mut slot = self.0.lock();
        let heap = slot.upgrade().unwrap_or_else(|| made.clone());
        *slot = Arc::downgrade(&heap);
        drop(slot);
        if backends.contains(&heap.backend()) {
            return Ok(heap);
        }
        let (device, serving) = (device.context().info().id, heap.backend());
        Err(Error::invalid(format!(
            "the host-accessible allocator of {device} is alive and uses {serving}; drop its handles and buffers first"
        )))
    }
}

impl HostAccessibleHeap {
    fn open(device: &impl MemorySpace, backends: &[HostAccessibleBackend]) -> Result<Self> {
        let (context, pieces, mut passed_over) = (device.context().clone(), QuickMutex::default(), Vec::new());
        for &backend in backends {
            match Backend::open(backend, device) {
                Ok(backend) => return Ok(Self { context, backend, passed_over, pieces }),
                Err(reason) => passed_over.push((backend, reason)),
            }
        }
        Err(passed_over.pop().expect("some back end was asked for").1)
    }

    pub fn backend(&self) -> HostAccessibleBackend {
        self.backend.name()
    }

    pub fn is_device_memory(&self) -> bool {
        self.backend() == HostAccessibleBackend::GdrCopy
    }

    /// A piece of `bytes`, which is not zero, that no work uses. `space` is the one that the back end's slabs lie in.
    pub fn allocate_in(
        &self,
        space: &impl MemorySpace,
        bytes: usize,
        holder: Holder,
        deadline: Deadline,
    ) -> Result<HostView> {
        let in_use = |start| {
            let watch = Watch::default();
            if holder == Holder::Raw {
                watch.reveal(self.context.info().id, Extent { start, bytes });
            }
            let live = self.is_device_memory().then(|| space.ledger().count_live(bytes));
            InUse { requested: bytes, holder, _live: live, _watch: watch }
        };
        if let Some(view) = self.pieces.lock().take(bytes, in_use) {
            return Ok(view);
        }
        obtain(space, Demand::unique(bytes), deadline, || {
            self.collect(Breadth::to_save(bytes));
            if let Some(view) = self.pieces.lock().take(bytes, in_use) {
                return Ok(Some(view));
            }
            // Slabs that are idle now are too small, and would only pile up.
            self.release_idle_slabs();
            let Some(slab) = self.backend.slab(space, bytes)? else { return Ok(None) };
            let mut pieces = self.pieces.lock();
            pieces.add_slab(slab);
            Ok(pieces.take(bytes, in_use))
        })
    }

    /// Frees the piece that begins at `address`, whose memory is in use until `after`.
    pub fn free(&self, address: DeviceAddress, holder: Holder, mut after: Points) -> Result<()> {
        after.forget_finished();
        let outcome = self.pieces.lock().free(address, holder, after);
        outcome.map_err(|refusal| Error::invalid(format!("{address} cannot be freed: {refusal}")))
    }

    pub fn host_address(&self, address: DeviceAddress) -> Option<HostAddress> {
        self.pieces.lock().host_address(address)
    }

    /// The work on freed pieces that keeps slabs from being given back.
    pub fn unfinished(&self) -> Points {
        self.pieces.lock().unfinished()
    }

    fn collect(&self, breadth: Breadth) {
        Sweep::run(breadth, |_| true, |sweep| self.pieces.lock().harvest(sweep));
    }

    /// Gives back the slabs that are idle, and returns their bytes.
    pub fn trim(&self) -> usize {
        self.collect(Breadth::ALL);
        self.release_idle_slabs()
    }

    fn release_idle_slabs(&self) -> usize {
        let idle = self.pieces.lock().remove_idle_slabs();
        let bytes = idle.iter().map(|slab| slab.bytes).sum();
        idle.into_iter().for_each(|slab| slab.release(&self.context, Points::default()));
        bytes
    }
}

impl Drop for HostAccessibleHeap {
    fn drop(&mut self) {
        let pieces = std::mem::take(self.pieces.get_mut());
        // Nothing is known of the work on raw pieces that were never freed.
        let after = if pieces.is_any_in_use() { self.context.tails() } else { pieces.unfinished() };
        pieces.into_slabs().for_each(|slab| slab.release(&self.context, after.clone()));
    }
}

/// A buffer's piece. It keeps the heap alive.
pub struct HostAccessiblePiece {
    pub heap: Arc<HostAccessibleHeap>,
    pub address: DeviceAddress,
}

impl Storage for HostAccessiblePiece {
    fn release(self: Box<Self>, after: Points) {
        // It cannot be refused, since nothing else can free a buffer's piece.
        _ = self.heap.free(self.address, Holder::Buffer, after);
    }
}
