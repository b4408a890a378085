//! Plain allocations, straight from the driver and straight back.

use std::sync::Arc;

use super::ledger::{Held, LiveBytes};
use super::{Allocation, Allocators, Storage};
use crate::driver::GRANULE;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Context, Points};

struct Plain {
    context: Arc<Context>,
    start: DeviceAddress,
    held: Held,
    _live: LiveBytes,
}

impl Allocators {
    pub(super) fn try_plain(&self, bytes: usize) -> Result<Option<Allocation>> {
        // The driver packs small allocations together, and gives larger ones whole pages.
        let footprint = bytes.next_multiple_of(if bytes > GRANULE / 2 { GRANULE } else { 512 });
        Ok(self.hold(footprint, || self.context.driver().allocate(bytes))?.map(|(start, held)| {
            let plain = Plain { context: self.context.clone(), start, held, _live: self.ledger.count_live(bytes) };
            Allocation { start, inherited: Points::default(), owner: Box::new(plain).into() }
        }))
    }
}

impl Storage for Plain {
    fn release(self: Box<Self>, after: Points) {
        // SAFETY: `after` is all the work on the allocation, which has no other owner.
        unsafe { free_after(&self.context, self.start, self.held, after) }
    }
}

/// Hands a plain allocation to the janitor, because freeing one waits for the whole device.
///
/// # Safety
/// Nothing may use the allocation once `after` has finished.
pub(super) unsafe fn free_after(context: &Context, start: DeviceAddress, held: Held, after: Points) {
    // The free comes only when the device is idle, and by then no untracked work is left for a simulation to report.
    let (driver, unfreed) = (context.driver().clone(), Arc::new(Mutex::new(Some(start))));
    let due = unfreed.clone();
    context.janitor().soon_after(after.clone(), move || {
        due.lock().inspect(|&start| driver.note_free_due(start));
        Ok(())
    });
    let (driver, held) = (context.driver().clone(), held.leaving());
    context.janitor().block_after(after, move || {
        let _until_freed = &held;
        *unfreed.lock() = None;
        // SAFETY: the janitor has waited for `after`.
        unsafe { driver.free(start) }
    });
}
