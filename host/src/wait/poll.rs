//! The loop of every blocking wait: it spins, and then sleeps between polls.

use std::cell::Cell;
use std::time::Duration;

use super::deadline::Deadline;
use crate::error::Result;
use crate::primitives::{Instant, pause, sleep};

/// How long the default mode spins: about what it costs to fall asleep and wake.
const SPIN: Duration = Duration::from_micros(20);

/// A sleep between polls is this fraction of the wait so far, within the bounds below. The kernel's
/// timer slack adds about 50 µs to each.
const SLEEP_FRACTION: u32 = 64;
const SHORTEST_SLEEP: Duration = Duration::from_micros(40);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// How a thread passes the time in every blocking call of tidegate. Each thread has its own.
///
/// ```
/// use tidegate::WaitMode;
///
/// WaitMode::Spin.set_for_this_thread();
/// assert_eq!(WaitMode::of_this_thread(), WaitMode::Spin);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitMode {
    /// Spins for 20 µs, and then sleeps.
    #[default]
    SpinThenSleep,
    /// Never sleeps. It wakes soonest, and takes a whole core.
    Spin,
    /// Never spins.
    Sleep,
}

thread_local!(static MODE: Cell<WaitMode> = const { Cell::new(WaitMode::SpinThenSleep) });

impl WaitMode {
    /// The calling thread's mode.
    pub fn of_this_thread() -> Self {
        MODE.get()
    }

    /// Makes this the calling thread's mode.
    pub fn set_for_this_thread(self) {
        MODE.set(self);
    }

    fn spins_after(self, waited: Duration) -> bool {
        match self {
            Self::SpinThenSleep => waited < SPIN,
            Self::Spin => true,
            Self::Sleep => false,
        }
    }
}

/// Calls `done` until it says yes. It is called at least once, whatever the deadline.
pub fn poll_until(deadline: Deadline, awaited: &'static str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    poll_for(deadline, awaited, || Ok(done()?.then_some(())))
}

/// Likewise, until `look` gives something.
pub fn poll_for<T>(deadline: Deadline, awaited: &'static str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll_pausing(pause, deadline, awaited, look)
}

/// As `poll_for`, with this `pause` between the calls while it spins.
pub fn poll_pausing<T>(
    pause: fn(),
    deadline: Deadline,
    awaited: &'static str,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    if let Some(found) = look()? {
        return Ok(found);
    }
    spin_then_sleep(deadline, awaited, |waited, rest| {
        match rest {
            Rest::Spin => pause(),
            Rest::Sleep { left } => sleep((waited / SLEEP_FRACTION).clamp(SHORTEST_SLEEP, LONGEST_SLEEP).min(left)),
        }
        look()
    })
}

/// How a waiting thread is to pass the time before it looks again.
#[derive(Clone, Copy)]
pub enum Rest {
    Spin,
    /// For no longer than is `left` before the deadline.
    Sleep {
        left: Duration,
    },
}

/// `step` is told how long the wait has been and how to rest. It rests, looks, and is called again unless it gives
/// something.
#[inline]
pub fn spin_then_sleep<R>(
    deadline: Deadline,
    awaited: &'static str,
    mut step: impl FnMut(Duration, Rest) -> Result<Option<R>>,
) -> Result<R> {
    let (mode, start) = (WaitMode::of_this_thread(), Instant::now());
    loop {
        let (left, waited) = (deadline.remaining(awaited)?, start.elapsed());
        let rest = if mode.spins_after(waited) { Rest::Spin } else { Rest::Sleep { left } };
        if let Some(found) = step(waited, rest)? {
            return Ok(found);
        }
    }
}
