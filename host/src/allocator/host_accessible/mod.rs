//! Sub-allocates memory that kernels and the CPU both address.
//!
//! Its one lock is never held across a driver call, so a look-up cannot be caught behind one. Only the
//! race checker's locks are taken under it, and those never wait for the device.

mod slab;
mod slab_heap;

use std::sync::{Arc, Weak};

pub use self::slab::HostAccessibleBackend;
use self::slab::Supplier;
use self::slab_heap::{Claim, SlabHeap};
use super::pressure::obtain;
use super::{Allocators, Storage};
use crate::driver::gdrcopy::GdrWindow;
use crate::driver::{Extent, HostMapping, Watch};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, HostAddress};
use crate::primitives::{Mutex, QuickMutex};
use crate::timeline::{Breadth, Context, Points, Sweep};
use crate::wait::Deadline;

pub struct HostAccessibleHeap {
    context: Arc<Context>,
    supplier: Supplier,
    /// The back ends that were tried first, and why each does not serve.
    pub passed_over: Vec<(HostAccessibleBackend, Error)>,
    heap: QuickMutex<SlabHeap>,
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
}

/// Who frees a piece.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Buffer,
    /// The user, by its address.
    Raw,
}

/// How the host reaches a piece.
#[derive(Clone)]
pub struct HostView {
    pub mapping: HostMapping,
    pub window: Option<Arc<GdrWindow>>,
}

impl Allocators {
    /// The device's heap, made now if there is none, with the first of `backends` that works.
    pub fn host_accessible(&self, backends: &[HostAccessibleBackend]) -> Result<Arc<HostAccessibleHeap>> {
        self.context.process().check()?;
        let existing = self.host_accessible.0.lock().upgrade();
        let made = existing.map_or_else(|| HostAccessibleHeap::new(self, backends), Ok)?;
        // Making one calls the driver, so it is done unlocked, and another thread may have been first.
        let mut shared = self.host_accessible.0.lock();
        let heap = shared.upgrade().unwrap_or_else(|| made.clone());
        *shared = Arc::downgrade(&heap);
        drop(shared);
        if backends.contains(&heap.backend()) {
            return Ok(heap);
        }
        let (device, serving) = (self.context.info().id, heap.backend());
        Err(Error::invalid(format!(
            "the host-accessible allocator of {device} is alive and uses {serving}; drop its handles and buffers first"
        )))
    }

    pub fn check_backend(&self, backend: HostAccessibleBackend) -> Result<()> {
        Supplier::open(backend, self).map(drop)
    }
}

impl HostAccessibleHeap {
    fn new(allocators: &Allocators, backends: &[HostAccessibleBackend]) -> Result<Arc<Self>> {
        let mut passed_over = Vec::new();
        for &backend in backends {
            match Supplier::open(backend, allocators) {
                Ok(supplier) => {
                    return Ok(Arc::new(Self {
                        context: allocators.context.clone(),
                        supplier,
                        passed_over,
                        heap: QuickMutex::default(),
                    }));
                }
                Err(reason) => passed_over.push((backend, reason)),
            }
        }
        Err(passed_over.pop().expect("some back end was asked for").1)
    }

    pub fn backend(&self) -> HostAccessibleBackend {
        self.supplier.backend()
    }

    pub fn is_device_memory(&self) -> bool {
        self.backend() == HostAccessibleBackend::GdrCopy
    }

    /// A piece of `bytes`, which is not zero, that no work uses.
    pub fn allocate(
        &self,
        allocators: &Allocators,
        bytes: usize,
        holder: Holder,
        deadline: Deadline,
    ) -> Result<HostView> {
        self.context.process().check()?;
        let claim = |start| {
            let watch = Watch::default();
            if holder == Holder::Raw {
                watch.reveal(self.context.info().id, Extent { start, bytes });
            }
            let live = self.is_device_memory().then(|| allocators.ledger.count_live(bytes));
            Claim { requested: bytes, holder, _live: live, _watch: watch }
        };
        if let Some(view) = self.heap.lock().take(bytes, claim) {
            return Ok(view);
        }
        let attempt = || {
            self.collect(Breadth::to_save(bytes));
            if let Some(view) = self.heap.lock().take(bytes, claim) {
                return Ok(Some(view));
            }
            // Slabs that are idle now are too small, and would only pile up.
            self.release_open_slabs();
            let Some(slab) = self.supplier.slab(allocators, bytes)? else { return Ok(None) };
            let mut heap = self.heap.lock();
            heap.add_slab(slab);
            Ok(heap.take(bytes, claim))
        };
        if self.is_device_memory() {
            obtain(allocators, bytes, deadline, attempt)
        } else {
            allocators.pinned.obtain(bytes, deadline, attempt)
        }
    }

    /// Frees the piece that begins at `address`, whose memory is in use until `after`.
    pub fn free(&self, address: DeviceAddress, holder: Holder, mut after: Points) -> Result<()> {
        self.context.process().check()?;
        after.forget_finished();
        let outcome = self.heap.lock().free(address, holder, after);
        outcome.map_err(|refusal| Error::invalid(format!("{address} cannot be freed: {refusal}")))
    }

    pub fn host_address(&self, address: DeviceAddress) -> Option<HostAddress> {
        self.context.process().check().ok()?;
        self.heap.lock().host_address(address)
    }

    /// The work on freed pieces that keeps slabs from being given back.
    pub fn unfinished(&self) -> Points {
        self.heap.lock().unfinished()
    }

    fn collect(&self, breadth: Breadth) {
        Sweep::run(breadth, |_| true, |sweep| self.heap.lock().harvest(sweep));
    }

    /// Returns their bytes.
    pub fn release_idle_slabs(&self) -> usize {
        self.collect(Breadth::ALL);
        self.release_open_slabs()
    }

    fn release_open_slabs(&self) -> usize {
        let idle = self.heap.lock().remove_idle_slabs();
        let bytes = idle.iter().map(|slab| slab.bytes).sum();
        idle.into_iter().for_each(|slab| slab.release(&self.context, Points::default()));
        bytes
    }
}

impl Drop for HostAccessibleHeap {
    fn drop(&mut self) {
        if self.context.process().is_current() {
            let heap = std::mem::take(self.heap.get_mut());
            // Nothing is known of the work on raw pieces that were never freed.
            let after = if heap.is_any_claimed() { self.context.tails() } else { heap.unfinished() };
            heap.into_slabs().for_each(|slab| slab.release(&self.context, after.clone()));
        }
    }
}

/// A buffer's piece. It keeps the heap alive.
pub struct HostAccessiblePiece {
    pub heap: Arc<HostAccessibleHeap>,
    pub address: DeviceAddress,
}

impl Storage for HostAccessiblePiece {
    fn release(self: Box<Self>, after: Points) {
        // It can only fail in a forked child, which leaks it.
        _ = self.heap.free(self.address, Holder::Buffer, after);
    }
}
