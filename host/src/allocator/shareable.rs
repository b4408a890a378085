//! Memory that another process can map: one driver allocation for each buffer, which is never reused.

use std::any::Any;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::ledger::{Held, LiveBytes};
use super::pressure::obtain;
use super::{Allocation, Allocators, Storage};
use crate::context::Context;
use crate::driver::{Access, GRANULE, RawShareable, shared_file};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Tells an allocation from every other that its process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShareableId(pub u64);

pub struct Shareable {
    pub id: ShareableId,
    pub raw: RawShareable,
    /// What it came by, if it was taken over.
    descriptor: Option<File>,
    context: Arc<Context>,
    held: Held,
    _live: LiveBytes,
    /// They are dropped in the background when it has been freed.
    mourners: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Allocators {
    pub(super) fn try_shareable(&self, bytes: usize) -> Result<Option<Allocation>> {
        if !self.context.info().shareable_memory {
            return Err(Error::unavailable("shareable memory", "the device cannot export any as a file descriptor"));
        }
        let footprint = bytes.next_multiple_of(GRANULE);
        let found = self.hold(footprint, || self.context.driver().create_shareable(footprint))?;
        Ok(found.map(|(raw, held)| self.shareable(raw, None, held, bytes)))
    }

    /// Takes over an allocation of `footprint` bytes from another process, of which a buffer is to have `bytes`. It counts
    /// towards the limit from now on, and does not wait for room.
    pub fn take_over(&self, exported: BorrowedFd<'_>, footprint: usize, bytes: usize) -> Result<Allocation> {
        let descriptor = shared_file::duplicate(exported)?;
        let import = || self.context.driver().import(exported, footprint, Access::Write).map(Some);
        let attempt = || if self.admits(footprint)? { self.hold(footprint, import) } else { Ok(None) };
        let (raw, held) = obtain(self, footprint, Deadline::after(Duration::ZERO), attempt)?;
        Ok(self.shareable(raw, Some(descriptor), held, bytes))
    }

    fn shareable(&self, raw: RawShareable, descriptor: Option<File>, held: Held, bytes: usize) -> Allocation {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (id, context) = (ShareableId(MADE.fetch_add(1, Ordering::SeqCst)), self.context.clone());
        let shareable = Shareable {
            id,
            raw,
            descriptor,
            context,
            held,
            _live: self.ledger.count_live(bytes),
            mourners: Mutex::default(),
        };
        Allocation { start: raw.extent.start, inherited: Points::default(), owner: Box::new(shareable).into() }
    }
}

impl Shareable {
    pub fn export(&self) -> Result<OwnedFd> {
        match &self.descriptor {
            Some(descriptor) => shared_file::duplicate(descriptor).map(OwnedFd::from),
            // SAFETY: the memory is this value's, and was made here.
            None => unsafe { self.context.driver().export(self.raw) },
        }
    }

    pub fn drop_when_freed(&self, mourner: impl Any + Send) {
        self.mourners.lock().push(Box::new(mourner));
    }
}

impl Storage for Shareable {
    fn release(self: Box<Self>, after: Points) {
        let Self { raw, context, held, mourners, .. } = *self;
        let (driver, kept) = (context.driver().clone(), (held.leaving(), mourners));
        context.janitor().after(after, move || {
            let _until_freed = &kept;
            // SAFETY: the janitor has waited for `after`, which is all of this process's work on it.
            unsafe { driver.release_shareable(raw) }
        });
    }

    fn as_shareable(&self) -> Option<&Shareable> {
        Some(self)
    }
}
