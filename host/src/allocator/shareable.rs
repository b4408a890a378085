//! Memory that another process can map: one driver allocation for each buffer, which is never reused.
//!
//! If it were cached, a drop on one side could hand it to a new buffer while the other side still reads.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use super::allocation::{Allocation, Storage};
use super::ledger::{Held, LiveBytes};
use super::out_of_memory::MemorySpace;
use crate::driver::{GRANULE, RawShareable, shared_file};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::timeline::{Context, Points};

/// Tells an allocation from every other that its process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShareableId(u64);

pub struct Shareable {
    pub id: ShareableId,
    pub raw: RawShareable,
    origin: Origin,
    context: Arc<Context>,
    held: Held,
    _live: LiveBytes,
    on_free: Mutex<Vec<Weak<OnFree>>>,
}

/// It is called in the background, and must not block.
type OnFree = dyn Fn(ShareableId) + Send + Sync;

pub enum Origin {
    Created,
    /// The driver cannot export what it has imported, so only the descriptor that it came by can pass it on.
    TakenOver(Option<OwnedFd>),
}

pub fn try_allocate(space: &impl MemorySpace, bytes: usize) -> Result<Option<Allocation>> {
    if !space.context().info().shareable_memory {
        return Err(Error::unavailable("shareable memory", "the device cannot export any as a file descriptor"));
    }
    let (footprint, was_any_leaving) = (bytes.next_multiple_of(GRANULE), space.ledger().leaving() > 0);
    match space.hold(footprint, || space.context().driver().create_shareable(footprint)) {
        // What is being freed gives back its addresses too, and on the simulated device a descriptor.
        Err(Error::Unavailable { .. }) if was_any_leaving => Ok(None),
        found => Ok(found?.map(|(raw, held)| allocation(space, raw, Origin::Created, held, bytes))),
    }
}

/// The allocation of a buffer of `bytes` that owns `raw`.
pub fn allocation(space: &impl MemorySpace, raw: RawShareable, origin: Origin, held: Held, bytes: usize) -> Allocation {
    static MADE: AtomicU64 = AtomicU64::new(0);
    let (id, context) = (ShareableId(MADE.fetch_add(1, Ordering::SeqCst)), space.context().clone());
    let (_live, on_free) = (space.ledger().count_live(bytes), Mutex::default());
    Allocation::idle(raw.extent.start, Shareable { id, raw, origin, context, held, _live, on_free })
}

impl dyn Storage {
    pub fn as_shareable(&self) -> Option<&Shareable> {
        (self as &dyn Any).downcast_ref()
    }
}

impl Shareable {
    pub fn can_be_exported(&self) -> bool {
        !matches!(self.origin, Origin::TakenOver(None))
    }

    pub fn export(&self) -> Result<OwnedFd> {
        match &self.origin {
            // SAFETY: the memory is this value's, and was made here.
            Origin::Created => unsafe { self.context.driver().export(self.raw) },
            Origin::TakenOver(Some(descriptor)) => shared_file::duplicate(descriptor),
            Origin::TakenOver(None) => Err(Error::unavailable("the buffer's descriptor", "it was not kept")),
        }
    }

    /// Calls `on_free` when the memory is freed, if that is still alive.
    pub fn call_when_freed(&self, on_free: Weak<OnFree>) {
        let mut all = self.on_free.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(on_free);
    }
}

impl Storage for Shareable {
    fn release(self: Box<Self>, after: Points) {
        let Self { id, raw, context, held, mut on_free, .. } = *self;
        let (driver, held) = (context.driver().clone(), held.leaving());
        context.reclaimer().after(after, move || {
            let _until_freed = &held;
            on_free.get_mut().drain(..).filter_map(|on_free| on_free.upgrade()).for_each(|on_free| on_free(id));
            // SAFETY: the reclaimer has waited for `after`, which is all of this process's work on it.
            unsafe { driver.release_shareable(raw) }
        });
    }
}
