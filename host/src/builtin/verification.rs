//! The result of checking memory on the GPU.

use std::time::Duration;

use crate::buffer::PinnedBuffer;
use crate::error::Result;
use crate::wait::Deadline;

/// A check that has been queued.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let numbers = stream.upload(&[10, 12, 0, 16])?;
/// let mismatches = stream.verify_sequence(&numbers, 10, 2)?.wait()?;
/// assert_eq!(mismatches.map(|found| (found.count, found.first)), Some((1, 2)));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a check says nothing until it is waited for"]
pub struct Verification {
    /// The count, and the complement of the first index.
    tally: PinnedBuffer<u64>,
}

/// The elements that a [`Verification`] found wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatches {
    /// How many differ.
    pub count: usize,
    /// The index of the first.
    pub first: usize,
}

impl Verification {
    pub(super) fn new(tally: PinnedBuffer<u64>) -> Self {
        Self { tally }
    }

    /// Blocks until the check has run. `None` means that every element was right.
    pub fn wait(&self) -> Result<Option<Mismatches>> {
        self.tally.read_by(Deadline::Never).map(Mismatches::of)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Mismatches>> {
        self.tally.read_by(Deadline::after(timeout)).map(Mismatches::of)
    }

    /// As [`wait`](Self::wait), as a future.
    pub fn wait_async(&self) -> impl Future<Output = Result<Option<Mismatches>>> + Send {
        let tally = self.tally.read_async();
        async { tally.await.map(Mismatches::of) }
    }
}

impl Mismatches {
    fn of(tally: &[u64]) -> Option<Self> {
        (tally[0] > 0).then(|| Self { count: tally[0] as usize, first: !tally[1] as usize })
    }
}
