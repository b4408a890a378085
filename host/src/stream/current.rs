//! The current stream of each thread and device, for code that is handed none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::id::DeviceId;
use crate::timeline::Queue;

thread_local! {
    /// The stream of each guard that lives, by the guard's number.
    static CURRENT: RefCell<BTreeMap<u64, Arc<Queue>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Keeps a stream current on this thread. Dropping it restores the one that was current before.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let side = device.stream()?;
/// {
///     let _guard = side.make_current();
///     assert_eq!(device.current_stream(), side);
/// }
/// assert_eq!(device.current_stream(), device.default_stream());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the stream is current only while the guard lives"]
pub struct CurrentStreamGuard {
    /// None if the thread's locals had already been destroyed.
    number: Option<u64>,
    _not_send: PhantomData<*const ()>,
}

impl CurrentStreamGuard {
    pub(super) fn new(queue: &Arc<Queue>) -> Self {
        let number = CURRENT.try_with(|current| {
            let mut current = current.borrow_mut();
            let number = current.last_key_value().map_or(0, |(latest, _)| latest + 1);
            current.insert(number, queue.clone());
            number
        });
        Self { number: number.ok(), _not_send: PhantomData }
    }
}

pub(super) fn on(device: DeviceId) -> Option<Arc<Queue>> {
    let is_on_device = |queue: &&Arc<Queue>| queue.context().info().id == device;
    CURRENT.try_with(|current| current.borrow().values().rfind(is_on_device).cloned()).ok()?
}

impl Drop for CurrentStreamGuard {
    fn drop(&mut self) {
        _ = CURRENT.try_with(|current| current.borrow_mut().remove(&self.number?));
    }
}
