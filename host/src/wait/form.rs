//! The three forms of a wait: blocking, timed and awaited.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::deadline::Deadline;
use super::reactor::Reactor;
use crate::error::Result;

/// Which form of a wait has been called.
///
/// ```text
/// pub fn wait(&self) -> Result<()>                            { block(self.done(Wait::FOREVER)) }
/// pub fn wait_timeout(&self, timeout: Duration) -> Result<()> { block(self.done(Wait::at_most(timeout))) }
/// pub async fn wait_async(&self) -> Result<()>                { self.done(Wait::Awaited).await }
/// ```
#[derive(Clone, Copy, Debug)]
pub enum Wait {
    /// The calling thread waits. So the future is never pending, and [`block`] can run it.
    Blocking(Deadline),
    Awaited,
}

impl Wait {
    pub const FOREVER: Self = Self::Blocking(Deadline::Never);

    pub fn at_most(timeout: Duration) -> Self {
        Self::Blocking(Deadline::after(timeout))
    }

    /// Runs a step that calls the driver. A future leaves that to the reactor.
    pub async fn call<T: Send + 'static>(
        self,
        reactor: &Reactor,
        step: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Blocking(_) => step(),
            Self::Awaited => reactor.run(None, async { step() })?.await,
        }
    }
}

/// Runs a wait that was given [`Wait::Blocking`].
#[inline]
pub fn block<T>(wait: impl Future<Output = T>) -> T {
    match pin!(wait).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking wait is never pending"),
    }
}
