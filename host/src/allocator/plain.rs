//! Plain allocations, straight from the driver and straight back.

use std::sync::Arc;

use super::allocation::{Allocation, Storage};
use super::deferred_free::free_plain;
use super::ledger::{Held, LiveBytes};
use super::out_of_memory::MemorySpace;
use crate::driver::GRANULE;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::timeline::{Context, Points};

struct Plain {
    context: Arc<Context>,
    start: DeviceAddress,
    held: Held,
    _live: LiveBytes,
}

pub fn try_allocate(space: &impl MemorySpace, bytes: usize) -> Result<Option<Allocation>> {
    // The driver packs small allocations together, and gives larger ones whole pages.
    let footprint = bytes.next_multiple_of(if bytes > GRANULE / 2 { GRANULE } else { 512 });
    Ok(space.hold(footprint, || space.context().driver().allocate(bytes))?.map(|(start, held)| {
        let (context, _live) = (space.context().clone(), space.ledger().count_live(bytes));
        Allocation::idle(start, Plain { context, start, held, _live })
    }))
}

impl Storage for Plain {
    fn release(self: Box<Self>, after: Points) {
        // SAFETY: `after` is all the work on the allocation, which has no other owner.
        unsafe { free_plain(&self.context, self.start, self.held, after) }
    }
}
