//! Holding up a stream, so that a test can keep work unfinished.

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use crate::buffer::PinnedBuffer;
use crate::stream::Device;

/// How many stalls of this process have not been released.
static STALLS: AtomicUsize = AtomicUsize::new(0);

/// Holds up a stream until it is released or dropped, or its time bound passes.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let stall = stream.stall(std::time::Duration::from_secs(60))?;
/// assert!(!stream.query()?);
/// stall.release();
/// stream.synchronize()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "dropping a stall releases it"]
pub struct Stall {
    device: Device,
    released: PinnedBuffer<u32>,
}

impl Stall {
    /// For a kernel that has been queued, and that runs until `released` is not zero.
    pub(super) fn new(device: Device, released: PinnedBuffer<u32>) -> Self {
        STALLS.fetch_add(1, Ordering::SeqCst);
        Self { device, released }
    }

    /// Lets the stream go on.
    pub fn release(self) {}

    pub(crate) fn is_any_held() -> bool {
        STALLS.load(Ordering::SeqCst) > 0
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        STALLS.fetch_sub(1, Ordering::SeqCst);
        if let Ok(word) = self.released.elements() {
            // SAFETY: the word is this stall's alone, and the kernel only polls it.
            unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) }.store(1, Ordering::SeqCst);
            self.device.context().driver().note_gate_opened(self.released.address());
        }
    }
}

impl fmt::Debug for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stall").finish_non_exhaustive()
    }
}
