//! When a wait gives up.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::primitives::Instant;

/// One deadline spans all the waits of a call.
#[derive(Clone, Copy, Debug)]
pub enum Deadline {
    Never,
    After {
        start: Instant,
        timeout: Duration,
    },
    /// At once, and without asking the driver: only what is already known counts.
    Known,
}

impl Deadline {
    /// For a call that tries once, and never blocks.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn after(timeout: Duration) -> Self {
        Self::After { start: Instant::now(), timeout }
    }

    /// This deadline, or `timeout` from now if that is sooner.
    pub fn at_most(self, timeout: Duration) -> Self {
        Self::after(self.left().min(timeout))
    }

    /// The time left, which may be none.
    pub fn left(self) -> Duration {
        self.remaining("").unwrap_or_default()
    }

    pub fn has_passed(self) -> bool {
        self.remaining("").is_err()
    }

    /// The time left, or the error if there is none.
    pub fn remaining(self, awaited: &'static str) -> Result<Duration> {
        match self {
            Self::Never => Ok(Duration::MAX),
            Self::After { start, timeout } => timeout
                .checked_sub(start.elapsed())
                .filter(|left| !left.is_zero())
                .ok_or(Error::Timeout { awaited, timeout }),
            Self::Known => Err(Error::NotReady),
        }
    }
}
