//! Giving memory back to the driver from a `Drop`, which must not wait.
//!
//! Freeing a plain allocation and unpinning both wait for the whole device, so the reclaimer does them. The bytes count as
//! leaving meanwhile, so that a request which is short of memory waits for them.

use std::sync::Arc;

use super::ledger::Held;
use crate::driver::SharedDriver;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Context, Points};

impl Held {
    /// Has the reclaimer call `free`, which may wait for the whole device, once `after` has finished.
    pub fn free_after(
        self,
        context: &Context,
        after: Points,
        mut free: impl FnMut(&SharedDriver) -> Result<()> + Send + 'static,
    ) {
        let (driver, held) = (context.driver().clone(), self.leaving());
        context.reclaimer().block_after(after, move || {
            let _until_freed = &held;
            free(&driver)
        });
    }
}

/// Frees the plain allocation at `start`, whose bytes are `held`.
///
/// # Safety
/// Nothing may use the allocation once `after` has finished.
pub unsafe fn free_plain(context: &Context, start: DeviceAddress, held: Held, after: Points) {
    // The free comes only when the device is idle, too late for a simulation to report untracked work on the memory. So the
    // driver is also told when the free could first have been made.
    let (driver, unfreed) = (context.driver().clone(), Arc::new(Mutex::new(Some(start))));
    let to_report = unfreed.clone();
    context.reclaimer().soon_after(after.clone(), move || {
        to_report.lock().inspect(|&start| driver.note_free_due(start));
        Ok(())
    });
    held.free_after(context, after, move |driver| {
        *unfreed.lock() = None;
        // SAFETY: the reclaimer has waited for `after`.
        unsafe { driver.free(start) }
    });
}
