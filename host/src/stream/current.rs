//! The current stream of each thread and device, for code that is handed none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use super::device::Device;
use super::handle::Stream;

thread_local! {
    /// The stream of each guard that lives, by the guard's number.
    static CURRENT: RefCell<BTreeMap<u64, Stream>> = const { RefCell::new(BTreeMap::new()) };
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

impl Stream {
    /// Makes this its device's current stream on the calling thread, while the guard lives.
    pub fn make_current(&self) -> CurrentStreamGuard {
        let number = CURRENT.try_with(|current| {
            let mut current = current.borrow_mut();
            let number = current.last_key_value().map_or(0, |(latest, _)| latest + 1);
            current.insert(number, self.clone());
            number
        });
        CurrentStreamGuard { number: number.ok(), _not_send: PhantomData }
    }
}

impl Device {
    /// The stream that the calling thread last made current on this device, or else the default stream.
    pub fn current_stream(&self) -> Stream {
        let made_current =
            CURRENT.try_with(|current| current.borrow().values().rfind(|stream| stream.device() == self).cloned());
        made_current.ok().flatten().unwrap_or_else(|| self.default_stream())
    }
}

impl Drop for CurrentStreamGuard {
    fn drop(&mut self) {
        _ = CURRENT.try_with(|current| current.borrow_mut().remove(&self.number?));
    }
}
