//! Memory that another process can map: one driver allocation for each buffer, which is never reused.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use super::ledger::{Held, LiveBytes};
use super::pressure::{obtain, obtain_in_steps};
use super::{Allocation, Allocators, Storage};
use crate::driver::{GRANULE, RawShareable, shared_file};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::timeline::{Context, Points};
use crate::wait::Deadline;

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

enum Origin {
    Created,
    /// The driver cannot export what it has imported, so only the descriptor that it came by can pass it on.
    TakenOver(Option<OwnedFd>),
}

impl Allocators {
    pub(super) fn try_shareable(&self, bytes: usize) -> Result<Option<Allocation>> {
        if !self.context.info().shareable_memory {
            return Err(Error::unavailable("shareable memory", "the device cannot export any as a file descriptor"));
        }
        let (footprint, was_any_leaving) = (bytes.next_multiple_of(GRANULE), self.ledger.leaving() > 0);
        match self.hold(footprint, || self.context.driver().create_shareable(footprint)) {
            // What is being freed gives back its addresses too, and on the simulated device a descriptor.
            Err(Error::Unavailable { .. }) if was_any_leaving => Ok(None),
            found => Ok(found?.map(|(raw, held)| self.shareable(raw, Origin::Created, held, bytes))),
        }
    }

    /// Repeats `attempt`, which calls [`try_take_over`](Self::try_take_over), for as long as an allocation would wait.
    pub fn wait_for_room<T>(
        &self,
        footprint: usize,
        deadline: Deadline,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        obtain(self, footprint, deadline, attempt)
    }

    /// As `wait_for_room`, as a task for the reactor.
    pub async fn await_room<T>(&self, footprint: usize, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        obtain_in_steps(self, footprint, Deadline::Never, None, attempt).await
    }

    /// If the limit has room for `raw`, which was imported for writing, makes it the allocation of a buffer of `bytes`.
    /// That then owns it, and takes its `descriptor`.
    pub fn try_take_over(
        &self,
        raw: RawShareable,
        descriptor: &mut Option<OwnedFd>,
        bytes: usize,
    ) -> Result<Option<Allocation>> {
        let found = if self.admits(raw.extent.bytes)? { self.hold(raw.extent.bytes, || Ok(Some(())))? } else { None };
        Ok(found.map(|((), held)| self.shareable(raw, Origin::TakenOver(descriptor.take()), held, bytes)))
    }

    fn shareable(&self, raw: RawShareable, origin: Origin, held: Held, bytes: usize) -> Allocation {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (id, context) = (ShareableId(MADE.fetch_add(1, Ordering::SeqCst)), self.context.clone());
        let (_live, on_free) = (self.ledger.count_live(bytes), Mutex::default());
        let shareable = Shareable { id, raw, origin, context, held, _live, on_free };
        Allocation { start: raw.extent.start, inherited: Points::default(), owner: Box::new(shareable).into() }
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
        context.janitor().after(after, move || {
            let _until_freed = &held;
            on_free.get_mut().drain(..).filter_map(|on_free| on_free.upgrade()).for_each(|on_free| on_free(id));
            // SAFETY: the janitor has waited for `after`, which is all of this process's work on it.
            unsafe { driver.release_shareable(raw) }
        });
    }

    fn as_shareable(&self) -> Option<&Shareable> {
        Some(self)
    }
}
