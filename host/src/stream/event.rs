//! A place in a stream's work.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::capturing;
use crate::error::Result;
use crate::timeline::Mark;
use crate::wait::{Wait, block};

/// The work that a stream had when [`record_event`](crate::Stream::record_event) was called.
///
/// An event is recorded once, so it never changes its meaning. Events are pooled, and cheap to make.
///
/// ```
/// use std::time::Duration;
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let start = stream.record_timed_event()?;
/// stream.sleep(Duration::from_millis(2))?;
/// let end = stream.record_timed_event()?;
/// end.synchronize()?;
/// assert!(end.elapsed_since(&start)? >= Duration::from_millis(2));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(pub(super) Arc<Mark>);

impl Event {
    /// Whether the work has finished.
    pub fn query(&self) -> Result<bool> {
        capturing::refuse("Event::query").and_then(|()| self.0.poll())
    }

    /// Blocks until the work has finished.
    pub fn synchronize(&self) -> Result<()> {
        block(self.finished("Event::synchronize", Wait::FOREVER))
    }

    /// As [`synchronize`](Self::synchronize), for `timeout` at most.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        block(self.finished("Event::synchronize_timeout", Wait::at_most(timeout)))
    }

    /// As [`synchronize`](Self::synchronize), as a future.
    pub fn synchronize_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.finished("Event::synchronize_async", Wait::Awaited)
    }

    /// The device's time from `start` to this event, or zero if this one came first. On the simulated
    /// device it is simulated time.
    ///
    /// Both must be timed events of one device. If either has not finished, the error is
    /// [`NotReady`](crate::Error::NotReady).
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        self.0.elapsed_since(&start.0)
    }

    fn finished(&self, call: &'static str, wait: Wait) -> impl Future<Output = Result<()>> + use<> {
        let mark = capturing::refuse(call).map(|()| self.0.clone());
        async move { mark?.reached(wait).await }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.0.device()).finish_non_exhaustive()
    }
}
