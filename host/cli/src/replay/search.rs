//! Finds the smallest limit that a trace fits in, by replaying it under one limit after another.
//!
//! Placement is the same arithmetic on every device, so the search runs on simulated ones, where a
//! page costs nothing to map.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::player::{DoesNotFit, Player, simulated_device_for};
use crate::trace::Trace;
use crate::units::Bytes;

/// Memory is mapped in multiples of this, so limits between them behave alike.
pub const GRANULE: Bytes = Bytes(2 << 20);
pub const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The first limit tried is above the peak live bytes by this fraction. Most traces fit in that.
const FIRST_MARGIN: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SmallestLimit {
    /// The trace fits in this, and not in a granule less.
    Found(Bytes),
    /// Time ran out. The trace fits in this, and may fit in less.
    AtMost(Bytes),
    /// Time ran out before the trace had fitted in any.
    Unknown,
}

/// `known` is a limit that the trace has already fitted in.
pub fn smallest_limit(trace: &Trace, known: Option<Bytes>, time_limit: Duration) -> Result<SmallestLimit> {
    let deadline = Instant::now() + time_limit;
    let bytes = |granules: u64| Bytes(granules * GRANULE.0);
    // In granules, the answer is within `least..=enough`.
    let mut least = trace.peak_live.0.div_ceil(GRANULE.0);
    let mut enough = known.map(|limit| limit.0 / GRANULE.0);
    let mut margin = least / FIRST_MARGIN;
    loop {
        let limit = match enough {
            Some(enough) if enough <= least => return Ok(SmallestLimit::Found(bytes(enough))),
            Some(enough) => least.midpoint(enough).min(least + margin),
            None => least + margin,
        };
        match attempt(trace, bytes(limit), deadline)? {
            Attempt::Fits => enough = Some(limit),
            Attempt::TooSmall => (least, margin) = (limit + 1, 2 * margin + 1),
            Attempt::OutOfTime => return Ok(enough.map(bytes).map_or(SmallestLimit::Unknown, SmallestLimit::AtMost)),
        }
    }
}

enum Attempt {
    Fits,
    TooSmall,
    OutOfTime,
}

fn attempt(trace: &Trace, limit: Bytes, deadline: Instant) -> Result<Attempt> {
    let device = simulated_device_for(trace)?;
    device.set_memory_limit(Some(limit.get()))?;
    let mut player = Player::new(&device, trace, None)?;
    while Instant::now() < deadline {
        match player.advance() {
            Ok(true) => {}
            Ok(false) => return Ok(Attempt::Fits),
            Err(error) if error.is::<DoesNotFit>() => return Ok(Attempt::TooSmall),
            Err(error) => return Err(error),
        }
    }
    Ok(Attempt::OutOfTime)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::tests::parse;

    #[test]
    fn a_search_that_runs_out_of_time_claims_only_what_it_knows() {
        let trace = parse("op,id,size\nalloc,0,100\n");
        let search = |known| smallest_limit(&trace, known, Duration::ZERO).unwrap();
        assert_eq!(search(None), SmallestLimit::Unknown);
        assert_eq!(search(Some(Bytes(1 << 30))), SmallestLimit::AtMost(Bytes(1 << 30)));
    }
}
