//! Work that only takes time, for testing and measuring.

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;

use super::table::Builtins;
use crate::buffer::PinnedBuffer;
use crate::driver::{Hold, LaunchConfig};
use crate::error::Result;
use crate::stream::{Device, Stream, capturing};

const CALIBRATION_CYCLES: u64 = 2_000_000;
const CALIBRATION_TIMINGS: usize = 10;
/// How many timings are dropped at each end.
const OUTLIERS: usize = 2;
const CALIBRATION_TIMEOUT: Duration = Duration::from_secs(60);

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

/// A duration as a kernel takes it, and as the simulated device then holds it.
pub(super) fn nanos(duration: Duration) -> (u64, Duration) {
    let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
    (nanos, Duration::from_nanos(nanos))
}

fn one_thread() -> LaunchConfig {
    LaunchConfig::new(1, 1)
}

impl Stream {
    /// Queues a kernel that runs for `duration`. Mind the card's [watchdog](crate::DeviceInfo::watchdog).
    #[track_caller]
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let (nanos, delay) = nanos(duration);
        self.launch_held(&Builtins::of(self.device()).sleep_nanos, one_thread(), (nanos,), Hold::Delay(delay))
    }

    /// Queues a kernel that runs for `cycles` of the GPU's clock; see [`Device::cycles_per_millisecond`].
    #[track_caller]
    pub fn sleep_cycles(&self, cycles: u64) -> Result<()> {
        let hold = Hold::Delay(Duration::from_nanos(cycles));
        self.launch_held(&Builtins::of(self.device()).sleep_cycles, one_thread(), (cycles,), hold)
    }

    /// Queues a kernel that runs until the result is released, or for `bound` at most. With it a test
    /// can keep work unfinished for exactly as long as it needs. A card with a [watchdog](crate::DeviceInfo::watchdog)
    /// kills a kernel after a few seconds, this one too, and that is a fault.
    #[track_caller]
    pub fn stall(&self, bound: Duration) -> Result<Stall> {
        let mut released = self.device().alloc_pinned(1)?;
        released.write()?[0] = 0;
        let (nanos, bound) = nanos(bound);
        let hold = Hold::Gate { released: released.address(), bound };
        self.launch_held(&Builtins::of(self.device()).stall, one_thread(), (&mut released, nanos), hold)?;
        STALLS.fetch_add(1, Ordering::SeqCst);
        Ok(Stall { device: self.device().clone(), released })
    }
}

impl Device {
    /// How many cycles [`Stream::sleep_cycles`] takes to run for a millisecond.
    ///
    /// The first call blocks for some 20 ms (and gives up after a minute) to make ten timings, and takes
    /// their mean without the two highest and the two lowest. A GPU's clock varies with its load.
    pub fn cycles_per_millisecond(&self) -> Result<u64> {
        Builtins::of(self).cycles_per_millisecond.get_or_try_init(|| calibrate(&self.stream()?)).copied()
    }
}

fn calibrate(stream: &Stream) -> Result<u64> {
    let _at_once = capturing::suspend();
    // The first sleep wakes the clock up, and lets the host queue ahead so that no gap is timed.
    let mut events = Vec::new();
    for _ in 0..=CALIBRATION_TIMINGS {
        stream.sleep_cycles(CALIBRATION_CYCLES)?;
        events.push(stream.record_timed_event()?);
    }
    stream.synchronize_timeout(CALIBRATION_TIMEOUT)?;
    let mut timings = events.windows(2).map(|pair| pair[1].elapsed_since(&pair[0])).collect::<Result<Vec<_>>>()?;
    timings.sort();
    let kept = &timings[OUTLIERS..CALIBRATION_TIMINGS - OUTLIERS];
    let mean = kept.iter().sum::<Duration>() / kept.len() as u32;
    Ok((CALIBRATION_CYCLES as f64 / (mean.as_secs_f64() * 1e3)).round() as u64)
}
