//! Measuring the speed of the GPU's clock.

use std::time::Duration;

use crate::error::Result;
use crate::stream::{Stream, capturing};

const CALIBRATION_CYCLES: u64 = 2_000_000;
const CALIBRATION_TIMINGS: usize = 10;
/// How many timings are dropped at each end.
const OUTLIERS: usize = 2;
const CALIBRATION_TIMEOUT: Duration = Duration::from_secs(60);

/// The cycles in a millisecond.
pub fn calibrate(stream: &Stream) -> Result<u64> {
    let _at_once = capturing::suspend();
    stream.uncaptured("cycles_per_millisecond")?;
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
